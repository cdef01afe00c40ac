"""A split step is the whole batch's step, or an error that names the cause."""

import copy
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from rank0util import BatchExecutor, BatchTooLargeError, InexactSplitError


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def limited(loss_fn, most):
    """It fails after the forward pass, which has changed by then whatever it changes."""

    def loss(model, part):
        value = loss_fn(model, part)
        if len(part[0]) > most:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return value

    return loss


def state_of(model):
    return {name: p.grad for name, p in model.named_parameters()} | dict(model.named_buffers())


def assert_exact(model, loss_fn, batch, most, executor=None, **options):
    plain = copy.deepcopy(model)
    terms = loss_fn(plain, copy.deepcopy(batch))
    (expected := sum(terms.values()) if isinstance(terms, dict) else terms).backward()
    loss = (executor or BatchExecutor()).accumulate(model, limited(loss_fn, most), batch, **options)
    torch.testing.assert_close([loss, state_of(model)], [expected.detach(), state_of(plain)])
    return plain


def squared(model, part):
    return functional.mse_loss(model(part[0]), part[1])


def entropy(model, part):
    return functional.cross_entropy(model(part[0]).flatten(0, 1), part[1].flatten())


def contrastive(model, part):
    return functional.cross_entropy(model(part[0]) @ model(part[0].flip(1)).T, torch.arange(len(part[0])))


def masked_mean(model, part):
    mask = part[0][:, :2] > -1
    return (model(part[0]) * mask).square().sum() / mask.sum()


def network(*middle):
    return nn.Sequential(nn.Linear(4, 6), *middle, nn.Tanh(), nn.Linear(6, 2))


def pairs(rows=16):
    return torch.randn(rows, 4), torch.randn(rows, 2)


def tokens(masked=slice(4, None)):
    inputs, labels = torch.randint(20, (2, 8, 16))
    labels[masked, 1:] = -100
    return inputs, labels


def images():
    model = nn.Sequential(nn.Conv1d(1, 2, 2), nn.BatchNorm1d(2), nn.Flatten(), nn.Linear(6, 2))
    return model, lambda model, part: squared(model, (part[0][:, None], part[1])), pairs()


INEXACT = {
    "batch norm": (lambda: (network(nn.BatchNorm1d(6)), squared, pairs()), "batch norm"),
    "batch norm of images": (images, "batch norm"),
    "untracked": (
        lambda: (network(nn.BatchNorm1d(6, track_running_stats=False)), squared, pairs()),
        "batch norm",
    ),
    "masked labels": (lambda: (nn.Embedding(20, 20), entropy, tokens()), "a mean over"),
    "masked, with dropout": (
        lambda: (nn.Sequential(nn.Embedding(20, 20), nn.Dropout()), entropy, tokens()),
        "mean",
    ),
    "own mask": (lambda: (network(), masked_mean, pairs()), "a mean over|NaN"),
    "contrastive": (lambda: (network(), contrastive, pairs()), "contrastive"),
    "sum": (lambda: (network(), lambda model, part: model(part[0]).square().sum(), pairs()), "a sum"),
    "root": (lambda: (network(), lambda model, part: squared(model, part).sqrt(), pairs()), "a root"),
}


@pytest.mark.parametrize("most", [1, 2, 4])
@pytest.mark.parametrize("case", INEXACT)
def test_a_split_that_changes_the_step_is_refused_and_leaves_no_trace(case, most):
    model, loss_fn, batch = INEXACT[case][0]()
    before = copy.deepcopy(state_of(model))
    with pytest.raises(InexactSplitError, match=f"({INEXACT[case][1]}).*exact=False"):
        BatchExecutor().accumulate(model, limited(loss_fn, most), batch)
    torch.testing.assert_close(state_of(model), before, rtol=0, atol=0)


@pytest.mark.parametrize("case", INEXACT)
def test_the_first_step_fits_is_a_plain_one_and_warns_once(case, caplog):
    model, loss_fn, batch = INEXACT[case][0]()
    plain, executor, ends = copy.deepcopy(model), BatchExecutor(), []
    for step in (
        lambda: loss_fn(plain, batch).backward(),
        lambda: executor.accumulate(model, loss_fn, batch),
    ):
        torch.manual_seed(1)
        step(), step()
        ends.append(torch.rand(1))
    torch.testing.assert_close([state_of(model), ends[0]], [state_of(plain), ends[1]], rtol=0, atol=0)
    assert caplog.text.count("running out of memory would end this run") == 1


def test_a_mask_that_only_a_later_batch_has_is_noticed(caplog):
    model, executor = nn.Embedding(20, 20), BatchExecutor()
    for most in (8, 4, 4):
        assert_exact(model, entropy, tokens(masked=slice(0)), most, executor)
        model.zero_grad()
    assert "would end" not in caplog.text
    inputs, labels = tokens(masked=slice(0))
    labels[6, 3] = -100
    with pytest.raises(InexactSplitError, match="weight="):
        executor.accumulate(model, limited(entropy, 4), (inputs, labels))


@settings(max_examples=25, deadline=None)
@given(st.lists(st.integers(0, 5), min_size=2, max_size=9).filter(any), st.integers(1, 5), st.booleans())
def test_any_mask_gives_the_whole_step_or_an_error_and_always_the_step_with_weights(lengths, most, weighs):
    torch.manual_seed(0)
    inputs, labels = torch.randint(7, (2, len(lengths), 5))
    labels[torch.arange(5) >= torch.tensor(lengths)[:, None]] = -100
    weight = (lambda part: (part[1] >= 0).sum()) if weighs else None
    try:
        assert_exact(nn.Embedding(7, 7), entropy, (inputs, labels), most, weight=weight)
    except InexactSplitError:
        assert not weighs and len(set(lengths)) > 1


@pytest.mark.parametrize(("labelled", "most"), [([5], 3), ([2, 5], 2), ([2], 1)])
def test_a_few_labels_among_small_parts_are_noticed(labelled, most):
    def loss_fn(model, part):
        return (model(part[0])[:, 0].square() * part[1]).sum() / part[1].sum().clamp(min=1)

    batch = torch.rand(8, 4), torch.isin(torch.arange(8), torch.tensor(labelled))
    with pytest.raises(InexactSplitError, match="weight="):
        BatchExecutor().accumulate(network(), limited(loss_fn, most), batch)


class Noisy(nn.Module):
    def __init__(self, noise):
        super().__init__()
        self.noise = noise

    def forward(self, x):
        return self.noise(x)


def attend(x):
    heads = x.view(len(x), 1, 3, 2)
    return functional.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.3).flatten(1)


GENERATOR = np.random.default_rng(0)
RANDOM = {
    "dropout": lambda x: functional.dropout(x, 0.5),
    "attention": attend,
    "checkpointed": lambda x: checkpoint(functional.dropout, x, use_reentrant=True),
    "drop path": lambda x: x * (0.8 + torch.rand(len(x), 1)).floor(),
    "noise": lambda x: x + torch.randn_like(x) * torch.randint(1, 9, (len(x), 1)),
    "python": lambda x: x * random.random() * np.random.rand(),
    "numpy, by row": lambda x: x * torch.tensor(np.random.rand(len(x), 1)).float(),
    "not held": lambda x: functional.rrelu(x, 0, 1, training=True),
    "own generator": lambda x: x * torch.tensor(GENERATOR.random(x.shape)).float(),
}


@pytest.mark.parametrize("noise", RANDOM)
def test_randomness_is_allowed_and_hides_no_batch_norm(noise, caplog):
    executor = BatchExecutor()
    for most in (16, 4):
        executor.accumulate(network(Noisy(RANDOM[noise])), limited(squared, most), pairs())
    assert "would end" not in caplog.text
    with pytest.raises(InexactSplitError):
        executor.accumulate(network(Noisy(RANDOM[noise]), nn.BatchNorm1d(6)), limited(squared, 8), pairs())


def test_one_draw_for_the_whole_batch_hides_no_contrastive_loss():
    with pytest.raises(InexactSplitError):
        BatchExecutor().accumulate(
            network(Noisy(lambda x: x * random.random())), limited(contrastive, 4), pairs()
        )


def test_a_small_auxiliary_loss_that_couples_rows_is_noticed():
    def loss_fn(model, part):
        return squared(model, part) + 0.01 * model(part[0]).mean(0).square().mean()

    with pytest.raises(InexactSplitError):
        BatchExecutor().accumulate(network(), limited(loss_fn, 4), pairs())


def test_single_rows_allow_a_regulariser_and_remember_what_the_first_step_showed():
    def regularised(model, part):
        return squared(model, part) + sum(each.square().sum().sqrt() for each in model.parameters())

    def normalised(model, part):
        return squared(model, (part[0], part[1] / part[1].std()))

    assert_exact(network(), regularised, pairs(), 1)
    (executor := BatchExecutor()).accumulate(network(), normalised, pairs())
    with pytest.raises(InexactSplitError):
        executor.accumulate(network(), limited(normalised, 1), pairs())


def test_the_step_that_counts_has_its_dropout():
    model = nn.Sequential(nn.Linear(1, 400), nn.Dropout(0.9))
    BatchExecutor(2).accumulate(model, lambda model, x: model(x).mean(), torch.ones(4, 1))
    assert 0.5 < (model[0].bias.grad == 0).float().mean() < 0.8


def terms(model, part):
    values, mask = model(part[0]).squeeze(-1), part[1]
    return {
        "energy": (values * mask).sum(1).square().mean(),
        "forces": values[mask].square().mean(),
        "off": 0,
    }


WEIGHTS = {"energy": lambda part: len(part[1]), "forces": lambda part: part[1].sum(), "off": lambda part: 0}


@pytest.mark.parametrize(
    "weight", [WEIGHTS, lambda part: {name: each(part) for name, each in WEIGHTS.items()}]
)
@pytest.mark.parametrize("most", [1, 5, 12])
def test_each_term_has_its_own_weight(weight, most):
    batch = (
        torch.randn(12, 9, 3),
        torch.arange(9) < torch.tensor([0, 0, 0, 1, 9, 2, 4, 4, 7, 1, 9, 3])[:, None],
    )
    assert_exact(nn.Linear(3, 1), terms, batch, most, weight=weight)


@pytest.mark.parametrize(
    ("weight", "words"),
    [(lambda part: {"energy": 1}, "has the keys .'energy'."), (lambda part: -1, "not negative")],
)
def test_a_wrong_weight_is_an_error_at_the_first_step(weight, words):
    with pytest.raises(ValueError, match=words):
        BatchExecutor().accumulate(
            nn.Linear(3, 1), terms, (torch.rand(4, 2, 3), torch.ones(4, 2) > 0), weight=weight
        )


@pytest.mark.parametrize(
    "change", [lambda x: x.mul_(3), lambda x: x.data.mul_(3), lambda x: x.numpy().__imul__(3)]
)
def test_a_loss_may_change_its_input(change):
    def loss_fn(model, part):
        change(part[0])
        return squared(model, part)

    for most in (16, 4):
        assert_exact(network(), loss_fn, batch := pairs(), most)
    # A large input is copied only once a step has been seen to change it.
    model, executor = nn.Linear(2**17, 1), BatchExecutor()
    batch = torch.rand(9, 2**17), torch.rand(9, 1)
    with pytest.raises(InexactSplitError, match=r"changes batch\[0\] in place"):
        executor.accumulate(model, limited(loss_fn, 5), batch)
    executor.accumulate(model, limited(lambda model, part: loss_fn(model, part) / 1e3, 5), batch)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps, self.means, self.meter = 0, [], SimpleNamespace(rows=0)
        for name in ("calls", "rows", "largest", "average"):
            self.register_buffer(name, torch.ones(()))

    def forward(self, x):
        self.steps += 1
        self.meter.rows += len(x)
        self.calls += 1
        self.rows += len(x)
        self.largest = self.largest.maximum(x.detach().max())
        self.average.lerp_(x.detach().mean(), 0.1)
        self.means.append(x.mean().item())
        return x * self.steps


@pytest.mark.parametrize("most", [16, 5])
def test_buffers_and_attributes_end_as_the_whole_batch_leaves_them(most):
    model = network(Counting(), nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6)))
    plain = assert_exact(model, squared, pairs(), most)
    assert model[1].meter.rows == 16
    assert (model[1].steps, model[1].means) == (1, pytest.approx(plain[1].means, abs=1e-6))


def test_an_accepted_split_counts_each_part_once_and_no_failed_attempt():
    model, plain = (copy.deepcopy(first) for first in [network(nn.BatchNorm1d(6))] * 2)
    x, y = pairs()
    BatchExecutor().accumulate(model, limited(squared, 4), (x, y), exact=False)
    for part in zip(x.split(4), y.split(4), strict=True):
        (squared(plain, part) / 4).backward()
    torch.testing.assert_close(state_of(model), state_of(plain))
    with pytest.raises(BatchTooLargeError):
        BatchExecutor().accumulate(
            model, limited(lambda model, _: squared(model, (x, y)), 0), (x, y), exact=False
        )
    torch.testing.assert_close(state_of(model), state_of(plain))


def test_an_optimizer_in_the_backward_pass_is_not_stepped_by_the_first_steps_check():
    model, steps = network(), []
    model[0].weight.register_post_accumulate_grad_hook(steps.append)
    BatchExecutor().accumulate(model, squared, pairs())
    assert len(steps) == 1


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_rounding_near_a_minimum_is_not_taken_for_a_change(dtype):
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 1)).to(dtype)
    x = torch.randn(99, 64, dtype=dtype)
    y = (
        model(x).detach()
        + 100 * torch.finfo(dtype).eps ** (0.8 if dtype != torch.bfloat16 else 1) * x[:, :1].sign()
    )
    if dtype == torch.bfloat16 and torch.__version__ < "2.5":
        pytest.skip("this torch has no mse_loss for bfloat16 on the CPU")
    for size in (7, 50):
        assert BatchExecutor(size).accumulate(model, squared, (x, y)) > 0
