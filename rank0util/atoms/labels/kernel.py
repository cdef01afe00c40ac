"""The numba kernel that `fit` calls: products with the frames' compositions, a sparse matrix of counts."""

from typing import Any

import numpy as np

from rank0util.scan.jit import step


@step
def multiply(matrix: Any, per_type: Any, totals: Any, per_frame: Any, by_type: Any, gram: Any) -> int:
    """With the matrix A, put `A @ per_type` in `totals`, and add `per_frame @ A` to `by_type`.

    `gram` gets one triangle of `A.T * per_frame @ A`. An output that is empty is not computed.
    """
    (kinds, types, counts), start = matrix, np.uintp(0)
    for frame in range(len(kinds)):
        stop = start + np.uintp(kinds[frame])
        if len(totals):
            total = 0.0
            for item in range(start, stop):
                total += counts[item] * per_type[types[item]]
            totals[frame] = total
        if len(by_type):
            value = per_frame[frame]
            for item in range(start, stop):
                by_type[types[item]] += counts[item] * value
        if len(gram):
            for item in range(start, stop):
                row, value = types[item], counts[item] * per_frame[frame]
                for other in range(item, stop):
                    gram[row, types[other]] += value * counts[other]
        start = stop
    return 0
