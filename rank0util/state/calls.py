"""The key of a call: its code and its arguments. What the files hold is for the record to say.

A miss costs time, and a stale hit costs a wrong model. When in doubt, miss.
"""

import collections
import inspect
import marshal
import pathlib
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from rank0util.base.origins import module_name
from rank0util.cache import provenance
from rank0util.state.arguments import Invocation
from rank0util.state.code import Parts
from rank0util.state.fields import Identities, all_fields
from rank0util.state.files import MISSING, FileSet, Root
from rank0util.state.introspection import closure_values, torch_modes
from rank0util.state.paths import Named, Prober, absolute
from rank0util.state.references import stored_names
from rank0util.state.short_repr import short_repr
from rank0util.state.source import source_of
from rank0util.state.tokens import combine, hex_digest, parts_digest
from rank0util.state.walk import digest_of

NAME_DIGITS = 8
FACTS = ("named", "ignored", "memo", "earlier", "sharing")
"""The kinds of digest that are not in a key, and count for a result only if its record says so."""
_NAMED_IN_A_MESSAGE = 5
_DETAILS = 300
"""How many nested fields get a digest of their own, only so that a miss can name one."""


class Scope(NamedTuple):
    """What the key tells the record. It goes with the work, as JSON."""

    named: Sequence[Sequence[str]] = ()
    """The paths in the arguments: each one's absolute name, its place, and the argument's label."""
    by_content: Sequence[str] = ()
    in_globals: Sequence[str] = ()
    ignored: Mapping[str, Sequence[str]] = {}
    """The texts in each argument that `key` leaves out. They count after all if they name an output."""
    facts: Mapping[str, Mapping[str, str]] = {}
    """For each of `FACTS`, digests by name."""
    libraries: Sequence[str] = ()
    mentions: Sequence[str] = ()
    """As in `FunctionText`, of all the user's code."""
    doubts: Sequence[str] = ()
    is_vouched: bool = False
    """By `version`, which stands for the code."""
    directory: str | None = None
    has_plain_arguments: bool = False
    """True if the key has found no code of the user's in them."""


@dataclass(frozen=True)
class CallKey:
    name: str
    digest: str
    """It ends with digits that depend on `name` alone, so a function's entries can be found by file name."""
    parts: dict[str, str]
    """Digests by labels such as "argument cutoff"."""
    arguments: dict[str, str]
    """Short descriptions, for people."""
    scope: Scope = field(repr=False, compare=False)
    _files: FileSet = field(repr=False, compare=False)
    _indices: Sequence[int] = field(repr=False, compare=False)
    """Which of `_files` are this key's."""
    details: dict[str, str] = field(default_factory=dict, repr=False, compare=False)

    def header(self, seconds: float) -> dict[str, Any]:
        """The header of this call's entry, for work that took `seconds`."""
        described = {"arguments": self.arguments, "parts": self.parts, "details": self.details}
        return provenance(self.digest, self.name, seconds) | described

    def changed_inputs(self) -> list[str]:
        """The paths in the arguments that have changed since the key was made."""
        return self._files.changed(self._indices)

    def explain_miss(self, earlier: Sequence[Mapping[str, Any]]) -> str:
        """How this key differs from the most similar of the `earlier` entries, given by their headers."""
        if not earlier:
            return "no earlier result"
        nearest = min(earlier, key=lambda header: len(_differing(header["parts"], self.parts)))
        before = nearest["parts"]
        if not (labels := _differing(before, self.parts)):
            return "the earlier result cannot be used"
        # What an edit brings into reach, or takes out of it, is only a consequence of that edit.
        labels = [label for label in labels if label in before and label in self.parts] or labels
        inner = _differing(nearest["details"], self.details) if type(nearest.get("details")) is dict else []
        labels = [deepest for label in labels for deepest in _deepest(label, inner)]
        more = len(labels) - _NAMED_IN_A_MESSAGE
        return "changed: " + ", ".join(labels[:_NAMED_IN_A_MESSAGE]) + f" and {more} more" * (more > 0)


def call_key(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    key: Identities | None = None,
    version: object = None,
    directory: pathlib.Path | None = None,
) -> CallKey:
    """The key of `function(*args, **kwargs)`. File digests are memoised in the cache `directory`."""
    return key_of(Invocation(function, args, kwargs, key or {}), version, directory)


def key_of(
    call: Invocation, version: object, directory: pathlib.Path | None, extra: Mapping[str, str] | None = None
) -> CallKey:
    """`extra` holds further parts. With them come torch's modes, if the work may be affected by those."""
    parts = Parts(call.origins(), call.root, call.key, Prober(), follows_code=version is None)
    arguments = call.arguments()
    with call.within_depth():
        call.add_to(parts, arguments, strict=True)
        is_plain = version is None and not parts.pending
        if version is None:
            parts.add_reached("function", "", call.function)
            if (release := call.origins().release) is not None:
                parts.digests["release of its library"] = digest_of(release)
        else:
            _add_version(parts, call, version)
        parts.finish()
    if extra is not None:
        modes = torch_modes() if parts.libraries - {"numpy"} or version is not None else {}
        parts.digests |= {label: digest_of(value) for label, value in {**extra, **modes}.items()}
    (key,) = keys_of(call, call.name, [(parts, arguments)], directory)
    return replace(key, scope=key.scope._replace(has_plain_arguments=is_plain), details=_details(parts))


def keys_of(
    call: Invocation,
    name: str,
    each: Sequence[tuple[Parts, Mapping[str, Any]]],
    directory: pathlib.Path | None,
) -> list[CallKey]:
    """A key for each (parts, arguments). Their files are digested together."""
    indices: dict[Root, int] = {}

    def numbered(paths: Iterable[Root]) -> set[int]:
        return {indices.setdefault(path, len(indices)) for path in paths}

    roots = [_roots(parts) for parts, _ in each]
    named = [numbered(root for root, *_ in own) for own in roots]
    read = [numbered(path for one in parts.paths.values() for path in one.contents) for parts, _ in each]
    always_read = set().union(*read)
    files = FileSet(list(indices), directory, [own - always_read for own in named])
    contents = dict(zip(indices, files.digests, strict=True))
    keys, suffix = [], digest_of(name)[:NAME_DIGITS]
    for (parts, arguments), own, *numbers in zip(each, roots, named, read, strict=True):
        digests = dict(parts.digests)
        for label, one in parts.paths.items():
            if one.contents:  # What is not there, such as a URL, is known only by its name.
                found = [path if contents[path] == MISSING else contents[path] for path in one.contents]
                digests[f"files of {label}"] = digest_of(found)
        shown = {
            word: short_repr(value) for word, value in arguments.items() if f"argument {word}" in digests
        }
        scope = _scope(call, parts, own, contents, directory)
        digest = parts_digest(name, digests) + suffix
        keys.append(CallKey(name, digest, digests, shown, scope, files, sorted(numbers[0] | numbers[1])))
    return keys


def _roots(parts: Parts) -> list[tuple[Root, str, str]]:
    """As `Scope.named`. A long list of paths is one root, which has no place but a name of its own."""
    roots: list[tuple[Root, str, str]] = []
    for label, one in parts.paths.items():
        if label.startswith("argument "):
            roots += [
                (str(pathlib.PurePath(absolute(path))), place, label) for path, place in one.located.items()
            ]
            roots += [
                (paths, f"the paths of {label} {hex_digest(marshal.dumps(paths, 2))}", label)
                for paths in one.lists
            ]
    return roots


def _scope(
    call: Invocation,
    parts: Parts,
    roots: Sequence[tuple[Root, str, str]],
    contents: Mapping[Root, str],
    directory: pathlib.Path | None,
) -> Scope:
    reached = [one for label, one in parts.paths.items() if not label.startswith("argument ")]
    ignored = {
        label: texts_in(parts.variables[label].value) for label in call.key if label in parts.variables
    }
    facts = {
        "named": {place: contents[root] for root, place, _ in roots},
        "ignored": {label: digest_of(texts) for label, texts in ignored.items() if texts},
        "memo": parts.memos,
        "earlier": parts.earlier,
        "sharing": {"objects": hex_digest(combine("", parts.walk.repeated)), "arrays": parts.walk.overlaps()},
    }
    functions = parts.functions or [call.root] * inspect.isfunction(call.root)
    return Scope(
        named=[(root if isinstance(root, str) else "", place, label) for root, place, label in roots],
        by_content=[path for one in parts.paths.values() for path in one.contents],
        in_globals=sorted({path for one in reached for paths in (one.located, *one.lists) for path in paths}),
        ignored={label: texts for label, texts in ignored.items() if texts},
        facts=facts,
        libraries=sorted(parts.libraries) if parts.follows_code else (),
        mentions=sorted({word for each in functions for word in source_of(each.__code__).mentions}),
        doubts=parts.doubts[:1],
        is_vouched=not parts.follows_code,
        directory=directory and str(directory),  # type: ignore[arg-type]
    )


def texts_in(value: Any, depth: int = 2) -> list[str]:
    """The texts and paths near its surface."""
    if issubclass(type(value), str | pathlib.PurePath):
        return [str(value)]
    inner = value if type(value) in (list, tuple) else (depth and all_fields(value)) or {}
    items = inner.values() if type(inner) is dict else inner
    return [text for item in items for text in texts_in(item, depth - 1)] if depth else []


def _details(parts: Parts) -> dict[str, str]:
    details: dict[str, str] = {}
    pending, parts.walk.paths = collections.deque(parts.values.items()), Named()
    while pending and len(details) < _DETAILS:
        label, value = pending.popleft()
        fields = all_fields(value) if type(value) is not dict or len(value) < _DETAILS else None
        for name, item in (
            fields.items() if fields and label.startswith(("argument", "global", "clos")) else ()
        ):
            inner = label if name in ("_modules", "_parameters", "_buffers") else f"{label}.{name}"
            details[inner] = hex_digest(parts.walk.named(name, item))[:8] if inner != label else ""
            pending.append((inner, item))
    return details


def _differing(before: Mapping[str, Any], now: Mapping[str, str]) -> list[str]:
    return [label for label in {**now, **before} if before.get(label) != now.get(label)]


def _deepest(label: str, differing: Sequence[str]) -> list[str]:
    below = [other for other in differing if other.startswith(f"{label}.")]
    return [one for one in below if not any(other.startswith(f"{one}.") for other in below)] or [label]


def _add_version(parts: Parts, call: Invocation, version: object) -> None:
    """A version stands for the code, but not for what tells two functions with that code apart."""
    root = call.root
    if not inspect.isfunction(root):  # A partial or a callable object.
        parts.add_reached("function", "", root.__self__ if inspect.ismethod(root) else root)
    module = module_name(getattr(root, "__globals__", None) or vars(sys.modules[type(root).__module__]))
    parts.add_reached("version", "", (module.encode(), call.name.encode(), version))
    del parts.paths["version"]
    for name, value in closure_values(root).items() if inspect.isfunction(root) else ():
        if name not in stored_names(root.__code__, "STORE_DEREF") and _is_constant(value):
            parts.add_reached(f"closure variable {name}", name, value)


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_constant, value))
    return isinstance(value, int | float | complex | str | bytes | pathlib.PurePath | None)
