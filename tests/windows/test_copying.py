"""One project, copied between Linux and Windows with its run folder and cache. These run on Linux, and call Wine."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

import kinoloom
from tests.miniatures import wan
from tests.support import metrics, write_clip, write_manifest, write_recipe

pytestmark = pytest.mark.wine

PYTHON = Path(__file__).parents[2] / "build/windows/python"
ON_WINDOWS = """
import json, sys, kinoloom
from pathlib import Path
visiting, native, out = sys.argv[1:]
still = Path(out).with_name("windows.png")  # Wine crashes where Wan's VAE decodes a second frame
kinoloom.sample(Path(visiting).with_name("runs") / "recipe", prompt="a", frames=1, out=still)
encoded = kinoloom.fill_cache(visiting)["encoded"]
kinoloom.train(visiting, "train.steps=6")
kinoloom.train(native)
with open(out, "w") as file:
    json.dump(encoded, file)
"""


def write_project(folder):
    """Names that Windows would sort otherwise than Linux, among the clips and among the encoder's files."""
    for number, name in enumerate(
        ["Zebra.mp4", "_under.mp4", "apple.mp4", "a b/斑马.mp4", "a/b.mp4", "a0.mp4", "B/c.mp4"]
    ):
        write_clip(folder / "clips" / name, number, f"clip {number}", frames=20)
    write_manifest(folder / "listed", 2, other=(32, 32))
    wan.make(folder / "model")
    for part in ("vae", "text_encoder", "tokenizer"):
        (folder / "model" / part / "README.txt").write_text(part)
    recipe = write_recipe(
        folder,
        "clips",
        data={"fps": 24},
        model={"family": "wan", "path": "./model"},
        lora={"rank": 2},
        train={"steps": 3, "batch": 3},
    )
    with recipe.open("a") as file:
        file.write('[[data]]\nsource = "listed/rows.jsonl"\nresolution = [32, 32]\nframes = [9]\nfps = 24\n')
    return recipe


def moved(recipe, folder):
    """The recipe of a copy, whose original is gone, as it would be on another machine."""
    shutil.copytree(recipe.parent, folder)
    shutil.rmtree(recipe.parent)
    return folder / recipe.name


def entries(recipe):
    return {path.name for path in recipe.parent.glob(".kinoloom/cache/*/*")}


def test_a_run_and_its_cache_resume_on_the_other_system_with_the_same_draws_and_nothing_encoded(tmp_path):
    from_linux, from_windows, whole = (write_project(tmp_path / name) for name in ("linux", "windows", "whole"))
    kinoloom.train(from_linux)
    kinoloom.train(whole, "train.steps=6")
    from_linux = moved(from_linux, tmp_path / "to windows")
    paths = ("Z:" + str(path).replace("/", "\\") for path in (from_linux, from_windows, tmp_path / "encoded.json"))
    done = subprocess.run([PYTHON, "-c", ON_WINDOWS, *paths], capture_output=True, timeout=900)
    assert done.returncode == 0, done.stdout.decode(errors="replace")

    from_windows = moved(from_windows, tmp_path / "to linux")
    kinoloom.sample(from_windows.parent / "runs/recipe", prompt="a", frames=1, out=tmp_path / "linux.png")
    stills = [kinoloom.read_video(tmp_path / name).astype(int) for name in ("windows.png", "linux.png")]
    assert abs(stills[0] - stills[1]).mean() < 2
    assert not any(json.loads((tmp_path / "encoded.json").read_text()).values())
    assert not any(kinoloom.fill_cache(from_windows)["encoded"].values())
    kinoloom.train(from_windows, "train.steps=6")
    expected = metrics(whole.parent / "runs/recipe", "step", "samples", "loss")
    for recipe in (from_linux, from_windows):
        assert entries(recipe) == entries(whole)
        found = metrics(recipe.parent / "runs/recipe", "step", "samples", "loss")
        assert found == [[*draws, pytest.approx(loss, rel=1e-3)] for *draws, loss in expected]
