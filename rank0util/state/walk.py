"""The walk over objects, which turns each into a token. Keys, the ranks' comparison and changes rest on it.

Types count (1, 1.0 and True differ), and so do the sign of zero and the order of a dict, since a function
can see them. The order of a set, an array's strides and a tensor's device do not.
"""

import contextlib
import copyreg
import enum
import functools
import gc
import itertools
import marshal
import os
import pathlib
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

import xxhash

from rank0util.base.origins import class_names, is_library_class
from rank0util.base.patches import unpatched
from rank0util.codec import faithful, tensors, without_collections
from rank0util.codec.views import overlapping
from rank0util.state import shapes
from rank0util.state.fields import ClassOnly
from rank0util.state.files import MANY_FILES
from rank0util.state.identities import Text, declared_identity, hidden_attributes, known_identity, no_effect
from rank0util.state.paths import Content, Named, Prober, absolute
from rank0util.state.shapes import Shape, shape_of
from rank0util.state.tables import is_table
from rank0util.state.tokens import (
    NUMBER_KINDS,
    PER_RANK,
    SCALARS,
    combine,
    elements_token,
    hex_digest,
    is_device,
    text_token,
)

COPIED_BY_WRAPS = frozenset(
    {
        "__module__",
        "__doc__",
        "__annotations__",
        "__annotate__",
        "__signature__",
        "__type_params__",
        "__rank0__",
    }
)
LRU_CACHE: Any = type(functools.cache(len))
_COMPILER_NOTES = ("_dynamo_", "_is_torch_compile", "_compiled_call_impl")
_DESCRIPTORS = (
    *(types.MemberDescriptorType, types.GetSetDescriptorType, types.WrapperDescriptorType),
    *(types.MethodDescriptorType, types.ClassMethodDescriptorType),
)
# Where functools, numba, numpy and TorchScript keep the function that they wrap.
_WRAPPED = ("__wrapped__", "py_func", "pyfunc", "_torchdynamo_inline")
_MEMOISERS = {"functools", "numba", "torch", "jax", "jaxlib", "tensorflow", "rank0util"}
"""Their wrappers hold what they have computed or compiled, so only `_WRAPPER_SETTINGS` count."""
_WRAPPER_SETTINGS = ("__self__", "targetoptions", "refresh")
_UNWATCHED = {f"{os.name}.getcwd", f"{os.name}.getcwdb"}
"""A call through a reference to one of these cannot be seen, so the answer counts in the key."""
_NUMBERS = frozenset({int, float, bool, type(None)})
_BATCH = 1024
_UNSHARED = max(map(sys.getrefcount, [object()]))
"""The reference count of what only one list holds."""
_Way = Callable[[Any], bytes]


class _Strings(enum.Enum):
    """Which strings may be paths."""

    ANY = enum.auto()
    NOT_WORDS = enum.auto()
    NONE = enum.auto()


_NO_PATHS = _Strings.NONE


class Code(Protocol):
    """Gives tokens for functions, classes and modules."""

    def token(self, definition: Any) -> bytes: ...
    def class_token(self, cls: type) -> bytes: ...
    def add_memo(self, name: str, value: Any) -> None: ...
    def is_users(self, module: object) -> bool: ...


class CodeByName:
    def token(self, definition: Any) -> bytes:
        return text_token(getattr(definition, "__qualname__", definition.__name__))

    class_token = token

    def add_memo(self, name: str, value: Any) -> None:
        pass

    def is_users(self, module: object) -> bool:
        return False


class Walk:
    """Without `code`, functions and classes count by name. Without a `prober`, paths count as text.

    `between_ranks` leaves out what ranks may differ in: the order of a dict, gradients, and fields such as
    `local_rank`. To `skim` is to leave out the elements of arrays and the user's identities, when only what
    is reached matters.
    """

    def __init__(
        self,
        code: Code | None = None,
        prober: Prober | None = None,
        *,
        between_ranks: bool = False,
        skim: bool = False,
    ) -> None:
        self.paths = Named()
        self.unreadable: list[Any] = []
        """The objects whose state could not be read. Each has counted by its class."""
        self.repeated: list[bytes] = []
        """The tokens of the objects that can change, each time that one was met again."""
        self.array_bytes = 0
        self._code, self._prober = code or CodeByName(), prober
        self._between_ranks, self.skim = between_ranks, skim
        self._strings = _Strings.ANY if prober else _Strings.NONE
        self._finished: dict[int, bytes] = {}
        self._alive: list[Any] = []  # So that no id is reused.
        self._arrays: list[Any] = []
        self._ndarray: type | None = None
        self._depths: dict[int, int] = {}
        self._ways: dict[type, _Way] = {}
        self._class_tokens: dict[type, bytes] = {}
        self._layouts: dict[tuple[Any, ...], bytes] = {}
        self._plain_names: dict[tuple[Any, ...], bytes | None] = {}

    def token(self, value: Any, is_shared: bool = True) -> bytes:
        """What is not shared will not be met again, and need not be remembered."""
        cls = type(value)
        if scalar := SCALARS.get(cls):
            return scalar(value)
        if cls is str:
            return text_token(value) if self._strings is _NO_PATHS else self._string(value)
        number, depths = id(value), self._depths
        if token := self._finished.get(number):
            if cls is not tuple and shape_of(cls) in (Shape.OPEN, Shape.ARRAY, Shape.SEALED):
                self.repeated.append(token)
            return token
        # A dataset may hold a million.
        if cls is self._ndarray and value.dtype.kind in NUMBER_KINDS and value.flags.writeable:
            if self.skim:
                return b"a"
            token = elements_token(value)
            self._arrays.append(value)
            self.array_bytes += value.nbytes
        elif number in depths:
            return b"^%d;" % (len(depths) - depths[number])
        else:
            depths[number] = len(depths)
            try:
                token = (self._ways.get(cls) or self._ways.setdefault(cls, self._way(cls)))(value)
            finally:
                del depths[number]
        if is_shared:
            self._finished[number] = token
            self._alive.append(value)
        return token

    def named(self, name: str, value: Any) -> bytes:
        """The token of a variable's value."""
        return b"device" if is_device(name, value) else self.token(value)

    def known(self, value: Any) -> bytes:
        """Its token, if the walk has met it."""
        return self._finished.get(id(value), b"")

    @without_collections()
    def overlaps(self) -> str:
        """The digest of how the arrays and tensors that the walk has met lie in each other's memory."""
        groups = [
            sorted((span.place, span.start - group[0].start, span.strides) for span in group)
            for group in overlapping(self._arrays)
        ]
        return hex_digest(ascii(sorted(groups)).encode())

    def content(self, value: Any) -> bytes:
        """The token of an array's elements, or of all of a sealed object, whatever the user says identifies
        it."""
        cls = type(value)
        if shape_of(cls) is Shape.ARRAY:
            return self._tensor(value) if "torch Tensor" in class_names(cls) else self._array(value)
        return self._built_in_way(cls)(value)

    def _way(self, cls: type) -> _Way:
        """How to hash the instances of a class."""
        if identity := not issubclass(cls, type) and declared_identity(cls):
            if self.skim:
                return lambda value: self._instance(value, [])
            return lambda value: self._instance(
                value, [self._with(_Strings.ANY, self.token, identity(value))]
            )
        if class_names(cls)[0] == "numpy ndarray":
            self._ndarray = cls
        way, package = self._built_in_way(cls), str(cls.__module__).partition(".")[0]
        if package in (*sys.stdlib_module_names, "numpy") or cls is Text or shape_of(cls) is Shape.ARRAY:
            return way
        return functools.partial(
            self._with, _Strings.ANY if shapes.holds_settings(cls) else _Strings.NOT_WORDS, way
        )

    def _built_in_way(self, cls: type) -> _Way:
        ways: dict[type, _Way] = {
            list: self._sequence,
            tuple: self._sequence,
            dict: lambda value: self._fields("dict", value),
            **dict.fromkeys(shapes.SETS, lambda value: combine(cls.__name__, sorted(map(self.token, value)))),
            bytearray: lambda value: combine("bytearray", [self.token(bytes(value))]),
            memoryview: lambda view: combine(
                "view", map(self.token, (view.format, view.shape, view.readonly, view.tobytes()))
            ),
            Text: lambda text: self._with(_Strings.NONE, self.token, text.value),
            ClassOnly: lambda only: combine("fields of", [self._class_token(type(only.value))]),
            Content: self._content_of_file,
        }
        if cls in ways:
            return ways[cls]
        if issubclass(cls, shapes.DEFINITIONS):
            return self._definition
        if identity := known_identity(cls):
            return (
                (lambda _: b"no effect")
                if identity is no_effect
                else functools.partial(self._known, identity)
            )
        names = class_names(cls)
        if shape_of(cls) is Shape.ARRAY:
            if names[0] in ("numpy ndarray", "numpy memmap"):
                return self._plain_array
            return self._tensor_with_attributes if "torch Tensor" in names else self._array_with_attributes
        if "numpy generic" in names or "numpy dtype" in names:
            return self._numpy_value
        if names[0] in (
            "torch dtype",
            "torch layout",
            "torch memory_format",
            "torch qscheme",
            "torch device",
        ):
            return lambda value: b"device" if cls.__name__ == "device" else combine(str(value), [])
        if cls.__module__.startswith("pathlib") and issubclass(cls, pathlib.PurePath):
            return lambda path: combine("path", [self._place(str(path))])
        is_plain = (
            shape_of(cls) is Shape.OPEN and cls not in shapes.HOLDERS and not faithful.has_own_pickle(cls)
        )
        if is_plain and not issubclass(cls, (dict, *shapes.SEQUENCES, *shapes.SETS, os.PathLike)):
            if any("__call__" in vars(base) for base in cls.__mro__):
                return lambda value: self._callable(value) or self._object(value)
            return self._object
        return lambda value: self._callable(value) or self._pickled(value)

    def _definition(self, value: Any) -> bytes:
        """One of our replacements counts as its original, which may be a builtin."""
        original = unpatched(value)
        return self._code.token(value) if original is value else self.token(original)

    def _with(self, strings: _Strings, way: _Way, value: Any) -> bytes:
        if (before := self._strings) is strings or before is _NO_PATHS:
            return way(value)
        self._strings = strings
        try:
            return way(value)
        finally:
            self._strings = before

    def _string(self, text: str) -> bytes:
        assert self._prober is not None
        if self._prober.exists(text) and (
            self._strings is _Strings.ANY or os.path.dirname(text) or not os.path.isdir(text)
        ):
            self._place(text)
        return text_token(text)

    def _place(self, path: str) -> bytes:
        if self._prober is None:
            return text_token(path)
        place = self.paths.located[path] = self._prober.resolve(absolute(path))
        return text_token(place)

    def _content_of_file(self, content: Content) -> bytes:
        self.paths.contents.append(absolute(content.path))
        return b"content%d;" % len(self.paths.contents)

    def _sequence(self, items: Any) -> bytes:
        kind = type(items).__name__
        if len(items) > 64 and (classes := set(map(type, items))) <= _NUMBERS:
            return combine(kind, [self.token(marshal.dumps(items, 2))])
        if len(items) > MANY_FILES and len(classes) == 1 and self._strings is not _Strings.NONE:
            cls = classes.pop()
            if issubclass(cls, pathlib.Path) or (cls is str and os.path.isfile(items[0])):
                self.paths.lists.append(texts := tuple(map(str, items)))
                return combine(f"{kind} of {cls.__name__}", [self.token(marshal.dumps(texts, 2))])
        if len(items) <= _BATCH:
            return combine(kind, map(self.token, items))
        # A table of a million objects outgrows the processor's caches, and so does a list of their tokens.
        tokens = map(self.token, items, [count > _UNSHARED for count in map(sys.getrefcount, items)])
        return combine(
            kind, (combine("", itertools.islice(tokens, _BATCH)) for _ in range(0, len(items), _BATCH))
        )

    def _fields(self, kind: str, fields: Mapping[Any, Any]) -> bytes:
        """Of a dict's items or an object's attributes.

        Many objects have the same names, which are hashed once.
        """
        names = tuple(fields)
        if (known := self._plain_names.get(names, b"")) == b"":
            known = self._names_token(names)
        if known is not None:
            return combine(kind, (known, *map(self.token, list(fields.values()))))
        pairs = [
            text_token(name) + self.named(name, item)
            if type(name) is str
            else self.token(name) + self.token(item)
            for name, item in list(fields.items())
            if type(name) is not str or not self._is_left_out(name)
        ]
        return combine(kind, sorted(pairs) if self._between_ranks else pairs)

    def _names_token(self, names: tuple[Any, ...]) -> bytes | None:
        """None unless all are text that needs no special care."""
        if self._between_ranks or not all(type(name) is str for name in names):
            return None
        is_plain = not any(name.lower().endswith("device") for name in names)
        token = self._plain_names[names] = combine("names", map(text_token, names)) if is_plain else None
        return token

    def _is_left_out(self, name: str) -> bool:
        return self._between_ranks and PER_RANK.fullmatch(name) is not None

    def _object(self, value: Any) -> bytes:
        cls: Any = type(value)
        attributes = self._counted(cls, shapes.attributes_of(value))
        if (start := self._layouts.get(layout := (cls, *attributes))) is None:  # Many objects are alike.
            names = self._names_token(layout[1:])
            start = self._layouts[layout] = self._class_token(cls) + names if names else b""
        if start:
            return b"#" + xxhash.xxh3_128_digest(start + b"".join(map(self.token, attributes.values())))
        return combine("object", (self._class_token(cls), self._state(cls, attributes)))

    def _state(self, cls: Any, state: Any) -> bytes:
        if type(state) is tuple and len(state) == 2:  # Attributes and slots.
            return combine("pair", (self._state(cls, part) for part in state))
        if type(state) is not dict:
            return self._fields("attributes", {}) if state is None else self.token(state)
        return self._fields("attributes", self._counted(cls, state))

    def _state_without_handles(self, cls: Any, state: Any) -> bytes:
        """What cannot be read counts by its class, and is no doubt."""
        count, token = len(self.unreadable), self._state(cls, state)
        del self.unreadable[count:]
        return token

    def _counted(self, cls: Any, state: dict[Any, Any]) -> dict[Any, Any]:
        if dropped := _not_counted(cls, tuple(state)):
            for name in shapes.cached_properties(cls).intersection(state):
                self._code.add_memo(f"{cls.__name__}.{name}", state[name])
            state = {name: item for name, item in state.items() if name not in dropped}
        return state

    def _class_token(self, cls: type) -> bytes:
        return self._class_tokens.get(cls) or self._class_tokens.setdefault(cls, self._code.class_token(cls))

    def _instance(self, value: Any, tokens: Iterable[bytes]) -> bytes:
        return combine("instance", [self._class_token(type(value)), *tokens])

    def _known(self, identity: Callable[[Any], Any], value: Any) -> bytes:
        try:
            state = identity(value)
        except (AttributeError, KeyError, NotImplementedError):  # Another version of the library.
            state = NotImplemented
        if state is NotImplemented:
            return self._pickled(value)
        tokens = [self.token(state)]
        if not is_library_class(type(value)) or is_table(value):
            own = getattr(value, "__dict__", {})  # What the user has added.
            tokens.append(self._state(type(value), {name: own[name] for name in own if name[:1] != "_"}))
        return self._instance(value, tokens)

    def _callable(self, value: Any) -> bytes | None:
        cls = type(value)
        if name := self._exported_name(value):
            answer = [text_token(os.getcwd())] if name in _UNWATCHED and self._prober else []
            return combine("library", [text_token(name), *answer])
        if cls in shapes.HOLDERS:
            return self._fields(cls.__name__, shapes.HOLDERS[cls](value))
        if issubclass(cls, _DESCRIPTORS):
            return combine("descriptor", [text_token(f"{value.__objclass__.__name__}.{value.__name__}")])
        if not callable(value) or self._code.is_users(cls.__module__):
            return None
        if class_names(cls)[0] == "numpy ufunc" and value.__name__.endswith("(vectorized)"):
            # Only the garbage collector is told which function `frompyfunc` was given.
            return self._instance(value, [self.token(list(filter(callable, gc.get_referents(value))))])
        own = getattr(value, "__dict__", {})
        if not (wrapped := [own[name] for name in _WRAPPED if name in own]):
            return None
        if cls.__module__.partition(".")[0] not in _MEMOISERS:
            state = {**own, **shapes.attributes_of(value)}
            return self._instance(value, [self._state_without_handles(cls, state)])
        if cls is LRU_CACHE and self._code.is_users(own.get("__module__")) and value.cache_info().currsize:
            self._code.add_memo(own["__qualname__"], _kept_by(value))
        settings = {name: own[name] for name in _WRAPPER_SETTINGS if name in own}
        if "py_func" in own and not getattr(value, "_can_compile", True):  # numba was given the types.
            settings["signatures"] = sorted(str(each).encode() for each in value.nopython_signatures)
        return self._instance(value, [self.token(wrapped[0]), self._fields("settings", settings)])

    def _exported_name(self, value: Any) -> str | None:
        """The name of an object that a library offers as a function: `random.random`, `scipy.stats.norm`."""
        if not callable(value):
            return None
        is_method = type(value) in (types.MethodType, types.BuiltinMethodType)
        if is_method and (value.__self__ is None or issubclass(type(value.__self__), types.ModuleType)):
            return f"{value.__module__}.{value.__qualname__}"
        module = type(value.__self__ if is_method else value).__module__
        exports = {} if self._code.is_users(module) else getattr(sys.modules.get(module), "__dict__", {})
        return next((f"{module}.{name}" for name, export in list(exports.items()) if export is value), None)

    def _pickled(self, value: Any) -> bytes:
        """Class and state, as `pickle` would see them, with the attributes that it would lose."""
        cls = type(value)
        if issubclass(cls, shapes.SETS):
            return self._instance(
                value, [self.token(set(value)), self._state(cls, shapes.attributes_of(value))]
            )
        reducer: Any = copyreg.dispatch_table.get(cls)
        try:
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        except (RecursionError, MemoryError):
            raise
        except Exception:  # A module with parametrizations refuses, too.
            return self._object(value) if "torch Module" in class_names(cls) else self._unreadable(value)
        if isinstance(reduced, str):  # A module's own object, which is pickled by name.
            where = str(getattr(value, "__module__", None))
            if not self._code.is_users(where):
                return combine("library", [text_token(f"{where}.{reduced}")])
            return self._instance(
                value, [text_token(reduced), self._state(cls, getattr(value, "__dict__", None))]
            )
        fields: tuple[Any, ...] = (*reduced, None, None, None)
        make, arguments, state, items, pairs = fields[:5]
        if getattr(make, "__module__", None) == "copyreg" or make is cls:
            make, arguments = None, tuple(item for item in arguments if item is not cls)
        tokens = [self.token(make), self.token(arguments), self._state(cls, state)]
        tokens += [self.token(list(items or ())), self.token(dict(pairs or ()))]
        if faithful.has_own_pickle(cls) and (lost := faithful.left_out(value, state)):
            tokens.append(self._state_without_handles(cls, lost))  # A class leaves those out on purpose.
        if issubclass(cls, os.PathLike):
            tokens.append(self._place(os.fsdecode(value)))
        return self._instance(value, tokens)

    def _unreadable(self, value: Any) -> bytes:
        if issubclass(type(value), os.PathLike):
            return self._instance(value, [self._place(os.fsdecode(value))])
        self.unreadable.append(value)
        if path := file_behind(value):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                return self._instance(value, [self._place(path), self.token(value.tell())])
        return self._instance(value, [self._place(path)] if path else [])

    def _numpy_value(self, value: Any) -> bytes:
        np = sys.modules["numpy"]
        if isinstance(value, np.dtype):
            return combine("numpy.dtype", [text_token(str(value))])
        if isinstance(value, np.str_ | np.bytes_):  # As an array it would lose trailing NULs.
            text = str.__str__(value) if isinstance(value, str) else value.tobytes()[: len(value)]
            return combine("numpy.text", [self.token(text)])
        return combine("numpy.scalar", [self._array(value)])

    def _plain_array(self, array: Any) -> bytes:
        """In a key, the flag counts: to lock an array is no change if it is locked already."""
        self._arrays.append(array)
        is_locked = self._prober is not None and not sys.modules["numpy"].asarray(array).flags.writeable
        return b"locked" * is_locked + self._array(array)

    def _array_with_attributes(self, array: Any) -> bytes:
        attributes = shapes.attributes_of(array)
        return self._instance(array, [self._plain_array(array), self._state(type(array), attributes)])

    def _array(self, value: Any) -> bytes:
        array = sys.modules["numpy"].asarray(value)
        self.array_bytes += array.nbytes
        if (kind := array.dtype.kind) not in "OUTV" or (kind == "V" and not array.dtype.names):
            return b"a" if self.skim else elements_token(array)
        if kind == "V":  # The bytes between fields are arbitrary.
            content = [text_token(name) + self._array(array[name]) for name in array.dtype.names]
        else:
            content = list(map(self.token, array.ravel().tolist()))
        return combine(f"numpy.array {array.dtype} {array.shape}", content)

    def _tensor_with_attributes(self, tensor: Any) -> bytes:
        self._arrays.append(tensor)
        attributes = shapes.attributes_of(tensor)
        del attributes["_backward_hooks"]  # They are mostly a tracker's, and hold its state.
        if self._between_ranks:
            del attributes["grad"]
        return self._instance(tensor, (self._tensor(tensor), self._state(type(tensor), attributes)))

    def _tensor(self, tensor: Any) -> bytes:
        torch = sys.modules["torch"]
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta or self.skim:
            return combine(f"{tensor.dtype} {tuple(tensor.size()) if tensor.is_meta else ''}", [])
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:  # A DTensor, say.
            return self._unreadable(tensor)
        with contextlib.suppress(RuntimeError, TypeError):  # The short way: a dataset may hold a million.
            return self._array(torch.Tensor.numpy(tensor, force=True))
        if tensor.is_quantized:
            parts = [tensor.int_repr(), tensor.dequantize()]
        elif tensor.is_nested or tensor.is_mkldnn:
            parts = list(tensor.unbind()) if tensor.is_nested else [tensor.to_dense()]
        else:
            parts = [tensors.take_apart(shapes.elements_of(tensor))]
        return combine(str(tensor.dtype), [Walk().token(parts)])  # It lets go of any host copy at once.


def digest_of(value: Any) -> str:
    """The digest of a value, whose classes count by name. No file is looked at."""
    return hex_digest(Walk().token(value))


def file_behind(value: Any) -> str | None:
    """The file that an object whose state cannot be read has open for reading."""
    with contextlib.suppress(Exception):
        path = getattr(value, "filename", None) or value.name
        if not is_for_writing(value) and isinstance(path, str | os.PathLike) and os.path.isfile(path):
            return os.fsdecode(path)
    return None


def is_for_writing(value: Any) -> bool:
    with contextlib.suppress(Exception):
        return str(getattr(value, "mode", "r")).strip("bt") in ("w", "a", "x") or value in (
            sys.stdout,
            sys.stderr,
        )
    return False


@functools.lru_cache(maxsize=4096)
def _not_counted(cls: Any, names: tuple[Any, ...]) -> frozenset[Any]:
    known = COPIED_BY_WRAPS | shapes.cached_properties(cls) | hidden_attributes(cls)
    return frozenset(name for name in names if name in known or str(name).startswith(_COMPILER_NOTES))


def _kept_by(function: Any) -> list[Any]:
    """The arguments and results in an `lru_cache`, which only the garbage collector is told."""
    held = [
        item for item in gc.get_referents(function) if item is not vars(function) and type(item) is not object
    ]
    if function.cache_info().maxsize is None:
        return [item for item in held if type(item) is dict]
    # The table's values are links, whose contents are listed before it.
    contents = [item for item in held if not isinstance(item, type) and item is not function.__wrapped__]
    return contents[: 2 * function.cache_info().currsize]
