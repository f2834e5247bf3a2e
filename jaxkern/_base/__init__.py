"""Frozen pytrees, reading of input, users' code, and each platform's settings."""
