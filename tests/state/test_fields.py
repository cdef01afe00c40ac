"""Of a config or of `self`, the fields that the code reads count, in the key and between ranks."""

import argparse
import collections
import dataclasses
import functools
import threading
import types
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rank0util import CacheKeyError, on_rank0, register_key
from rank0util.state import call_key
from tests.state.calls import argument_digests


@dataclasses.dataclass(slots=True)
class Slotted:
    cutoff: object
    lr: object


class Plain:
    def __init__(self, **fields):
        vars(self).update(fields)


class AttributeDict(dict):
    def __getattr__(self, name):
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


class Module(torch.nn.Module):
    def __init__(self, cutoff, lr):
        super().__init__()
        self.cutoff, self.lr = cutoff, lr


class Data(Plain):
    @property
    def double(self):
        return 2 * self.cutoff

    @functools.cached_property
    def lazy(self):
        return self.helper()

    @torch.no_grad()
    def helper(self, depth=1):
        return self.helper(0) if depth else [self.double for _ in range(1)]

    @on_rank0
    def decorated(self):
        return self.cutoff

    def itself(self):
        return self


class Derived(Data):
    def itself(self):
        return super().itself()


Named = collections.namedtuple("Named", "cutoff lr")
CLASSES = [argparse.Namespace, types.SimpleNamespace, Slotted, Plain, AttributeDict, Named, Module]


def counted(function, make, key=None):
    """The fields whose change changes the key."""
    keys = {
        name: call_key(function, (make(**{"cutoff": 1, "lr": 1, name: 2}),), {}, key=key).digest
        for name in ("cutoff", "lr")
    }
    plain = call_key(function, (make(cutoff=1, lr=1),), {}, key=key).digest
    return {name for name in keys if keys[name] != plain}


def assigns(cfg):
    cfg.result = cfg.cutoff


def by_locals(cfg):
    return cfg.cutoff, locals()


def aliased(cfg):
    other = cfg
    return other.lr, cfg.cutoff


@pytest.mark.parametrize("cls", CLASSES)
def test_only_the_field_that_is_read_counts_in_the_key_and_between_ranks(cls):
    def read(cfg):
        return cfg.cutoff

    assert counted(read, cls) == {"cutoff"}
    same, other_lr, other_cutoff = (
        argument_digests(read, (cls(cutoff=cutoff, lr=lr),), {}) for cutoff, lr in [(1, 1), (1, 2), (2, 1)]
    )
    assert same == other_lr and same["cfg.cutoff"] != other_cutoff["cfg.cutoff"]


@pytest.mark.parametrize(
    ("function", "make"),
    [
        (lambda cfg: cfg["cutoff"], dict),
        (lambda cfg: cfg.get("cutoff", 5) + cfg.get("absent", 0), dict),
        (lambda cfg: getattr(cfg, "cutoff", None) if cfg is not None else 0, Plain),
        (lambda cfg: [(lambda: cfg.cutoff)() for _ in range(2)], Plain),
        (lambda cfg: cfg.data["inner"].cutoff, lambda **fields: Plain(data={"inner": Plain(**fields)})),
        (lambda cfg: cfg.cutoff, lambda **fields: Plain(**fields, lock=threading.Lock())),
        (assigns, Plain),
        (lambda self: self.lazy, Data),
        (lambda self: self.decorated.local(), Data),
    ],
)
def test_reads_are_followed(function, make):
    assert counted(function, make) == {"cutoff"}


def reads_lr(function):
    @functools.wraps(function)
    def wrapper(cfg):
        return cfg.lr * function(cfg)

    return wrapper


@pytest.mark.parametrize(
    ("function", "make"),
    [
        (lambda cfg: (cfg.cutoff, repr(cfg)), Plain),
        (lambda cfg: (cfg.cutoff, cfg.__dict__), Plain),
        (lambda cfg: (cfg.cutoff, cfg.__getattribute__("lr")), Plain),
        (lambda cfg: getattr(cfg, "l" + cfg.name), lambda **fields: Plain(**fields, name="r")),
        (lambda cfg: (cfg["cutoff"], cfg.items()), dict),
        (lambda cfg: cfg.get("cutoff", cfg), dict),
        (lambda cfg, name="lr": cfg[name if name else "cutoff"], dict),
        (lambda cfg: (cfg.cutoff, cfg._asdict()), Named),
        (lambda cfg: (cfg.cutoff, cfg.state_dict()), Module),
        (lambda cfg: cfg.itself().cutoff, Data),
        (lambda cfg: cfg.itself().cutoff, Derived),
        (lambda cfg: None, Plain),
        (reads_lr(lambda cfg: cfg.cutoff), Plain),
        (by_locals, Plain),
        (aliased, Plain),
    ],
)
def test_an_object_that_goes_anywhere_else_counts_whole(function, make):
    assert counted(function, make) == {"cutoff", "lr"}


expressions = st.recursive(
    st.sampled_from(["c", "c.cutoff", "c.lr", "c.double", "getattr(c, 'lr', 0)", "c.itself().lr", "0"]),
    lambda inner: st.builds(
        str.format,
        st.sampled_from(
            [
                "({0}, {1})",
                "({0} or {1})",
                "({0} if {1} else c).cutoff",
                "(lambda d: {1})({0})",
                "[{0} for _ in [{1}]]",
                "(lambda c: {1})({0})",
                "(c is None, {1})",
                "vars({0})",
                "getattr({0}, 'lr', {1})",
            ]
        ),
        inner,
        inner,
    ),
    max_leaves=5,
)


@given(expressions)
def test_equal_keys_mean_equal_results(expression):
    function, results = eval(f"lambda c: {expression}", {}), {}
    for cutoff, lr in [(0, 0), (0, 1), (1, 0), (1, 1)]:
        config = Data(cutoff=cutoff, lr=lr)
        try:
            result = shown(function(config))
        except (AttributeError, TypeError):
            result = None
        assert results.setdefault(call_key(function, (config,), {}).digest, result) == result


def shown(value):
    if isinstance(value, Data):
        return vars(value)
    return list(map(shown, value)) if isinstance(value, list | tuple) else value


def test_a_folder_in_a_field_that_is_not_read_is_not_tracked():
    Path("runs").mkdir()
    before = call_key(lambda args: args.cutoff, (Plain(cutoff=1, output_dir="runs"),), {})
    Path("runs/train.log").touch()
    assert not before.changed_inputs()


@pytest.mark.parametrize("cls", [*CLASSES, dict])
def test_a_dotted_name_reaches_a_field_of_an_object_that_counts_whole(cls):
    def nested(**fields):
        return Plain(optimizer=cls(**fields))

    assert counted(lambda cfg: cfg, cls, {"cfg.lr": None}) == {"cutoff"}
    assert counted(lambda cfg: cfg, nested, {"cfg.optimizer.lr": bool}) == {"cutoff"}


def test_a_dotted_name_overrides_a_read_and_must_exist():
    assert counted(lambda self: self.double + self.lr, Data, {"self.double": None}) == {"lr"}
    with pytest.raises(CacheKeyError, match=r"'cfg\.rate'.*no such field"):
        counted(lambda cfg: cfg, Plain, {"cfg.rate": None})
    with pytest.raises(ValueError, match=r"'config\.lr'"):
        on_rank0(key={"config.lr": None})(lambda cfg: cfg)


@pytest.mark.parametrize("cls", [argparse.Namespace, Slotted, Plain])
def test_ranks_compare_the_settings_of_an_object_that_counts_whole(cls):
    def digests(cutoff, rank):
        config = Plain(data=cls(cutoff=cutoff, lr=1)) if cls is not Plain else Plain(cutoff=cutoff)
        config.local_rank, config.samples = rank, torch.rand(2)
        return argument_digests(lambda cfg: cfg, (config,), {})

    assert digests(1, 0) == digests(1, 1) != digests(2, 0)


def test_register_key_stands_for_the_state_of_a_class_and_its_subclasses():
    class Foreign(Plain):
        pass

    class Child(Foreign):
        pass

    register_key(Foreign, lambda value: value.lr)
    assert counted(lambda cfg: cfg.cutoff, lambda **fields: Child(**fields, lock=threading.Lock())) == {"lr"}
    for arguments in [(Foreign(), len), (Foreign, None), (dict, len)]:
        with pytest.raises(TypeError):
            register_key(*arguments)


def test_words_in_dict_keys_and_in_a_librarys_object_are_not_folders():
    Path("data").mkdir()
    module = torch.nn.Identity()
    module.name = "data"
    key = call_key(lambda value: value, ([{"data": 1}, module],), {})
    assert "files of argument value" not in key.parts
