"""Benchmarks. Run them from the repository's root, as `python -m bench.NAME`."""

import os

# A pinned, older OpenBLAS kernel would slow the peers that spend their time in LAPACK.
for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(name, None)
