"""The names that a function's bytecode reads from outside itself."""

import dis
import functools
import inspect
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Literal

from rank0util.state.source import nested_code

_Import = tuple[str, tuple[str, ...]]
"""The module to import, with leading dots if relative, and the chain from there to what is bound."""


@dataclass(frozen=True, order=True)
class Reference:
    """`a.b.c` has the chain (a, b, c). An import's chain starts with the module that the statement yields."""

    scope: Literal["global", "closure", "import"]
    chain: tuple[str, ...]
    module: str = ""


@functools.lru_cache(maxsize=4096)
def references(code: CodeType) -> tuple[Reference, ...]:
    """Sorted, so that their order does not depend on how a Python version compiles."""
    bodies = list(map(instructions, nested_code(code)))
    imports: dict[str, set[_Import]] = {}
    for name, imported in itertools.chain.from_iterable(map(_imports, bodies)):
        imports.setdefault(name, set()).add(imported)

    found = {
        Reference("import", (module,), module) for steps in bodies for module in _imported_by_call(steps)
    }
    for opname, name, attributes in itertools.chain.from_iterable(map(_loads, bodies)):
        found |= {Reference("import", chain + attributes, module) for module, chain in imports.get(name, ())}
        if "GLOBAL" in opname or opname == "LOAD_NAME":
            found.add(Reference("global", (name, *attributes)))
        elif "DEREF" in opname and name in code.co_freevars:
            found.add(Reference("closure", (name, *attributes)))
    for step in itertools.chain.from_iterable(bodies):
        if step.opname == "STORE_GLOBAL":  # An import for other functions, which may use any of it.
            found |= {Reference("import", chain, module) for module, chain in imports.get(step.argval, ())}
    if "__class__" in code.co_freevars:  # super() reads it unseen.
        found.add(Reference("closure", ("__class__",)))
    return tuple(sorted(found))


def instructions(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname not in ("EXTENDED_ARG", "PUSH_NULL")]


@functools.lru_cache(maxsize=4096)
def stored_names(code: CodeType, operation: str) -> tuple[str, ...]:
    """The names that one kind of instruction uses. A STORE covers the DELETE of its kind."""
    wanted = (operation, operation.replace("STORE", "DELETE"))
    steps = itertools.chain.from_iterable(map(dis.get_instructions, nested_code(code)))
    return tuple(sorted({step.argval for step in steps if step.opname in wanted}))


def touched_attributes(cls: type, codes: Iterable[CodeType]) -> tuple[set[str], set[str]]:
    """The attributes that some code assigns and those that it names, through the methods of `cls` too."""
    pending, assigned, mentioned = list(codes), set[str](), {"__init__"}
    while pending:
        code = pending.pop()
        names = {name for inner in nested_code(code) for name in inner.co_names}
        # Overridden ones too, which `super()` reaches.
        members = (vars(base).get(name) for name in names - mentioned for base in cls.__mro__)
        pending += filter(None, map(code_of, members))
        assigned.update(stored_names(code, "STORE_ATTR"))
        mentioned |= names
    return assigned, mentioned


def code_of(member: object) -> CodeType | None:
    """Of a method or property, unless it is under one of our decorators."""
    function = member.fget if isinstance(member, property) else member
    if not inspect.isfunction(function) or "__rank0__" in vars(function):
        return None
    return getattr(inspect.unwrap(function), "__code__", None)


def _loads(steps: list[dis.Instruction]) -> Iterator[tuple[str, str, tuple[str, ...]]]:
    """Each read of a variable, with the attributes that are read straight from it."""
    for index, step in enumerate(steps):
        if "LOAD" not in step.opname or not any(
            place in step.opname for place in ("GLOBAL", "NAME", "DEREF", "FAST")
        ):
            continue
        end = index + 1
        while end < len(steps) and steps[end].opname in ("LOAD_ATTR", "LOAD_METHOD"):
            end += 1
        *earlier, last = variables(step)
        if step.opname.startswith("LOAD"):
            yield from ((step.opname, name, ()) for name in earlier)
        yield step.opname, last, tuple(attribute.argval for attribute in steps[index + 1 : end])


def _imports(steps: list[dis.Instruction]) -> Iterator[tuple[str, _Import]]:
    """Each variable that an import statement binds."""
    module, start = "", ""
    chain: tuple[str, ...] = ()
    is_from = False
    for index, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            level, names = steps[index - 2].argval, steps[index - 1].argval
            module, is_from = "." * level + step.argval, names is not None
            start = module if is_from else module.partition(".")[0]
            chain = (start,)
        elif step.opname == "IMPORT_FROM":
            chain = (start, step.argval) if is_from else (*chain, step.argval)
        elif step.opname.startswith("STORE") and steps[index - 1].opname.startswith("IMPORT"):
            yield variables(step)[0], (module, chain)


def _imported_by_call(steps: list[dis.Instruction]) -> Iterator[str]:
    for function, argument in itertools.pairwise(steps):
        is_text = argument.opname == "LOAD_CONST" and isinstance(argument.argval, str)
        if (
            is_text
            and isinstance(function.argval, str)
            and function.argval in ("import_module", "__import__")
        ):
            yield argument.argval


def variables(step: dis.Instruction) -> tuple[str, ...]:
    """From Python 3.13, one instruction may name two."""
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)
