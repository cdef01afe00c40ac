"""Random object graphs and random changes: a miss and a hit leave what the plain run does."""

import collections
import os
import tempfile

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rank0util import on_rank0, on_shards


class Node:
    pass


class Slots:
    __slots__ = ("a", "b", "c")


MAKERS = [
    Node,
    Slots,
    dict,
    collections.OrderedDict,
    list,
    collections.deque,
    lambda: np.zeros(2),
    lambda: torch.zeros(2),
]
NAMES = "abc"


def children(node):
    if isinstance(node, Node | Slots):
        names = (
            sorted(vars(node)) if isinstance(node, Node) else [name for name in NAMES if hasattr(node, name)]
        )
        return [(name, getattr(node, name)) for name in names]
    if isinstance(node, dict):
        return list(node.items())
    return list(enumerate(node)) if isinstance(node, list | collections.deque | tuple) else []


def reachable(roots):
    found = {}
    pending = collections.deque(roots)
    while pending:
        if not isinstance(node := pending.popleft(), int) and id(node) not in found:
            found[id(node)] = node
            pending += [child for _, child in children(node)]
    return list(found.values())


def change(roots, steps):
    for target, action, name, other in steps:
        nodes = [node for node in reachable(roots) if not isinstance(node, tuple)]
        node, old = nodes[target % len(nodes)], nodes[other % len(nodes)]
        new = [other, old, MAKERS[other % len(MAKERS)](), (old, other), None][action]
        if isinstance(node, np.ndarray | torch.Tensor):
            node[other % 2] += 1 + action
        elif isinstance(node, Node | Slots):
            setattr(node, name, new) if new is not None else hasattr(node, name) and delattr(node, name)
        elif isinstance(node, dict):
            node.pop(name, None) if new is None or other % 2 else None
            node.update({} if new is None else {name: new})
        else:
            node.append(new) if new is not None else node.reverse()
    return reachable(roots)[-2:]


def picture(*roots):
    nodes = reachable(roots)
    number = {id(node): index for index, node in enumerate(nodes)}
    return [
        (
            type(node),
            node.tolist()
            if hasattr(node, "tolist")
            else [(name, number.get(id(child), (child,))) for name, child in children(node)],
        )
        for node in nodes
    ]


steps = st.lists(
    st.tuples(st.integers(0, 9), st.integers(0, 4), st.sampled_from(NAMES), st.integers(0, 15)), max_size=8
)


@settings(max_examples=int(os.environ.get("EXAMPLES", 60)))
@given(steps, steps)
def test_a_miss_and_a_hit_equal_the_plain_run_and_shards_leave_no_trace(build, changes):
    def run(function):
        change(roots := (Node(), {"a": np.zeros(2)}, [torch.zeros(2)]), build)
        held, before = reachable(roots), picture(roots)
        result = function(roots, changes)
        return picture(roots, held, result), picture(roots) == before

    with tempfile.TemporaryDirectory() as cache:
        decorated = on_rank0(cache=cache)(change)
        assert run(decorated) == run(decorated) == run(change)
        assert len([name for name in os.listdir(cache) if name.endswith(".r0")]) == 1
    sharded = on_shards(cache=False)(lambda shard, roots, changes: len(change(roots, changes)))
    assert run(lambda *given: sharded([0, 1], *given))[1]
