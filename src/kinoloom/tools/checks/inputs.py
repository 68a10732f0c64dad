"""An example's inputs as files, to sample its task as a user would."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from kinoloom.data.decode import decode
from kinoloom.data.specs import VideoSpec
from kinoloom.engine.sampling.shape import Shape
from kinoloom.io.media import write_image, write_video

_SINGLE = {"first_frame": "image", "opening": "extend", "source": "source_video"}
_REPEATED = {"frames": "key_frame", "reference": "reference", "aligned": "control"}


def sample_arguments(spec: VideoSpec, shape: Shape, folder: Path) -> dict[str, Any]:
    """Write a video spec's conditions to `folder`, and return the arguments of `kinoloom.sample` that name them."""
    arguments: dict[str, Any] = defaultdict(list)
    for index, condition in enumerate(spec.conditions):
        still = len(condition.slices[0].frames) == 1
        path = str(folder / f"{index}-{{view}}.{'png' if still else 'mp4'}")
        for view, pixels in zip(shape.views, decode(condition.slices), strict=False):
            file = Path(path.replace("{view}", view.name))
            if still:
                write_image(file, pixels[0])
            else:
                write_video(file, pixels, spec.fps)
        if condition.name in _SINGLE:
            arguments[_SINGLE[condition.name]] = path
        else:
            arguments[_REPEATED[condition.kind]].append(
                f"{condition.name}={path}" if condition.kind == "aligned" else path
            )
    return dict(arguments)
