"""How a scan treats the memory of the blocks that it is done with."""

import numpy as np

_KEPT_BYTES = 12 << 20


def keep_freed_blocks() -> None:
    """Once glibc has freed this much in one piece, it keeps twice that for reuse.

    Otherwise each block's pages are returned and faulted in again, which can take as long as its sums.
    """
    np.empty(_KEPT_BYTES, np.uint8)
