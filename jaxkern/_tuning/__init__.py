"""The choice of a kernel's parameters and λ."""
