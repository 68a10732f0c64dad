"""The tutorials' recipes and commands, run as they are printed."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import time
from fractions import Fraction
from functools import partial
from pathlib import Path

import pytest
from safetensors import safe_open

import kinoloom
from kinoloom.data.settings.rigs import RIGS
from kinoloom.engine.checkpoint.run import Run
from kinoloom.io import storage
from tests.engine.parallel.ranks import copy_on_rank0, finish, on_ranks, run_as_nodes, run_commands, start
from tests.io.media.clips import encode
from tests.io.storage.servers import moto
from tests.support import frames_of, metrics, write_clip, write_manifest

TUTORIALS = Path(__file__).parents[2] / "docs/tutorials"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def commands(name):
    """Yield each command's words, writing each recipe on the way to the file that its first line names."""
    text = os.path.expandvars((TUTORIALS / name).read_text())
    for language, block in re.findall(r"```(sh|toml)\n(.*?)```", text, re.DOTALL):
        if language == "toml":
            Path(block.split()[1]).write_text(block)
        else:
            yield from map(shlex.split, block.splitlines())


def run(words):
    if words[0] == "kinoloom":
        run_commands(words[1:])
    elif words[0] == "torchrun":
        on_ranks(int(words[2]), run_commands, words[5:])
    else:
        subprocess.run(" ".join(words), shell=True, check=True)


def interrupt(ranks, words, folder, number, work=run_commands):
    """Start a command, and signal its last rank once it has a checkpoint. Returns the exit codes."""
    processes = start(ranks, work, words, joined=False)
    while len(Run(Path(folder)).metrics.read()) < 5:
        assert processes[0].is_alive()
        time.sleep(0.005)
    os.kill(processes[-1].pid, number)
    return finish(processes)


def as_hlg(stream):
    conditioning = stream.codec_context
    conditioning.color_primaries, conditioning.color_trc, conditioning.colorspace = 9, 18, 9


def test_phone():
    for number in range(36):
        caption = f"a dog, take {number}" if number % 4 else None
        frames, size = [12, 1, 20, 12, 5][number % 5], [(64, 36), (36, 64)][number % 2]
        write_clip(Path(f"clips/IMG_{number}.{'JPG' if frames == 1 else 'mp4'}"), number, caption, frames, size, 30)
    for number in range(36, 38):
        encode(
            Path(f"clips/IMG_{number}.MOV"),
            frames_of(number, 14),
            prepare=lambda stream: stream.set_display_rotation(90),
        )
    for number in range(38, 40):
        encode(Path(f"clips/IMG_{number}.MOV"), frames_of(number, 14), pix_fmt="yuv420p10le", prepare=as_hlg)
    for number in range(40, 45):
        write_clip(Path(f"more/IMG_{number}.mp4"), number, "a dog", 12)
    for words in commands("phone.md"):
        if words == ["kinoloom", "train", "walk.toml"]:
            assert interrupt(1, words[1:], "runs/walk", signal.SIGINT) == [0]
        run(words)
    assert [len(metrics(folder)) for folder in ("runs/walk", "runs/walk-2")] == [12, 12]
    assert "too few for t2v" in Path("clips.html").read_text()
    with safe_open("zephyr.safetensors", "pt") as exported:
        assert "zephyr" in json.dumps(exported.metadata())
        assert any("double_blocks" in name and "attn_qkv" in name.replace(".", "_") for name in exported.offset_keys())
    with pytest.raises(kinoloom.InputError, match=r"added: IMG_40\.mp4"):
        kinoloom.train("walk.toml")


@pytest.mark.store
def test_lab(monkeypatch, tmp_path):
    """No two ranks share a disk, and all come back from the kill with empty ones."""
    monkeypatch.setenv("KINOLOOM_DISK_CACHE", str(tmp_path / "desk"))
    nodes = partial(run_as_nodes, disks := tmp_path / "disks")
    write_manifest(Path(), 12, other=(32, 32))
    with moto() as store:
        for name, value in {**store.env, "BUCKET": f"{store.url}/lab"}.items():
            monkeypatch.setenv(name, value)
        for words in commands("lab.md"):
            if words[:3] == ["torchrun", "--nproc-per-node", "4"]:
                copy = copy_on_rank0(f"{store.url}/lab/runs/lab", disks)
                assert interrupt(4, words[5:], copy, signal.SIGKILL, nodes) == [1, 1, 1, -9]
                assert "Another rank has ended" in kinoloom.status(f"{store.url}/lab/runs/lab")["error"]
                shutil.rmtree(disks)
            elif words[0] == "torchrun":
                on_ranks(int(words[2]), nodes, words[5:])
            else:
                run(words)
        lab, clean = (storage.local_folder(f"{store.url}/lab/runs/{name}") for name in ("lab", "clean"))
    before, after = dict(metrics(lab, "step", "samples")), dict(metrics(clean, "step", "samples"))
    assert list(before) == list(range(1, 13))
    assert [len(clips) for clips in before.values()] == [8] * 3 + [4] * 9
    tasks = [task for (task,) in metrics(lab, "task")]
    assert [len(set(stage)) for stage in (tasks[:3], tasks[3:6], tasks[6:])] == [1, 2, 6]
    changed = [old for step in range(7, 13) for old, new in zip(before[step], after[step], strict=True) if old != new]
    assert set(changed) == {"3.mp4"}
    assert len(list((clean / "eval/held-out").glob("step-*/*.mp4"))) == 3
    cells = json.loads((clean / "eval/held-out/results.json").read_text())["cells"]
    assert len({cell["item"].split()[0] for cell in cells}) > 1


def test_rig():
    for drive in (1, 2):
        for place, camera in enumerate(RIGS["driving7"]):
            folder, frames = f"ftheta_{camera.name}/{drive:04d}", 12 if (drive, place) == (2, 3) else 24
            for kind in ("videos", "control_input_hdmap_bbox"):
                write_clip(Path(f"drives/{kind}/{folder}.mp4"), place, None, frames, fps=Fraction(30000, 1001))
            Path(f"drives/captions/{folder}.json").parent.mkdir(parents=True, exist_ok=True)
            Path(f"drives/captions/{folder}.json").write_text('{"caption": "a road"}')
    for words in commands("rig.md"):
        run(words)
    assert [len(clip["windows"]) for clip in kinoloom.scan("rig.toml")["clips"]] == [2, 1]
    assert kinoloom.read_video("drive.mp4").shape == (21, 32, 7 * 32, 3)
