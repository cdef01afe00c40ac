import pytest
import torch

from rank0util import on_rank0

pytestmark = pytest.mark.skipif(not torch.xpu.is_available(), reason="needs an Intel GPU")


@pytest.mark.parametrize(("device", "count"), [("cpu", 0), ("xpu:0", 1)])
def test_isolation_hides_the_other_xpus(device, count):
    assert on_rank0(device=device, isolate=True, cache=False)(lambda: torch.xpu.device_count())() == count
