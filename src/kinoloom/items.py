"""Cosmos's item data sets for torch, with its keys and options, for other people's code. No model code is imported."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeGuard

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from kinoloom.core.errors import InputError, UnusableError
from kinoloom.data.formats.cosmos.item_sets import ItemFolder, index_range
from kinoloom.data.index.clip import TARGET, Stream
from kinoloom.data.index.streams import measure
from kinoloom.data.specs import Pixels
from kinoloom.io.media import read_video
from kinoloom.io.storage import Access

__all__ = ["Access", "ExtensionItems", "PromptItems", "SweepItems", "VideoItems", "calculate_indices"]

Item = dict[str, Any]

_DEFAULT_END = 32
_DEFAULT_ACCESS = Access()


def calculate_indices(dataset_length: int, world_size: int, rank: int) -> tuple[int, int, bool]:
    """A rank's `start_index` and `end_index`, and whether it has none of its own.

    Such a rank gets the first item, so that it can join in collectives, and must discard what it makes of it.
    """
    if not 0 <= rank < world_size:
        raise InputError(f"There is no rank {rank} among {world_size}; give one from 0 to {world_size - 1}.")
    each, extra = divmod(dataset_length, world_size)
    start = rank * each + min(rank, extra)
    return (start, start + each + (rank < extra), False) if start < dataset_length else (0, 1, True)


class _Items(Dataset[Item]):
    """The items from `start_index` up to `end_index`, which is by default 32 or the last.

    A bad index raises `IndexError`, and a damaged item `UnusableError`. Nothing is tried again.
    """

    def __init__(
        self,
        path: str | Path,
        *,
        start_index: int = 0,
        end_index: int | None = None,
        max_t5_length: int = 512,
        height: int = 704,
        width: int = 1280,
        access: Access = _DEFAULT_ACCESS,
    ) -> None:
        self.folder = ItemFolder(path, access)
        self.max_t5_length, self.height, self.width = max_t5_length, height, width
        length = self._length()
        end = min(length, _DEFAULT_END) if end_index is None else end_index
        self.indices = index_range(length, start_index, end, self.folder.path)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Item:
        if not 0 <= index < len(self):
            raise IndexError(f"There is no item {index} among the {len(self)} taken from {self.folder.path}.")
        return self._item(self.indices[index])

    def _length(self) -> int:
        return len(self.folder.numbered)

    @abstractmethod
    def _item(self, number: int) -> Item: ...

    def _stored(self, stem: str, number: int, frames: int, *, embedded: bool = True) -> Item:
        item = self.folder.item(stem)
        return (
            {key: torch.tensor(value) if _numeric(value) else value for key, value in item.items()}
            | (self._embeddings(item, stem) if embedded else {})
            | {
                "__idx__": number,
                "fps": 30.0,
                "image_size": torch.tensor([self.height, self.width] * 2, dtype=torch.float32),
                "padding_mask": torch.zeros(1, self.height, self.width),
                "num_frames": torch.tensor([frames], dtype=torch.float32),
            }
        )

    def _embeddings(self, item: Item, stem: str) -> Item:
        stored = item.get("t5_text_embeddings")
        try:
            stored = np.stack(list(stored.values()), axis=2) if isinstance(stored, dict) else stored
        except (ValueError, IndexError):
            stored = None
        if not _numeric(stored) or stored.ndim < 2:
            raise UnusableError(
                "no embedding", f"{self.folder.path}/{stem}.pkl has no [tokens, width] t5_text_embeddings; store them."
            )
        fitted = np.zeros((self.max_t5_length, *stored.shape[1:]), np.float32)
        fitted[: len(stored)] = stored[: self.max_t5_length]
        mask = (torch.arange(self.max_t5_length) < len(stored)).long()
        return {"t5_text_embeddings": torch.from_numpy(fitted), "t5_text_mask": mask}

    def _open(self, name: str) -> tuple[bytes, Stream]:
        data, location = self.folder.read(name), f"{self.folder.path}/{name}"
        return data, measure(Stream(location, TARGET), data, location)

    def _video(self, frames: Pixels, length: int) -> dict[str, Tensor]:
        """Stretched, and padded with black frames, which `frame_mask` tells from the true ones."""
        video = np.zeros((length, self.height, self.width, 3), np.uint8)
        for frame, output in zip(frames, video, strict=False):
            output[:] = cv2.resize(frame, (self.width, self.height), interpolation=cv2.INTER_AREA)
        return {"video": torch.from_numpy(video).permute(3, 0, 1, 2), "frame_mask": torch.arange(length) < len(frames)}

    def _head(self, stem: str, most: int, *, padded: bool = True) -> Item:
        """The first frames of an item's video."""
        data, stream = self._open(f"{stem}.mp4")
        frames = read_video(data, frames=min(most, stream.frames))
        video = self._video(frames, most if padded else len(frames))
        count = torch.tensor([len(frames)], dtype=torch.float32)
        return video | {"raw_video": video["video"].clone(), "fps": float(stream.fps), "num_frames": count}


class PromptItems(_Items):
    """`000000.pkl`…, with as many as `meta_info.json` says."""

    def __init__(self, path: str | Path, *, num_video_frames: int = 136, **options: Any) -> None:
        self.num_video_frames = num_video_frames
        super().__init__(path, **options)

    def _item(self, number: int) -> Item:
        return self._stored(self.folder.numbered[number], number, self.num_video_frames)


class VideoItems(PromptItems):
    """Each `X.mp4` at any depth, with the prompt in `X.pkl`."""

    def _length(self) -> int:
        return len(self.folder.videos)

    def _item(self, number: int) -> Item:
        stem, frames = self.folder.videos[number], self.num_video_frames
        return self._stored(stem, number, frames, embedded=False) | self._head(stem, frames) | {"__file__": stem}


class SweepItems(_Items):
    """The first `num_videos` videos, under each of `augs`, then each `sigma_max`, then each (hint key, weight)."""

    def __init__(
        self,
        path: str | Path,
        *,
        augs: Sequence[Callable[[Item], Item]],
        aug_labels: Sequence[str],
        sigma_max_list: Sequence[float],
        control_weight_list: Sequence[tuple[str, float]],
        num_videos: int = 32,
        num_max_frames: int = 136,
        pad_all_videos_to_same_length: bool = True,
        **options: Any,
    ) -> None:
        if len(augs) != len(aug_labels):
            raise InputError(f"There are {len(augs)} augs but {len(aug_labels)} aug_labels; give one label for each.")
        # Cosmos passes over an augmentor whose combination of controls is empty.
        self.augs = [(label, aug) for label, aug in zip(aug_labels, augs, strict=True) if getattr(aug, "comb", True)]
        if not (self.augs and sigma_max_list and control_weight_list):
            raise InputError("The sweep has an empty axis; give an aug, a sigma_max and a control weight.")
        self.sigma_max_list, self.control_weight_list = sigma_max_list, control_weight_list
        self.num_videos, self.num_max_frames, self.padded = num_videos, num_max_frames, pad_all_videos_to_same_length
        super().__init__(path, **options)

    @property
    def axes(self) -> tuple[int, ...]:
        """The number of videos, augs, noise levels and control weights. Their product is the whole sweep."""
        videos = min(self.num_videos, len(self.folder.videos))
        return videos, len(self.augs), len(self.sigma_max_list), len(self.control_weight_list)

    def _length(self) -> int:
        return math.prod(self.axes)

    def _item(self, number: int) -> Item:
        file, aug, sigma, weight = map(int, np.unravel_index(number, self.axes, order="F"))
        stem, (label, transform) = self.folder.videos[file], self.augs[aug]
        item = self._stored(stem, file, self.num_max_frames) | self._head(stem, self.num_max_frames, padded=self.padded)
        hint_key, control_weight = self.control_weight_list[weight]
        chosen = {"sigma_max": self.sigma_max_list[sigma], "hint_key": hint_key, "control_weight": control_weight}
        return transform(item | {"filename": stem}) | {"aug_label": label} | chosen


class ExtensionItems(_Items):
    """`000000.pkl`…, whose `ext` names a video or an image. Its last frames open a clip that is otherwise black."""

    def __init__(
        self, path: str | Path, *, video_length: int = 121, num_overlap_frames: int = 4, **options: Any
    ) -> None:
        if not 1 <= num_overlap_frames <= video_length:
            raise InputError(f"num_overlap_frames is {num_overlap_frames}; give from 1 to {video_length}.")
        self.video_length, self.num_overlap_frames = video_length, num_overlap_frames
        super().__init__(path, **options)

    def _item(self, number: int) -> Item:
        stem = self.folder.numbered[number]
        item = self._stored(stem, number, self.video_length)
        data, stream = self._open(self.folder.opening(stem, item))
        if not stream.still and stream.frames < self.num_overlap_frames:
            raise UnusableError(
                "too short",
                f"{stream.location} has {stream.frames} frames; lower num_overlap_frames to that, or replace it.",
            )
        return item | self._video(read_video(data)[-self.num_overlap_frames :], self.video_length)


def _numeric(value: Any) -> TypeGuard[np.ndarray]:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
