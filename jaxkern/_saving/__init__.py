"""Saving and loading, and the format of the files."""
