"""Reading pickles without running them: arrays, tensors and plain containers, and nothing else.

No name in a pickle is imported. Each allowed one maps to a function here that checks its arguments and builds a NumPy
array over bytes that the pickle itself holds, so the result cannot be much larger than the file.
"""

import io
import math
import pickle
import pickletools
import re
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from kinoloom.core.errors import UnusableError

MAX_BYTES = 1 << 30
"""The most bytes that a pickle may hold once unpacked."""
_MAX_STEPS = 4_000_000
_GROWTH, _SLACK = 8, 1 << 20

_STORAGES = {"Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16", "Bool": "bool"}
_STORAGES |= {"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"}
_TORCH_TYPES = {*_STORAGES.values(), "uint16", "uint32", "uint64", "float8_e4m3fn", "float8_e5m2"}
_TORCH_MAGIC = 0x1950A86A20F9469CFC6C


def load(data: bytes, item: str) -> Any:
    """The value in a pickle or a `torch.save` file. Tensors become arrays, in float32 where NumPy lacks their type."""
    try:
        reader = _Reader(len(data))
        return reader.finish(reader.read(data), {})
    except Refused as error:
        raise UnusableError(
            "refused pickle", f"{item} holds {error}, which is not loaded; store only arrays, tensors and containers."
        ) from None
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise UnusableError(
            "unreadable pickle", f"{item} is not a whole pickle ({type(error).__name__}); write it again."
        ) from error


class Refused(Exception):
    """A pickle holds something that is not loaded. The text says what."""


class Budget:
    """The bytes and steps that reading a pickle of some size may take."""

    def __init__(self, size: int, most_steps: float = math.inf) -> None:
        self._bytes = min(_GROWTH * size + _SLACK, MAX_BYTES)
        self._steps = min(_GROWTH * size + _SLACK // 32, most_steps)
        self._weights: dict[int, tuple[int, object]] = {}  # each with its tuple, which keeps the id its own

    def spend(self, size: int = 0, steps: int = 0) -> None:
        self._bytes -= size
        self._steps -= steps
        if self._bytes < 0 or self._steps < 0:
            raise Refused("more data than is safe to unpack")

    def weigh(self, made: tuple[Any, ...]) -> None:
        self._weights[id(made)] = 1 + sum(map(self.weight, made)), made

    def weight(self, value: object) -> int:
        """The steps that hashing it takes. Hashing a tuple of shared tuples could overflow the stack, or never end."""
        return 1 + value.bit_length() // 256 if type(value) is int else self._weights.get(id(value), (1,))[0]


class _Later:
    """A value that is built once the whole pickle is read, as its state or its bytes come after it."""

    __slots__ = ("arguments", "build", "state")

    def __init__(self, build: Callable[..., Any], *arguments: Any) -> None:
        self.build, self.arguments = build, arguments
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


@dataclass(frozen=True)
class _Name:
    """An allowed name. A pickle can call it or pass it on, and cannot alter it."""

    name: str
    call: Callable[..., Any] | None = None

    def __call__(self, *arguments: Any) -> Any:
        if self.call is None:
            raise Refused(f"a call of {self.name}")
        return self.call(*arguments)


class _Ordered(dict[Any, Any]):
    """Stands in for an `OrderedDict`."""

    def __setstate__(self, state: Any) -> None:
        """Drop a state dict's attributes, which mean nothing without its model."""


@dataclass(slots=True)
class _Storage:
    kind: str
    data: bytes | None = None

    def __setstate__(self, state: Any) -> None:
        raise Refused("a change to a tensor's storage")


def _charged(dispatch: dict[int, Any], codes: bytes, *, made: bool) -> dict[int, Any]:
    """The loaders of some opcodes, charging for the value that each has `made`, or else used again."""

    def load(original: Callable[[Any], None], self: "Bounded") -> None:
        original(self)
        if made:
            self.budget.weigh(self.stack[-1])
        self.budget.spend(steps=self.budget.weight(self.stack[-1]))

    return {code: partial(load, dispatch[code]) for code in codes}


class Bounded(pickle._Unpickler):
    """The unpickler that is written in Python, held to time and memory in proportion to the pickle's size.

    A subclass says which names may be used. None of them can be altered.
    """

    stack: list[Any]
    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)

    def __init__(self, file: io.BytesIO, budget: Budget) -> None:
        super().__init__(file, encoding="latin1")
        self.budget = budget

    def get_extension(self, code: int) -> None:
        raise Refused("an extension code")

    def _load_bytearray(self) -> None:
        """Load a bytearray. pickle's own loader would first allocate whatever length is claimed."""
        data = self.read(length := int.from_bytes(self.read(8), "little"))  # type: ignore[attr-defined]
        if len(data) < length:
            raise EOFError
        self.stack.append(bytearray(data))

    def _load_state(self) -> None:
        if callable(target := self.stack[-2]):
            raise Refused(f"a change to {getattr(target, 'name', 'a class')}")
        super().load_build()  # type: ignore[misc]

    dispatch[pickle.BYTEARRAY8[0]], dispatch[pickle.BUILD[0]] = _load_bytearray, _load_state
    dispatch |= _charged(dispatch, pickle.TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3, made=True)
    dispatch |= _charged(dispatch, pickle.GET + pickle.BINGET + pickle.LONG_BINGET + pickle.DUP, made=False)


class _Unpickler(Bounded):
    def __init__(self, file: io.BytesIO, reader: "_Reader") -> None:
        super().__init__(file, reader.budget)
        self.reader = reader
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> _Name:
        full = f"{module}.{name}".replace("numpy._core.", "numpy.core.").replace("__builtin__.", "builtins.")
        if full in self.reader.calls:
            return _Name(full, self.reader.calls[full])
        if full in ("numpy.ndarray", "torch.storage.UntypedStorage", "torch.UntypedStorage"):
            return _Name("uint8")
        kind = _STORAGES.get(name.removesuffix("Storage"), name)
        if module == "torch" and kind in _TORCH_TYPES:
            return _Name(kind)
        raise Refused(full[:200])

    def persistent_load(self, identity: Any) -> _Storage:
        return self.storages.setdefault(identity[2], _Storage(identity[1].name))


class _Reader:
    _PLAIN: ClassVar = (type(None), bool, int, float, complex, str, bytes, bytearray)

    def __init__(self, size: int) -> None:
        self.budget = Budget(size, _MAX_STEPS)
        self.calls: dict[str, Callable[..., Any]] = {
            "collections.OrderedDict": lambda: _Ordered(),
            "builtins.set": lambda items=(): set(self._hashed(items)),
            "builtins.frozenset": lambda items=(): frozenset(self._hashed(items)),
            "builtins.bytes": lambda: b"",
            "builtins.bytearray": lambda data=b"": bytearray(self._counted(data)),
            "builtins.complex": lambda real, imaginary: complex(real, imaginary),
            "_codecs.encode": lambda text, _: self._counted(text).encode("latin1"),
            "numpy.dtype": partial(_Later, _dtype),
            "numpy.core.multiarray._reconstruct": partial(_Later, lambda state, *_: self._array(*state[-4:])),
            "numpy.core.multiarray.scalar": partial(_Later, lambda _, kind, data: self._array((), kind, 0, data)[()]),
            "numpy.core.numeric._frombuffer": partial(_Later, self._buffer),
            "torch.Size": lambda sizes: tuple(map(int, self._counted(sizes))),
            "torch._utils._rebuild_tensor_v2": partial(_Later, self._tensor),
            "torch._utils._rebuild_tensor_v3": partial(_Later, self._tensor),
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
            "torch.storage._load_from_bytes": lambda data: self.read(self._counted(data)),
        }

    def read(self, data: bytes) -> Any:
        if data.startswith(b"PK\x03\x04"):
            return self._archive(data)
        file = io.BytesIO(data)
        value, _ = self._next(file)
        if type(value) is not int or value != _TORCH_MAGIC:
            return value
        # torch's older format: two more pickles about the writer, the value, the order of its storages, their bytes.
        *_, (value, storages), (order, _) = (self._next(file) for _ in range(4))
        for key in order:
            count = int.from_bytes(file.read(8), "little")
            storages[key].data = file.read(count * _raw_type(storages[key].kind).itemsize)
        return value

    def _archive(self, data: bytes) -> Any:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            self.budget.spend(sum(entry.file_size for entry in archive.infolist()))
            folder = archive.namelist()[0].partition("/")[0]

            def entry(name: str) -> bytes:
                with archive.open(f"{folder}/{name}") as file:  # no more than it declares is ever unpacked
                    return file.read(archive.getinfo(f"{folder}/{name}").file_size)

            value, storages = self._next(io.BytesIO(entry("data.pkl")))
            for key, storage in storages.items():
                storage.data = entry(f"data/{key}")
        return value

    def _next(self, file: io.BytesIO) -> tuple[Any, dict[str, _Storage]]:
        """The next pickle in a file. It is walked first, to count its steps before any is taken."""
        start = file.tell()
        for _ in pickletools.genops(file):
            self.budget.spend(steps=1)
        file.seek(start)
        unpickler = _Unpickler(file, self)
        return unpickler.load(), unpickler.storages

    def finish(self, value: Any, built: dict[int, Any]) -> Any:
        """The value with every `_Later` built. A shared container is charged for each time that it occurs."""
        self.budget.spend(steps=1)
        if isinstance(value, _Later):
            if id(value) not in built:
                parts = self._inner((value.state, *value.arguments), built)
                built[id(value)] = value.build(*parts)
            return built[id(value)]
        if isinstance(value, dict):
            return {self.finish(key, built): self.finish(each, built) for key, each in value.items()}
        if type(value) in (list, tuple, set, frozenset):
            return type(value)(self.finish(each, built) for each in value)
        if type(value) in self._PLAIN:
            return value
        raise Refused(getattr(value, "name", type(value).__name__))

    def _inner(self, value: Any, built: dict[int, Any]) -> Any:
        """`finish` for the arguments of a `_Later`, which may also hold names and storages."""
        self.budget.spend(steps=1)
        if type(value) is tuple:
            return tuple(self._inner(each, built) for each in value)
        return value if isinstance(value, _Name | _Storage) else self.finish(value, built)

    def _hashed(self, items: Any) -> Any:
        self.budget.spend(steps=sum(map(self.budget.weight, items)))
        return items

    def _counted(self, value: Any) -> Any:
        self.budget.spend(len(value))
        return value

    def _array(self, shape: tuple[int, ...], kind: np.dtype[Any], fortran: object, data: Any) -> NDArray[Any]:
        if not isinstance(kind, np.dtype):
            raise TypeError
        raw = self._counted(data.encode("latin1") if isinstance(data, str) else data)
        return np.frombuffer(raw, kind).reshape(shape, order="F" if fortran else "C").astype(kind.newbyteorder("="))

    def _buffer(self, _: None, data: bytes, kind: np.dtype[Any], shape: Any, order: str, axes: Any = None) -> Any:
        array = self._array(shape, kind, order == "F", data)
        return array if axes is None else array.transpose(axes)

    def _tensor(self, _: None, storage: _Storage, offset: int, shape: Any, strides: Any, *rest: Any) -> NDArray[Any]:
        kind = next((each.name for each in rest if isinstance(each, _Name)), storage.kind)
        raw = _raw_type(kind)
        if storage.data is None or not all(type(each) is int and each >= 0 for each in (offset, *shape, *strides)):
            raise ValueError
        count = math.prod(shape)
        self.budget.spend(count * raw.itemsize)
        reach = offset + sum((side - 1) * stride for side, stride in zip(shape, strides, strict=True)) + 1
        if count and reach * raw.itemsize > len(storage.data):
            raise ValueError
        flat = np.frombuffer(storage.data, raw)[offset:]
        values = np.lib.stride_tricks.as_strided(flat, shape, [stride * raw.itemsize for stride in strides])
        return _widen(values.copy(), kind)


def _dtype(state: Any, code: str, *_: Any) -> np.dtype[Any]:
    if not re.fullmatch(r"[biufcSU]\d{1,6}", code):
        raise Refused("an array of objects" if code.startswith("O") else f"an array of type {code[:20]}")
    return np.dtype(code).newbyteorder(">" if state and state[1] == ">" else "<")


def _raw_type(kind: str) -> np.dtype[Any]:
    if kind not in _TORCH_TYPES:
        raise Refused(f"a tensor of type {kind}")
    return np.dtype("uint16" if kind == "bfloat16" else "uint8" if kind.startswith("float8") else kind)


def _widen(bits: NDArray[Any], kind: str) -> NDArray[Any]:
    """Raw bits of a type that NumPy lacks, as float32.

    bfloat16 is the top half of a float32, and e5m2 of a float16. e4m3 has no infinity, and one NaN of each sign.
    """
    if kind == "bfloat16":
        return np.asarray(bits.astype(np.uint32) << np.uint32(16)).view(np.float32)
    if kind == "float8_e5m2":
        return np.asarray(bits.astype(np.uint16) << np.uint16(8)).view(np.float16).astype(np.float32)
    if kind == "float8_e4m3fn":
        exponent, fraction = np.divmod(np.arange(128), 8)
        sizes = np.where(exponent, (8 + fraction) * 2.0 ** (exponent - 10), fraction * 2.0**-9)
        sizes[-1] = np.nan
        return np.asarray(np.concatenate([sizes, -sizes]).astype(np.float32)[bits])
    return bits
