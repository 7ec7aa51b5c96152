"""Reading dataset pickles without running their code or holding their pixels in memory.

A pickle is given no real class or function, only stand-ins that record the arguments meant for
NumPy. Long byte strings are copied to a temporary file in the cache, and the returned arrays are
memory-mapped views of that file.

Overriding `find_class` alone would load every array into memory, and would let a pickle set
attributes on the objects it is given. So this extends the pure-Python unpickler, whose opcode
handlers can be replaced.
"""

import codecs
import pickle
import re
import tempfile
from collections.abc import Callable
from typing import IO, Any, ClassVar, NamedTuple

import numpy as np

from tsa_jax.core.errors import UserError
from tsa_jax.data.readers.trees import File, describe
from tsa_jax.io.files import cache_root

_SPILL_BYTES = 1024


class _Spilled(NamedTuple):
    """The location of a long byte string in the temporary file."""

    offset: int
    length: int


class _Dtype:
    """A stand-in for `np.dtype`, which allows only plain types."""

    def __init__(self, code: str, *_: object) -> None:
        self.code, self.byte_order = code, "="

    def set_state(self, state: tuple[Any, ...]) -> None:
        self.byte_order = state[1]

    def real(self) -> np.dtype:
        if not re.fullmatch(r"[biufSUO]\d+", self.code):
            raise pickle.UnpicklingError(f"it holds an array of type {self.code}")
        return np.dtype(object if self.code[0] == "O" else self.byte_order + self.code)


class _Array:
    """A stand-in for `np.ndarray`. `_resolve` replaces it with the real array."""

    __slots__ = ("axes", "data", "dtype", "order", "shape")

    def __init__(
        self,
        data: Any = None,
        dtype: Any = None,
        shape: Any = (),
        order: Any = "C",
        axes: Any = None,
    ) -> None:
        self.data, self.dtype, self.shape, self.order, self.axes = data, dtype, shape, order, axes

    def set_state(self, state: tuple[Any, ...]) -> None:
        self.shape, self.dtype, fortran, self.data = state[-4:]
        self.order = "F" if fortran else "C"


_STAND_INS: dict[str, Callable[..., Any]] = {
    "numpy.ndarray": lambda: None,
    "numpy.dtype": lambda *args: _Dtype(*args),
    "numpy.core.multiarray._reconstruct": lambda *_: _Array(),
    "numpy.core.multiarray.scalar": lambda dtype, data: _Array(data, dtype),
    "numpy.core.numeric._frombuffer": lambda *args: _Array(*args),
    "_codecs.encode": lambda text, _: text.encode("latin-1") if isinstance(text, str) else text,
    "collections.OrderedDict": lambda items=(): dict(items),
    "collections.defaultdict": lambda *_: {},
    "builtins.bytes": lambda: b"",
    "builtins.dict": lambda: {},
    "builtins.int": lambda: 0,
    "builtins.list": lambda: [],
    "builtins.set": lambda items=(): set(items),
    "builtins.frozenset": lambda items=(): frozenset(items),
}


def _string_loader(width: int, encoding: str | None) -> Callable[["_Unpickler"], None]:
    """Handles an opcode followed by a length of `width` bytes, then that much text or data."""

    def load(self: "_Unpickler") -> None:
        length = int.from_bytes(self.take(width), "little")
        if length < _SPILL_BYTES:
            data = self.take(length)
            self.append(data.decode(encoding) if encoding else data)
            return
        # Python 3 writes bytes as UTF-8 text in the protocols that Python 2 can read.
        decoder = codecs.getincrementaldecoder("utf-8")()
        start = self.scratch.tell()
        for done in range(0, length, 2**20):
            block = self.take(min(2**20, length - done))
            if encoding == "utf-8":
                block = decoder.decode(block).encode("latin-1", "replace")
            self.scratch.write(block)
        self.append(_Spilled(start, self.scratch.tell() - start))

    return load


def _load_build(self: "_Unpickler") -> None:
    """Handles the BUILD opcode, which may only set the state of an array or a dtype."""
    state = self.stack.pop()
    if not isinstance(self.stack[-1], _Array | _Dtype):
        raise pickle.UnpicklingError("it sets attributes of an object")
    self.stack[-1].set_state(state)


class _Unpickler(pickle._Unpickler):  # The Python implementation, whose opcodes can be replaced.
    read: Callable[[int], bytes]
    append: Callable[[Any], None]
    stack: list[Any]
    dispatch: ClassVar[dict[int, Any]] = pickle._Unpickler.dispatch | {
        pickle.BINSTRING[0]: _string_loader(4, "latin-1"),
        pickle.BINUNICODE[0]: _string_loader(4, "utf-8"),
        pickle.BINBYTES[0]: _string_loader(4, None),
        pickle.BINBYTES8[0]: _string_loader(8, None),
        pickle.BYTEARRAY8[0]: _string_loader(8, None),
        pickle.BUILD[0]: _load_build,
    }

    def __init__(self, stream: IO[bytes], name: str, scratch: IO[bytes]) -> None:
        super().__init__(stream, encoding="latin-1")
        self.name, self.scratch = name, scratch

    def take(self, n: int) -> bytes:
        if len(data := self.read(n)) < n:
            raise EOFError
        return data

    def find_class(self, module: str, name: str) -> Any:
        usual = module.replace("numpy._core", "numpy.core").replace("__builtin__", "builtins")
        if f"{usual}.{name}" not in _STAND_INS:
            raise UserError(
                f"{self.name} asks for {module}.{name}, and was not loaded: a dataset pickle may "
                "hold only plain values and NumPy arrays. Save it again with only those."
            )
        return _STAND_INS[f"{usual}.{name}"]


def load(file: File) -> Any:
    """Loads a Python 2 or 3 pickle of plain values and arrays. Keys that are bytes become text."""
    head = file.head()
    if what := describe(head) or (head.startswith(b"PK") and "is a zip archive, not a pickle"):
        raise UserError(f"{file.name} {what}. Download it again.")
    cache_root().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=cache_root()) as scratch, file.open() as stream:
        try:
            value = _Unpickler(stream, file.name, scratch).load()
        except (UserError, OSError):
            raise
        except Exception as error:  # A damaged pickle can raise almost any exception.
            raise UserError(
                f"{file.name} is cut off, damaged or not a pickle. Download or copy it again."
            ) from error
        scratch.write(b"\0")  # An empty file cannot be mapped.
        scratch.flush()
        return _resolve(value, np.asarray(np.memmap(scratch, np.uint8, "r")), {})


def _resolve(value: Any, spilled: np.ndarray, resolved: dict[int, Any]) -> Any:
    """Replaces the stand-ins with arrays. Long strings become uint8 arrays."""
    if isinstance(value, _Spilled):
        return spilled[value.offset : value.offset + value.length]
    if not isinstance(value, _Array | dict | list | tuple):
        return value
    if id(value) not in resolved:
        if isinstance(value, _Array):
            result = _array(value, _resolve(value.data, spilled, resolved))
        elif isinstance(value, dict):
            result = {
                _key(_resolve(key, spilled, resolved)): _resolve(item, spilled, resolved)
                for key, item in value.items()
            }
        else:
            result = [_resolve(item, spilled, resolved) for item in value]
        resolved[id(value)] = result
    return resolved[id(value)]


def _key(key: Any) -> Any:
    if isinstance(key, list):
        return tuple(map(_key, key))
    return key.decode("latin-1") if isinstance(key, bytes) else key


def _array(array: _Array, data: Any) -> Any:
    dtype = array.dtype.real()
    if dtype.hasobject:
        return list(data)
    flat = np.frombuffer(data.encode("latin-1") if isinstance(data, str) else data, dtype)
    if array.axes is not None:
        return flat.reshape(array.shape).transpose(array.axes)
    return flat.reshape(array.shape, order=array.order) if array.shape else flat.item()
