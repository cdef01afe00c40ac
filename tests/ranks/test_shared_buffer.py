import numpy as np
import psutil

from rank0util import on_rank0


def test_kept_results_hold_no_descriptor_and_their_memory_goes_with_them(cache_dir):
    def mappings():
        return sum(str(cache_dir) in mapping.path for mapping in process.memory_maps(grouped=False))

    zeros, process = on_rank0(lambda: np.zeros(1 << 17)), psutil.Process()
    zeros()
    before = process.num_fds()
    kept = [zeros() for _ in range(20)]
    kept[0][0] = 1
    assert (process.num_fds(), mappings(), kept[1][0]) == (before, 20, 0)
    del kept
    assert mappings() == 0
