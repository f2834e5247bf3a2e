"""Densities, principal components, feature maps and diagnosis."""
