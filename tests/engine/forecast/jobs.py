"""Recipes for the released models at their real size, over hollow weights."""

import numpy as np

from kinoloom.io.media import write_video
from tests.real_size import releases
from tests.support import write_recipe


def real_recipe(folder, release, size=(832, 480), frames=49, fps=16, **tables):
    """A rank-32 LoRA on one clip. The clip is tiny, and is scaled up to `size`."""
    model = releases.make(release, folder / "weights")
    clip = folder / "clips" / "0.mp4"
    write_video(clip, np.zeros((frames, size[1] // 8, size[0] // 8, 3), np.uint8), fps)
    clip.with_suffix(".txt").write_text("a cat")
    data = {"resolution": list(size), "frames": [frames], "fps": fps}
    tables = {"train": {"batch": 1}, "lora": {"rank": 32}, "cache": {"workers": 4}} | tables
    return write_recipe(folder, clip.parent, data=data, model=model, **tables)
