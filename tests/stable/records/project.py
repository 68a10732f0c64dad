"""Make the recorded project with the release that is installed: `python -m tests.stable.records.project NAME`.

`NAME.tar.xz` holds clips, miniature models, and for each case a recipe and a run that has trained one step. Every byte
that a hash covers is in it, so no video encoder or library version can move a record. `NAME.json` is what was observed.
"""

import io
import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import tomli_w
import torch
from safetensors.torch import load_file, save_file

import kinoloom
from tests.data.controls.objects import coded
from tests.miniatures import cosmos, hunyuan15, kandinsky5, omniweaving, wan
from tests.stable.records.cases import CASES, MODELS
from tests.stable.records.observing import observe, outcome, picture
from tests.support import write_clip

WORDS = ("red", "green", "blue", "grey")


def write_data(folder):
    rows = []
    for number, word in enumerate(WORDS):
        shape = {"frames": 24, "size": (64, 16) if number == 3 else (32, 32)}
        other = write_clip(folder / f"rows/{number}-source.mp4", 10 + number, **shape).name
        still = write_clip(folder / f"rows/{number}.png", 20 + number, frames=1, size=shape["size"]).name
        row = {
            "video": write_clip(folder / f"rows/{number}.mp4", number, **shape).name,
            "caption": [{"text": f'a "{word}" square', "weight": 2}, f"{word} moves"],
            "source_video": other,
            "references": [still],
            "controls": {"depth": other},
        }
        extras = [{"first_frame": still, "mask": other}, {"key_frames": [{"image": still, "time": 0}]}, {"start": 0.25}]
        rows.append(row | [*extras, {}][number])

        write_clip(
            folder / f"windows/videos/{number}.mp4", 30 + number, frames=44 + 6 * number, fps=(24, 30)[number % 2]
        )
        styles = {f"qwen2p5_7b_caption{style}": f"{word} {style}" for style in ("", "_medium", "_short")}
        windows = [{"start_frame": start, "end_frame": start + 22, **styles} for start in (0, 22)]
        write_json(folder / f"windows/metas/{number}.json", {"t2w_windows": windows})

        for view, camera in enumerate(("head_color", "hand_left", "hand_right")):
            write_clip(folder / f"rig/videos/{camera}/{number}.mp4", 40 + 3 * number + view, frames=18)
            write_json(folder / f"rig/captions/{camera}/{number}.json", {"caption": f"{word} from the {camera}"})
    (folder / "rows/rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    with tarfile.open(folder / "objects.tar", "w") as tar:
        for number, word in enumerate(WORDS[:3]):
            halves = [np.indices((24, 32, 32))[axis] < 12 + number for axis in (1, 2)]
            members = {
                "mp4": (folder / f"rows/{number}.mp4").read_bytes(),
                "txt": word.encode(),
                "segmentation_sam2.json": json.dumps(list(map(coded, halves))).encode(),
            }
            for field, data in members.items():
                member = tarfile.TarInfo(f"{number}.{field}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def write_models(folder):
    """The miniatures, with weights that repeat a short random sequence so that they compress to almost nothing."""
    for variant in wan.VARIANTS:
        wan.make(folder / f"wan-{variant}", variant)
    for variant in ("video", "image"):
        kandinsky5.make(folder / f"kandinsky5-{variant}", variant)
    for family in (hunyuan15, omniweaving, cosmos):
        family.make(folder / family.__name__.rpartition(".")[2])
    for number, file in enumerate(sorted(folder.rglob("*.safetensors"))):
        save_file(_cyclic(load_file(file), number), file, {"format": "pt"})
    for file in (*folder.rglob("*.pt"), *folder.rglob("*.bin")):
        torch.save(_cyclic(torch.load(file, weights_only=True), 0), file)


def _cyclic(tensors, start):
    """Scaled to keep activations near 1, so that rounding on another CPU moves no loss far."""
    cycle = torch.randn(61, generator=torch.Generator().manual_seed(0))
    cycle -= cycle.mean()

    def like(name, tensor):
        if isinstance(tensor, dict):
            return _cyclic(tensor, start)
        values = cycle[(torch.arange(tensor.numel()) + start + len(name)) % len(cycle)].view(tensor.shape)
        if tensor.squeeze().ndim > 1:
            return (values / 2 / tensor[0].numel() ** 0.5).to(tensor.dtype)
        return (values / 10 + (not name.endswith("bias"))).to(tensor.dtype)

    return {name: like(name, tensor) for name, tensor in tensors.items()}


def write_recipe(path, case):
    tables = {
        "model": {"family": "nano", "blocks": 1, "heads": 1},
        "lora": {"rank": 1},
        "sampling": {"negative_prompt": "blurred", "steps": 2},
        **case,
        "train": {"steps": 3, "batch": 2, "warmup_steps": 0, "learning_rate": 0.01, **case.get("train", {})},
        "cache": {"workers": 0, "mode": "off", **case.get("cache", {})},
        "data": [
            {
                key: value
                for key, value in ({"resolution": [32, 32], "frames": [9]} | table).items()
                if value is not None
            }
            for table in case["data"]
        ],
    }
    path.write_text(tomli_w.dumps(tables))
    return path


def record(folder, name):
    recipe = write_recipe(folder / f"{name}.toml", CASES[name])
    run = kinoloom.train(recipe, "train.steps=1")
    (manifest,) = run.glob("checkpoints/*/checkpoint.json")
    found = observe(recipe) | {"fingerprint": json.loads(manifest.read_text())["past"]}
    if name in MODELS:
        unbroken = kinoloom.train(recipe, "output=unbroken")
        found["outcome"] = outcome(unbroken)
        if name == "nano":
            found["picture"] = picture(unbroken)
        shutil.rmtree(unbroken)
    else:
        for file in (*run.glob("checkpoints/*/*.distcp"), *run.glob("checkpoints/*/.metadata")):
            file.unlink()
    return found


def _essential(member):
    if Path(member.name).name in (".kinoloom", "tensorboard", "report.html", ".lock"):
        return None
    member.mtime, member.uname, member.gname = 0, "", ""
    return member


def main(name):
    with tempfile.TemporaryDirectory() as place:
        folder = Path(place)
        write_data(folder)
        write_models(folder / "models")
        lines = [
            json.dumps(case)
            + ": {\n"
            + ",\n".join(
                f" {json.dumps(key)}: " + json.dumps(value).replace('}, {"step"', '},\n  {"step"')
                for key, value in record(folder, case).items()
            )
            + "}"
            for case in CASES
        ]
        Path(__file__).with_name(f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
        with tarfile.open(Path(__file__).with_name(f"{name}.tar.xz"), "w:xz", dereference=True) as tar:
            tar.add(folder, ".", filter=_essential)


if __name__ == "__main__":
    main(sys.argv[1])
