"""Distances between distributions, measures of dependence, and their tests."""
