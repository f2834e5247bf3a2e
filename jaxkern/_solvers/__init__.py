"""Weighted least squares in a kernel's function space, by `Cholesky`, `CG`, `Nystrom` or `StateSpace`."""
