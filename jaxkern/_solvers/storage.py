"""The memory that a dense solve takes."""

from typing import NamedTuple

from jaxkern._base.platform import plan
from jaxkern._linalg.factor import stored_entries, tile_size

# Beside the factor, as counted in programs compiled for an H100. tests/test_h100.py holds the total to them.
_WORKING_MATRICES, _WORKING_TILES, _VECTORS = 3, 18, 100


class Storage(NamedTuple):
    """What a loss holds at once under `Cholesky`, with a gradient."""

    matrices: float = 0.0  # of n × n
    factors: int = 1

    def bytes_for(self, n: int, itemsize: int) -> int:
        whole = tile_size(n) == n
        # XLA copies a whole factor, or on an accelerator a batch of them, into another order.
        copies = 2 if whole or (self.factors > 1 and plan().avoid_waits) else 1
        factors = self.factors * (copies * stored_entries(n) + _VECTORS * n)
        working = (_WORKING_MATRICES if whole else _WORKING_TILES) * tile_size(n) ** 2
        working += (
            (-(-n // tile_size(n)) * tile_size(n)) ** 2 if not whole and n <= plan().one_call_rows else 0
        )
        return int((self.matrices * n**2 + factors + working) * itemsize)
