"""Tiled products, factors, conjugate gradients, and their derivative rules."""
