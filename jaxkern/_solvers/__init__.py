"""Weighted least squares in a kernel's function space, by three methods."""
