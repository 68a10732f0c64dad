"""Finding the data set that a source names, and reading its items repeatably. Only this runs the user's code."""

import pickle
import random
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from kinoloom.core import rng
from kinoloom.core.errors import InputError, UnusableError
from kinoloom.core.settings import is_url
from kinoloom.core.workers import hand_to_workers

_NAME = re.compile(r"([^\W\d][\w.]*?)(?:\.py)?:([^\W\d][\w.]*)")
_PASSED = "kinoloom_datasets"
"""The module that data sets passed from Python seem to be in."""
_passed: dict[str, Any] = {}


def as_source(dataset: Any) -> str:
    """What to give as `source` to train on a map-style data set in this process.

    For example, `kinoloom.train("recipe.toml", f"data.source={kinoloom.as_source(dataset)}")`.
    """
    name = f"dataset_{len(_passed)}"
    _passed[name] = dataset
    return f"{_PASSED}:{name}"


@dataclass(frozen=True)
class _Packed:
    """A passed data set on its way to a spawned worker, which unpickles it only if it reads from it."""

    data: bytes = b""
    fault: str = ""

    @classmethod
    def of(cls, dataset: Any) -> "_Packed":
        import cloudpickle  # unlike pickle, it carries the classes of a script or a notebook

        try:
            return cls(cloudpickle.dumps(dataset))
        except Exception as error:
            return cls(fault=str(error))

    def unpack(self) -> Any:
        if self.fault:
            raise InputError(
                f"The data set given to as_source cannot be copied to a worker process ({self.fault}); open its files "
                "and connections in __getitem__, or name it as module:object."
            )
        return pickle.loads(self.data)


def _adopt(packed: dict[str, _Packed]) -> None:
    _passed.update(packed)


hand_to_workers(lambda: {name: _Packed.of(dataset) for name, dataset in _passed.items()}, _adopt)


def names_object(source: str) -> bool:
    """Whether a source is `module:object`. It comes with the recipe's folder before it, as a path does."""
    return not is_url(source) and bool(_NAME.fullmatch(Path(source).name)) and not Path(source).exists()


@cache
def open_dataset(source: str) -> Any:
    """Import the data set that a source names. The object may also be a class or function that makes one."""
    path = Path(source)
    module, name = _NAME.findall(path.name)[0][0], path.name.partition(":")[2]
    if module == _PASSED and name not in _passed:
        raise InputError(f"The source {path.name} was passed from Python in another process; name it as module:object.")
    if module == _PASSED and isinstance(_passed[name], _Packed):
        _passed[name] = _passed[name].unpack()
    if module != _PASSED and str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    try:
        with _seeded(0):
            found = _passed[name] if module == _PASSED else attrgetter(name)(import_module(module))
            dataset = found() if isinstance(found, type) or not hasattr(found, "__getitem__") else found
            len(dataset), dataset.__getitem__
    except Exception as error:
        raise InputError(
            f"The source {path.name} gives no map-style data set ({type(error).__name__}: {error}); name one that has "
            f"__len__ and __getitem__, in a module that Python can import from {path.parent}."
        ) from error
    return dataset


def read_item(source: str, index: int) -> Mapping[str, Any]:
    dataset = open_dataset(source)
    try:
        with _seeded(index):
            item = dataset[index]
    except Exception as error:
        fault = f"raised {type(error).__name__}: {error}"
        raise UnusableError("unreadable", f"{label(source, index)} {fault}; correct the data set.") from error
    if not isinstance(item, Mapping):
        raise UnusableError("malformed", f"{label(source, index)} is a {type(item).__name__}; return a dict.")
    return item


def label(source: str, index: int) -> str:
    return f"Item {index} of {Path(source).name}"


@contextmanager
def _seeded(index: int) -> Iterator[None]:
    """Make an item's random crops and flips depend on its index alone, and leave the generators as they were."""
    import torch

    seed, threads = rng.key("item", index) % 2**32, torch.get_num_threads()
    python, numpy = random.getstate(), np.random.get_state()
    torch.set_num_threads(1)  # a forked worker would hang in its parent's thread pool
    try:
        with torch.random.fork_rng(devices=[]):
            for start in (random.seed, np.random.seed, torch.default_generator.manual_seed):
                start(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_num_threads(threads)
