"""Functions of two points, with faster forms for a tile."""
