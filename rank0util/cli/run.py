"""`rank0util run`: call a decorated function, so that a training job finds its result in the cache."""

import argparse
import dataclasses
import importlib
import importlib.machinery
import importlib.util
import inspect
import os
import reprlib
import sys
import traceback
import types
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from rank0util.base.errors import Rank0Error
from rank0util.base.log import logger
from rank0util.call import Definition, definition_of
from rank0util.cli.conversion import annotation_of, convert
from rank0util.state.short_repr import short_repr


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="MODULE:FUNCTION", help="or SCRIPT.py:FUNCTION")
    # With nargs="*", a flag after the target would end the values before they begin.
    parser.add_argument(
        "values", nargs="+", default=[], metavar="NAME=VALUE", help="converted by the function's annotations"
    ).required = False
    parser.add_argument("--refresh", action="store_true", help="compute even if the result is cached")
    parser.add_argument("--device", help="instead of the decorator's: cpu on a node without a GPU, say")
    parser.add_argument("--cache-dir", metavar="DIR", help="instead of the decorator's")


def run(args: argparse.Namespace) -> int:
    try:
        with redirect_stdout(sys.stderr):
            value = _call(args)
    except (Rank0Error, BrokenPipeError):
        raise
    except Exception:  # The fault is in the user's own code, so its traceback is what helps.
        traceback.print_exc()
        return 1
    shortener = reprlib.Repr()
    shortener.maxstring = shortener.maxother = 2000
    shortener.maxlist = shortener.maxtuple = shortener.maxdict = shortener.maxset = 50
    try:
        text = shortener.repr(value)
    except ValueError:  # An integer with more digits than Python prints.
        text = short_repr(value)
    print(text)
    return 0


def _call(args: argparse.Namespace) -> Any:
    found = _find(args.target)
    definition = definition_of(getattr(found, "__func__", found))
    if definition is None:
        raise Rank0Error(
            f"{args.target} must be a function with @on_rank0 or @on_shards as its outermost decorator"
        )
    function, options = definition.function, definition.options
    owner = (found.__self__,) if hasattr(found, "__self__") else ()
    overrides = {"device": args.device, "cache": args.cache_dir}
    try:
        options = dataclasses.replace(options, **{name: text for name, text in overrides.items() if text})
    except ValueError as error:
        raise Rank0Error(str(error)) from None
    if options.cache is False:
        logger.warning("%s has cache=False, so no job will find this result", args.target)

    bound = _bind(types.MethodType(function, *owner) if owner else function, args.values, options.sharded)
    shown = ", ".join(f"{name}={short_repr(value)}" for name, value in bound.arguments.items())
    logger.info("calling %s(%s)", args.target.rpartition(":")[2], shown)
    return (
        Definition(function, options)
        .call((*owner, *bound.args), bound.kwargs)
        .run(refresh=args.refresh)
        .value
    )


def _find(target: str) -> Any:
    place, _, name = target.rpartition(":")
    if not place or not name:
        raise Rank0Error(f"{target!r} names no function; write MODULE:FUNCTION or SCRIPT.py:FUNCTION")
    sys.argv = [place]
    try:
        found: Any = _load_script(place) if place.endswith(".py") or os.sep in place else _import(place)
    except SystemExit:
        raise Rank0Error(
            f'{place} exits when it is imported; put its main code under `if __name__ == "__main__":`'
        ) from None
    for attribute in name.split("."):
        if not hasattr(found, attribute):
            others = [word for word, value in getattr(found, "__dict__", {}).items() if definition_of(value)]
            raise Rank0Error(
                f"{place} has no {name}; its decorated functions are: {', '.join(others) or 'none'}"
            )
        found = getattr(found, attribute)
    return found


def _import(module: str) -> types.ModuleType:
    if not all(module.split(".")):
        raise Rank0Error(f"{module!r} is not the full name of a module")
    sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise Rank0Error(f"there is no module {module} here or on the Python path") from None


def _load_script(script: str) -> types.ModuleType:
    """Run all but the script's `__main__` block, with its neighbours importable as under `python`."""
    path = Path(os.path.expanduser(script)).absolute()
    if not path.is_file():
        raise Rank0Error(f"there is no script {script}")
    sys.path.insert(0, str(path.resolve().parent))
    importable = path.suffix == ".py" and "." not in path.stem and path.stem not in sys.modules
    name = path.stem if importable else "__mp_main__"
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if not importable:  # An isolated child could not import it either.
        import cloudpickle

        cloudpickle.register_pickle_by_value(module)
    # As `python script.py` does, trust no cached bytecode: it misses an edit made within the same second.
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


def _bind(function: Callable[..., Any], words: Sequence[str], sharded: bool) -> inspect.BoundArguments:
    signature = inspect.signature(function)
    parameters = {p.name: p for p in signature.parameters.values() if p.kind is not p.VAR_POSITIONAL}
    rest = next((p for p in parameters.values() if p.kind is p.VAR_KEYWORD), None)
    namespace = getattr(inspect.unwrap(function), "__globals__", {})
    values: dict[str, Any] = {}
    for word in words:
        name, equals, text = word.partition("=")
        if not equals:
            raise Rank0Error(f"write each argument as NAME=VALUE, not {word!r}")
        if name in values:
            raise Rank0Error(f"{name} is given twice")
        if (parameter := parameters.get(name, rest)) is None:
            raise Rank0Error(
                f"there is no parameter {name!r}; choose from: {', '.join(parameters) or 'none'}"
            )
        try:
            annotation = annotation_of(parameter, namespace)
            if sharded and name == next(iter(parameters)):
                annotation = list if annotation is parameter.empty else types.GenericAlias(list, annotation)
            values[name] = convert(text, annotation)
        except (ValueError, TypeError, RuntimeError, NameError, AttributeError, SyntaxError) as error:
            raise Rank0Error(f"cannot use {word}: {error}") from None

    if missing := [
        p.name for p in parameters.values() if p.default is p.empty and p is not rest and p.name not in values
    ]:
        raise Rank0Error(f"give a value for {', '.join(missing)}, as in {missing[0]}=VALUE")
    positional = [values.pop(p.name, p.default) for p in parameters.values() if p.kind is p.POSITIONAL_ONLY]
    return signature.bind(*positional, **values)
