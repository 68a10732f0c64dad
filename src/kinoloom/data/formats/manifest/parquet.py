"""Reading rows from Parquet, within a limit on size, as a few bytes of it can unpack to any number of values."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pyarrow as pa

from kinoloom.core.errors import InputError
from kinoloom.data.index.scanner.isolation import Lost, isolated_map

_GROWTH, _SLACK = 1000, 1 << 24
"""A file may unpack to this many times its size, and this many bytes more. Real manifests grow far less."""
_BYTES_PER_VALUE = 16


class _TooLarge(Exception):
    pass


def read_parquet(data: bytes, name: str, wanted: Callable[[str], bool]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row that is not blank, with its number. A column that is not wanted is still named, and holds None."""
    try:
        file = _open(data)
        names = file.schema_arrow.names
        unread = dict.fromkeys(names)
        for number, row in enumerate(_unpack(file, data, list(filter(wanted, names)) or names[:1]), 1):
            if any(value is not None for value in row.values()):
                yield number, unread | row
    except _TooLarge:
        raise InputError(
            f"{name} unpacks to over {_GROWTH:,} times its size; remove repeats, or save it as JSONL."
        ) from None
    except (pa.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
        raise InputError(f"{name} is not a whole Parquet file ({str(error)[:200]}); copy or write it again.") from None


def _open(data: bytes) -> Any:
    import pyarrow.parquet as pq  # slow to import

    return pq.ParquetFile(pa.BufferReader(data))


def _unpack(file: Any, data: bytes, columns: list[str]) -> Iterator[dict[str, Any]]:
    most_bytes = _GROWTH * len(data) + _SLACK
    (chunks,) = isolated_map(partial(_chunks, data), [columns])  # Arrow aborts its process on some damaged footers
    if isinstance(chunks, Lost):
        raise ValueError("its footer is damaged")
    if sum(size + values * _BYTES_PER_VALUE for size, values in chunks) > most_bytes:
        raise _TooLarge
    longest_value = max([1, *(size for size, _ in chunks)])
    for batch in file.iter_batches(min(most_bytes // longest_value, 1024), columns=columns, use_threads=False):
        if (most_bytes := most_bytes - batch.nbytes) < 0:
            raise _TooLarge
        yield from batch.to_pylist(maps_as_pydicts="strict")


def _chunks(data: bytes, columns: list[str]) -> list[tuple[int, int]]:
    """The bytes and the values that the footer claims for each chunk of these columns."""
    footer = _open(data).metadata
    groups = map(footer.row_group, range(footer.num_row_groups))
    chunks = (group.column(place) for group in groups for place in range(group.num_columns))
    return [
        (chunk.total_uncompressed_size, chunk.num_values)
        for chunk in chunks
        if chunk.path_in_schema.partition(".")[0] in columns
    ]
