"""Cosmos's item folders, written with torch and pickle as Cosmos writes them."""

import json
import pickle

import torch

from tests.support import write_clip


def embedding(number, tokens=3):
    return torch.arange(tokens * 4).view(tokens, 4).half() + number


def write_item(path, number, **keys):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pickle.dumps({"prompt": f"item {number}", "t5_text_embeddings": embedding(number), **keys}))


def prompts(folder, count=3):
    for number in range(count):
        write_item(folder / f"{number:06d}.pkl", number)
    (folder / "meta_info.json").write_text(json.dumps({"length": count}))
    return folder


def videos(folder, fps=24):
    """Of 12 and 6 frames."""
    for number, (stem, frames) in enumerate((("a.b", 12), ("deep/c", 6))):
        write_item(folder / f"{stem}.pkl", number)
        write_clip(folder / f"{stem}.mp4", number, frames=frames, fps=fps)
    return folder


def extensions(folder):
    """A video of 7 frames, and an image."""
    for number, (ext, frames) in enumerate((("mp4", 7), ("png", 1))):
        write_item(folder / f"{number:06d}.pkl", number, ext=ext)
        write_clip(folder / f"{number:06d}.{ext}", number, frames=frames)
    return folder
