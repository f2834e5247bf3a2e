"""The core's foundations: pytrees, kinds of row, tiles, masks, derivative helpers and platform settings."""
