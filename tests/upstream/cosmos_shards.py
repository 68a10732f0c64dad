"""The shards and item folders that NVIDIA's loaders were given, and the form in which their samples are recorded."""

import pickle
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from tests.data.formats.cosmos.sets import encoded, metas, png, wdinfo, write
from tests.upstream.support import seeded

CAMERAS = {
    "camera_front_wide_120fov": 0,
    "camera_cross_right_120fov": 2,
    "camera_rear_right_70fov": 4,
    "camera_rear_tele_30fov": 5,
    "camera_rear_left_70fov": 3,
    "camera_cross_left_120fov": 1,
    "camera_front_tele_30fov": 6,
}
"""Each camera's position in a set that names its tars by position, in the order of their view ids."""
_GRID = (3, 4)
_RIG_SIZE = (384, 192)


def picture(name: str, size: tuple[int, int]) -> np.ndarray:
    """Twelve coloured rectangles, so that another frame, a flip or a shift shows in the means of the grid."""
    colours = (128 + 50 * seeded(name, *_GRID, 3)).byte().numpy()
    return colours.repeat(size[1] // _GRID[0], 0).repeat(size[0] // _GRID[1], 1)


@cache
def video(name: str, frames: int, size: tuple[int, int] = (96, 48)) -> bytes:
    """Lossless and in RGB, so that every decoder gives the same pixels."""
    pictures = [picture(f"{name}/{frame}", size) for frame in range(frames)]
    return encoded(pictures, fps=10, codec="libx264rgb", pix_fmt="rgb24", options={"qp": "0", "preset": "ultrafast"})


def embedding(name: str, tokens: int = 7) -> np.ndarray:
    return seeded(name, tokens, 1024).half().numpy()


def video_set(root: Path, size: tuple[int, int] = (96, 48)) -> Path:
    """One clip, of whose three caption windows the first is too short and the last is never used."""
    sample = {
        "video.mp4": video("video", 70, size),
        "metas.json": metas((0, 10), (10, 57), (57, 70)) | {"framerate": 10.0, "nb_frames": 70},
        "t5_xxl.pkl": pickle.dumps([{"t2w_qwen2p5_7b": embedding(f"window {number}")} for number in range(3)]),
        "depth_pervideo_video_depth_anything.mp4": video("depth", 70, size),
        "segmentation_sam2_color_video_v2.mp4": video("seg", 70, size),
    }
    return wdinfo(root, {"clip": sample})


def full_size_set(root: Path) -> Path:
    """A clip that needs no scaling, so that computed controls start from the same pixels."""
    return video_set(root, (320, 192))


def section_set(root: Path) -> Path:
    """One clip with one section, a frame longer than the window."""
    windows = [{"start_frame": 0, "end_frame": 45, "vila_caption": "By VILA"}]
    sample = {
        "video.mp4": video("video", 45),
        "metas.json": {"windows": windows, "framerate": 10.0, "nb_frames": 45},
        "t5_xxl.pkl": pickle.dumps([embedding("window 0")]),
    }
    return wdinfo(root, {"clip": sample})


def image_set(root: Path) -> Path:
    def sample(name: str, size: tuple[int, int], *, unparsed: bool) -> dict[str, Any]:
        stored = {key: {"embeddings": {"t5_xxl_fp8": embedding(name + key)}} for key in ("vfc_fidelity", "kosmos2")}
        return {
            "images.png": png(picture(name, size)),
            "captions_ai_v3p1.json": {"captions": {"vfc": "By VFC", "kosmos_2": "By K"}, "had_parse_issue": unparsed},
            "embeddings_captions_ai_v3p1.pkl": pickle.dumps(stored),
        }

    return wdinfo(root, {"a": sample("a", (96, 48), unparsed=False), "b": sample("b", (640, 420), unparsed=True)})


def rig_by_name(root: Path) -> Path:
    sample = {}
    for camera in CAMERAS:
        sample[f"video_{camera}.mp4"] = video(camera, 10, _RIG_SIZE)
        sample[f"metas_{camera}_10s_chunks_qwen2p5_vl_32b.json"] = metas((2, 10), label=camera)
    return wdinfo(root, {"drive": sample})


def rig_by_position(root: Path) -> Path:
    sample: dict[str, Any] = {"metas.json": [metas((2, 10), label=f"position {place}") for place in range(7)]}
    for camera, place in CAMERAS.items():
        sample[f"video_{place}.mp4"] = video(camera, 10, _RIG_SIZE)
        sample[f"world_scenario_{place}.mp4"] = video(f"map {place}", 10, _RIG_SIZE)
    return wdinfo(root, {"drive": sample})


def item_folder(root: Path) -> Path:
    """Three items that serve every item data set. One has a long prompt, and one a short video."""
    files: dict[str, Any] = {"meta_info.json": {"length": 3}}
    for number, (tokens, frames) in enumerate([(3, 8), (9, 8), (5, 5)]):
        embeddings = torch.from_numpy(embedding(f"item {number}", tokens)).float()
        files[f"{number:06d}.pkl"] = pickle.dumps(
            {"prompt": f"item {number}", "t5_text_embeddings": embeddings, "ext": "mp4"}
        )
        files[f"{number:06d}.mp4"] = video(f"item {number}", frames)
    return write(root / "items", files)


def described(batch: dict[str, Any], root: Path) -> dict[str, Any]:
    """A batch as JSON. A large tensor is its means on a grid: for pictures, that of each frame and channel."""
    return {key: _described(value, root) for key, value in batch.items()}


def _described(value: Any, root: Path) -> Any:
    if isinstance(value, list | tuple):
        return [_described(each, root) for each in value]
    if isinstance(value, str):
        return value.replace("\\", "/").replace(root.as_posix(), "ROOT")
    if not torch.is_tensor(value):
        return value
    means = value.double()
    if value.numel() > 32:
        rows = means.reshape(-1, *means.shape[-2:])
        grid = tuple(map(min, _GRID, rows.shape[1:]))
        means = F.adaptive_avg_pool2d(rows[:: max(len(rows) // 12, 1) | 1], grid)
    values = [float(f"{each:.{4 if value.numel() > 32 else 8}g}") for each in means.flatten().tolist()]
    return {"dtype": str(value.dtype).removeprefix("torch."), "shape": list(value.shape), "values": values}
