"""Reading and writing torch's distributed checkpoints, with checksums, and with no code run on reading."""

import io
import math
import os
import warnings
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import IO, Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.tensor import DTensor

from kinoloom.core.errors import InputError, KinoloomError
from kinoloom.core.settings import is_url
from kinoloom.io import storage
from kinoloom.io.pickles import Bounded, Budget, Refused

warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)", UserWarning)


def start_saving(
    state: dict[str, Tensor], location: str, group: dist.ProcessGroup | None
) -> tuple[Future[Any], dict[str, list[int]]]:
    """Copy `state` to the host and write it in the background.

    Once the future is done, the dict holds the size and CRC-32 of each file that this rank wrote.
    """
    writer: Any = dcp.FileSystemWriter(".", sync_files=False)
    shards = (each.to_local() if isinstance(each, DTensor) else each for each in state.values())
    writer.fs = _Files(location, sum(each.numel() * each.element_size() for each in shards))
    writer.path = writer.fs.root
    future: Any = dcp.async_save(state, storage_writer=writer, process_group=group, no_dist=group is None)
    return future, writer.fs.written


class CheckpointTensors(Mapping[str, Tensor]):
    """The tensors of a checkpoint whose names begin with `prefix`, each read whole when asked for."""

    def __init__(self, location: str, prefix: str = "") -> None:
        self.location, self.prefix = location, prefix
        self._reader = _Reader(location)
        self._entries = {
            name.removeprefix(prefix): entry
            for name, entry in self._reader.metadata.state_dict_metadata.items()
            if name.startswith(prefix) and isinstance(entry, TensorStorageMetadata)  # anything else is a pickle
        }

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __getitem__(self, name: str) -> Tensor:
        tensor = torch.empty(self._entries[name].size, dtype=self._entries[name].properties.dtype)
        self.load_into({name: tensor})
        return tensor

    def load_into(self, state: Mapping[str, Tensor]) -> None:
        """Fill tensors, or this rank's shards of them, whatever layout they were saved from."""
        for name, tensor in state.items():
            if name not in self._entries or self._entries[name].size != tensor.shape:
                raise InputError(
                    f"The checkpoint {storage.redact(self.location)} has no {name} of shape {list(tensor.shape)}; "
                    "use its [model], [lora], tasks and optimizer, or take only its weights with model.path."
                )
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        named = {self.prefix + name: tensor for name, tensor in state.items()}

        def load() -> None:
            with _plain_errors():
                dcp.load(named, storage_reader=self._reader, planner=planner, no_dist=True)

        try:
            storage.retry(load, self.location)  # for a disk; each read from a store has its own retries
        except (KinoloomError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise _damaged(self.location, error) from error


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Raise the first rank's own error. torch wraps the ranks' errors in one that is not an `Exception`."""
    try:
        yield
    except dcp.CheckpointException as wrapped:
        raise next(iter(wrapped.failures.values()))[0] from None


def wait_for(saving: Future[Any]) -> None:
    with _plain_errors():
        saving.result()


class _Reader(dcp.FileSystemReader):
    def __init__(self, location: str) -> None:
        super().__init__(".")
        self.fs = files = _Files(location)
        self.path = files.root
        self.metadata = _read_metadata(location)

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self.metadata


def _read_metadata(location: str) -> Metadata:
    data = storage.read_bytes(f"{location}/.metadata")
    try:
        metadata = _MetadataUnpickler(io.BytesIO(data), Budget(len(data))).load()
        for name, entry in metadata.state_dict_metadata.items():
            if not isinstance(name, str) or (isinstance(entry, TensorStorageMetadata) and not _is_whole(entry)):
                raise ValueError("a tensor is not listed whole")
    except Refused as error:
        name = storage.redact(location)
        raise InputError(f"The .metadata of {name} holds {error}, which is not data; do not use it.") from None
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise _damaged(location, error) from error
    return metadata


def _is_whole(entry: TensorStorageMetadata) -> bool:
    """Whether a tensor's chunks cover it. torch would leave any other part uninitialised."""
    inside = all(
        0 <= start <= start + length <= side
        for chunk in entry.chunks
        for start, length, side in zip(chunk.offsets, chunk.sizes, entry.size, strict=True)
    )
    covered = sum(chunk.sizes.numel() for chunk in entry.chunks)
    return inside and covered == math.prod(entry.size) and isinstance(entry.properties.dtype, torch.dtype)


def _damaged(location: str, error: Exception) -> InputError:
    fault = f"{type(error).__name__}: {str(error)[:200]}"
    return InputError(
        f"The checkpoint {storage.redact(location)} cannot be read ({fault}); copy it again, or use another."
    )


class _MetadataUnpickler(Bounded):
    """Unpickles a checkpoint's table of contents, admitting only the plain records that it is made of."""

    _RECORDS = frozenset(
        {
            *(
                ("torch.distributed.checkpoint.metadata", name)
                for name in (
                    *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
                    *("TensorStorageMetadata", "ChunkStorageMetadata", "BytesStorageMetadata"),
                )
            ),
            ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
            ("torch.serialization", "_get_layout"),
            ("torch", "Size"),
            ("collections", "OrderedDict"),
        }
    )

    def find_class(self, module: str, name: str) -> Any:
        if module in ("pathlib", "pathlib._local") and name in ("PosixPath", "WindowsPath"):
            return PurePath  # where it was written, which nothing reads; only its own system can make that class
        if (module, name) in self._RECORDS or (module == "torch" and isinstance(vars(torch).get(name), torch.dtype)):
            return super().find_class(module, name)
        raise Refused(f"{module}.{name}"[:200])


class _Files(FileSystem):
    """torch's file interface over any store, measuring what is written on the way."""

    def __init__(self, location: str, expected_bytes: int = 0) -> None:
        self.root, self.expected_bytes = location, expected_bytes
        self.written: dict[str, list[int]] = {}

    @contextmanager
    def create_stream(self, path: Any, mode: str) -> Iterator[Any]:
        if "r" in mode:
            with storage.open_object(path) as file:
                yield file
            return
        with storage.uploading(path, self.expected_bytes) if is_url(path) else _durable(Path(path)) as file:
            try:
                yield (measured := _Measured(file))
            except RuntimeError as error:  # torch's zip writer reports a failed write as an unexpected position
                raise measured.fault or error from None
        self.written[path.rpartition("/")[2].removesuffix(".tmp")] = [measured.size, measured.crc]

    def concat_path(self, path: Any, suffix: str) -> str:
        return f"{path}/{suffix}"

    def rename(self, path: Any, new_path: Any) -> None:
        """torch renames only its table of contents, which is small."""
        storage.put_bytes(new_path, storage.read_bytes(path))
        storage.remove(path)

    def mkdir(self, path: Any) -> None:
        if not is_url(path):  # an object store has no folders
            Path(path).mkdir(parents=True, exist_ok=True)

    def exists(self, path: Any) -> bool:
        try:
            storage.version(path)
        except storage.MissingError:
            return False
        return True

    def rm_file(self, path: Any) -> None:
        storage.remove(path)


@contextmanager
def _durable(path: Path) -> Iterator[IO[bytes]]:
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


class _Measured(io.RawIOBase):
    """A file that counts the size and CRC-32 of what is written to it."""

    def __init__(self, file: Any) -> None:
        self.file, self.size, self.crc = file, 0, 0
        self.fault: OSError | KinoloomError | None = None

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.size

    def write(self, data: Any) -> int:
        try:
            self.file.write(data)
        except (OSError, KinoloomError) as error:
            self.fault = error
            raise
        self.size, self.crc = self.size + len(data), zlib.crc32(data, self.crc)
        return len(data)
