"""Weighted least squares in a kernel's function space, by each of the solvers."""
