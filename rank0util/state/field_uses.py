"""Which fields a function's bytecode reads of one of its parameters."""

import dis
import functools
from collections.abc import Iterator
from types import CodeType
from typing import Literal, NamedTuple

from rank0util.state.references import instructions, variables
from rank0util.state.source import nested_code

_SEES_LOCALS = {"locals", "vars", "eval", "exec", "super", "_getframe", "currentframe"}
_SIMPLE_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_GLOBAL", "LOAD_DEREF")
_CALLS = ("PRECALL", "CALL", "CALL_METHOD", "CALL_FUNCTION")


class Step(NamedTuple):
    how: Literal["attribute", "item", "get", "assign", "test"]
    """`x.name`, `x["name"]`, `x.get("name")`, `x.name = ...`, or `x is None`."""
    name: str = ""


Chain = tuple[Step, ...]
"""What is read, one step after another. The value at its end may go anywhere, unless it is only tested."""
WHOLE: frozenset[Chain] = frozenset({()})


@functools.lru_cache(maxsize=4096)
def field_uses(code: CodeType, parameter: str) -> frozenset[Chain]:
    """Every use of the parameter. A variable of the same name in an inner function only adds to them."""
    chains: set[Chain] = set()
    for inner in nested_code(code):
        steps = instructions(inner)
        if any(step.opname == "LOAD_GLOBAL" and step.argval in _SEES_LOCALS for step in steps):
            return WHOLE
        if not {"_getframe", "currentframe"}.isdisjoint(inner.co_names):
            return WHOLE
        chains.update(_uses(steps, parameter, parameter in (*inner.co_cellvars, *inner.co_freevars)))
    return frozenset(chains)


def _uses(steps: list[dis.Instruction], parameter: str, is_cell: bool) -> Iterator[Chain]:
    for index, step in enumerate(steps):
        # From Python 3.13, LOAD_FAST of a cell only hands it to an inner function.
        if "LOAD" not in step.opname or ("DEREF" if is_cell else "FAST") not in step.opname:
            continue
        *earlier, last = variables(step)
        if parameter in earlier and step.opname.startswith("LOAD"):
            yield ()
        if last != parameter:
            continue
        before = steps[index - 1]
        if not earlier and before.opname == "LOAD_GLOBAL" and before.argval in ("getattr", "hasattr"):
            name, end = _constant_call(steps, index + 1, 1)
            yield () if name is None else (Step("attribute", name), *_chain(steps, end))
        else:
            yield tuple(_chain(steps, index + 1))


def _chain(steps: list[dis.Instruction], index: int) -> Iterator[Step]:
    while index + 1 < len(steps):
        step, following = steps[index : index + 2]
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            name, end = _constant_call(steps, index + 1, 0) if step.argval == "get" else (None, 0)
            yield Step("attribute", step.argval) if name is None else Step("get", name)
            index = index + 1 if name is None else end
        elif _is_text(step) and (following.opname == "BINARY_SUBSCR" or following.argrepr == "[]"):
            yield Step("item", step.argval)
            index += 2
        else:
            if step.opname == "STORE_ATTR":
                yield Step("assign", step.argval)
            elif step.opname.endswith("_NONE") or (step.argrepr == "None" and following.opname == "IS_OP"):
                yield Step("test")
            return


def _constant_call(steps: list[dis.Instruction], index: int, earlier: int) -> tuple[str | None, int]:
    """For `("name")` or `("name", simple)` after `earlier` arguments: the name, and where the call ends."""
    if not _is_text(steps[index]):
        return None, 0
    count = 2 if steps[index + 1].opname in _SIMPLE_LOADS else 1
    call = steps[index + count]
    if call.opname not in _CALLS or call.arg != earlier + count:
        return None, 0
    return steps[index].argval, index + count + 1 + (call.opname == "PRECALL")


def _is_text(step: dis.Instruction) -> bool:
    return step.opname == "LOAD_CONST" and type(step.argval) is str
