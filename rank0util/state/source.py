"""The text that stands for one function's code: its source without comments and docstrings, or its bytecode.

The file on disk may have been edited since it was imported. So source counts only if compiling it gives the
bytecode that is running.
"""

import ast
import copy
import dis
import functools
import inspect
import linecache
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_MEANINGFUL_FLAGS = (
    inspect.CO_VARARGS
    | inspect.CO_VARKEYWORDS
    | inspect.CO_GENERATOR
    | inspect.CO_COROUTINE
    | inspect.CO_ASYNC_GENERATOR
)
_QUESTIONS = {
    "existence": "exists lexists isfile isdir is_file is_dir access stat FileNotFoundError OSError CDLL",
    "errors": "ExceptHandler suppress",
    "creation": "FileExistsError",
    "names": "listdir scandir iterdir glob iglob rglob walk CDLL",
    "sizes": "getsize st_size",
    "times": "getmtime getctime st_mtime st_ctime st_mtime_ns st_ctime_ns",
    "seed": "initial_seed get_rng_state",
}
"""The names by which code asks about the state of things, such as whether its own output is there yet."""
_TIDYING = ("mkdir", "makedirs", "remove", "unlink", "rmtree")


@dataclass(frozen=True)
class FunctionText:
    text: str
    decorators: tuple[tuple[str, str], ...] = ()
    """Each one's name, and its text."""
    mentions: frozenset[str] = frozenset()
    """The kinds of question in `_QUESTIONS` that it may ask."""


def source_of(code: CodeType) -> FunctionText:
    return _source_of(code, id(code))  # Code objects compare equal whatever their file and decorators.


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """`code` and that of the functions, classes and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


@functools.lru_cache(maxsize=4096)
def _source_of(code: CodeType, identity: int) -> FunctionText:
    filename = code.co_filename
    linecache.checkcache(filename)
    running = bytecode_of(code)
    candidates = _definitions("".join(linecache.getlines(filename))).get(code.co_name, [])
    for compiled, node in sorted(candidates, key=lambda pair: pair[0].co_firstlineno != code.co_firstlineno):
        if bytecode_of(compiled) == running:
            return _text_of(node)
    names = {name for inner in nested_code(code) for name in inner.co_names}
    return FunctionText(f"{sys.implementation.cache_tag} {running}", (), _questions(names) | {"errors"})


@functools.lru_cache(maxsize=16)
def _definitions(text: str) -> dict[str, list[tuple[CodeType, _Definition]]]:
    """A file's functions by name, compiled and parsed. Lambdas that share a line are left out."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            module = ast.parse(text)
            compiled = compile(module, "<source>", "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError):
        return {}
    nodes: dict[tuple[str, int], list[_Definition]] = {}
    for node in ast.walk(module):
        if isinstance(node, _Definition):
            first = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
            nodes.setdefault((getattr(node, "name", "<lambda>"), first), []).append(node)
    definitions: dict[str, list[tuple[CodeType, _Definition]]] = {}
    for code in nested_code(compiled):
        found = nodes.get((code.co_name, code.co_firstlineno), [])
        if len(found) == 1:
            definitions.setdefault(code.co_name, []).append((code, found[0]))
    return definitions


def _text_of(definition: _Definition) -> FunctionText:
    definition = copy.deepcopy(definition)
    for node in ast.walk(definition):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            has_docstring = ast.get_docstring(node, clean=False) is not None
            node.body = node.body[has_docstring:] or [ast.Pass()]
    mentions = _questions(set(_names(definition)))
    if isinstance(definition, ast.Lambda):
        return FunctionText(_dump(definition), (), mentions)
    decorators, definition.decorator_list = definition.decorator_list, []
    named = tuple((ast.unparse(getattr(each, "func", each)), _dump(each)) for each in decorators)
    return FunctionText(_dump(definition), named, mentions)


def _dump(node: object) -> str:
    """The same in every Python, which `ast.dump` and `ast.unparse` are not."""
    if isinstance(node, ast.Constant):
        return _constant(node.value)
    if isinstance(node, ast.JoinedStr):  # Some parsers put empty texts between its parts.
        return f"f{_dump([part for part in node.values if getattr(part, 'value', None) != ''])}"
    if isinstance(node, ast.AST):
        fields = (f"{name}={_dump(item)}" for name, item in ast.iter_fields(node) if item not in (None, []))
        return f"{type(node).__name__}({','.join(fields)})"
    return f"[{','.join(map(_dump, node))}]" if isinstance(node, list) else ascii(node)


def _questions(names: set[str]) -> frozenset[str]:
    return frozenset(kind for kind, words in _QUESTIONS.items() if not names.isdisjoint(words.split()))


def _names(node: ast.AST) -> Iterator[str]:
    """Without those of a test that only guards a `raise`, or the making or removing of a path."""
    if isinstance(node, ast.If) and not node.orelse and len(node.body) == 1:
        call = getattr(getattr(node.body[0], "value", None), "func", None)
        if isinstance(node.body[0], ast.Raise) or getattr(call, "attr", getattr(call, "id", "")) in _TIDYING:
            return
    if not isinstance(node, ast.Assert | ast.Raise):
        yield getattr(node, "attr", getattr(node, "id", type(node).__name__))
        for child in ast.iter_child_nodes(node):
            yield from _names(child)


def bytecode_of(code: CodeType) -> str:
    """Free of line numbers. Constants appear where they are used, which leaves the docstring out."""
    steps = [
        (step.opname, _constant(code.co_consts[step.arg or 0]) if step.opcode in dis.hasconst else step.arg)
        for step in dis.get_instructions(code)
    ]
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    return repr(
        (steps, names, counts, code.co_flags & _MEANINGFUL_FLAGS, getattr(code, "co_exceptiontable", b""))
    )


def _constant(value: object) -> str:
    if isinstance(value, CodeType):
        return f"code({bytecode_of(value)})"
    if isinstance(value, tuple):
        return f"({','.join(map(_constant, value))})"
    if isinstance(value, frozenset):
        return f"{{{','.join(sorted(map(_constant, value)))}}}"
    return hex(value) if type(value) is int else ascii(value)
