"""Tensors on a real GPU in keys and in results."""

import pytest
import torch

from rank0util import codec
from rank0util.arrays import array_stats
from rank0util.state import call_key

pytestmark = pytest.mark.skipif(torch.cuda.device_count() == 0, reason="needs a CUDA GPU")


class Tagged(torch.Tensor):
    pass


def test_the_device_of_a_tensor_or_module_is_not_in_the_key():
    def digest(*values):
        return call_key(lambda values: None, (values,), {}).digest

    model = torch.nn.BatchNorm1d(2)
    assert digest(torch.ones(2), model) == digest(torch.ones(2).cuda(), model.cuda())


def test_every_tensor_comes_back_on_the_cpu():
    ones = torch.ones(2, 2).cuda()
    value = ones, ones.to_sparse(), ones.as_subclass(Tagged), torch.nn.Linear(2, 2).cuda()
    *tensors, model = codec.decode(bytearray().join(codec.encode(value).pieces()), allow_pickle=True).value
    assert {tensor.device.type for tensor in [*tensors, *model.parameters()]} == {"cpu"}
    assert type(tensors[2]) is Tagged


def test_array_stats_takes_batches_on_the_gpu():
    assert array_stats([torch.eye(2).cuda()]).mean.tolist() == [0.5, 0.5]
