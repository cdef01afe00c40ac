"""The numba kernel that `fit` calls: products with the frames' compositions, a sparse matrix of counts."""

from typing import Any

from rank0util.jit import step


@step
def multiply(matrix: Any, per_type: Any, totals: Any, per_frame: Any, by_type: Any, gram: Any) -> int:
    """With the matrix A, add `A @ per_type` to `totals`, and `per_frame @ A` to `by_type`.

    `gram` gets one triangle of `A.T * per_frame @ A`. An output that is empty is not computed.
    """
    (kinds, types, counts), start = matrix, 0
    for frame in range(len(kinds)):
        stop = start + kinds[frame]
        for item in range(start, stop):
            if len(totals):
                totals[frame] += counts[item] * per_type[types[item]]
            if len(by_type):
                by_type[types[item]] += counts[item] * per_frame[frame]
            for other in range(item, stop if len(gram) else item):
                gram[types[item], types[other]] += counts[item] * per_frame[frame] * counts[other]
        start = stop
    return 0
