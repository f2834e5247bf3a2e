"""Benchmarks. Run them from the repository's root, as `python -m bench.NAME`."""

import os

# A pinned, older OpenBLAS kernel would slow the peers that spend their time in LAPACK.
for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(name, None)

# With no card, this check would keep JAX from loading the CUDA compiler, which `tests.workloads.h100` uses.
os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")
