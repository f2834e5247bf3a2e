"""Convex losses, and their minimisation by weighted least squares."""
