"""What earlier releases stored opens whole, and what later ones store is refused plainly."""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pytest

import kinoloom
from kinoloom.data.index.table import Index
from tests.support import metrics


@pytest.fixture(params=sorted(Path(__file__).parent.glob("format-*")), ids=lambda path: path.name)
def project(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "project")


def test_its_index_opens(project):
    (path,) = project.glob(".kinoloom/index/*.arrow")
    assert [(clip.id, clip.target.frames) for clip in Index(path)] == [("0.mp4", 9), ("1.mp4", 9), ("2.mp4", 9)]


def test_its_cache_is_reused(project):
    result = kinoloom.fill_cache(project / "recipe.toml")
    assert (result["encoded"], result["reused"]) == ({"latents": 0, "text": 0}, {"latents": 3, "text": 3})


def test_its_run_resumes_as_it_would_have(project):
    unbroken = json.loads((project / "unbroken.json").read_text())
    resumed = metrics(kinoloom.train(project / "recipe.toml"), "step", "task", "samples", "loss")
    assert resumed == [[*draws, pytest.approx(loss, rel=1e-4)] for *draws, loss in unbroken]


def test_its_run_samples_and_exports(project):
    run = project / "runs/recipe"
    assert kinoloom.read_video(kinoloom.sample(run, prompt="a", ema=True, out=project / "a.mp4")[0]).shape[0] == 9
    kinoloom.export_weights(run, format="diffusers", out=project / "a.safetensors")
    assert (project / "a.safetensors").stat().st_size


@pytest.mark.parametrize("file", ["run.json", "checkpoints/step-00000002/checkpoint.json"])
def test_a_newer_run_or_checkpoint_is_refused(project, file):
    path = project / "runs/recipe" / file
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    with pytest.raises(kinoloom.InputError, match=r"has format 99.*upgrade Kinoloom"):
        kinoloom.train(project / "recipe.toml")


def test_a_newer_cache_entry_is_refused(project):
    for path in project.glob(".kinoloom/cache/*/*.safetensors"):
        path.write_bytes(path.read_bytes().replace(b'"format":"1"', b'"format":"9"'))
    with pytest.raises(kinoloom.KinoloomError, match=r"has format 9.*upgrade Kinoloom"):
        kinoloom.train(project / "recipe.toml")


def test_a_newer_index_is_refused(project):
    table = Index(next(project.glob(".kinoloom/index/*.arrow"))).table.replace_schema_metadata({"format": "99"})
    with pa.ipc.new_file(str(project / "newer.arrow"), table.schema) as file:
        file.write_table(table)
    with pytest.raises(kinoloom.InputError, match=r"has format 99.*upgrade Kinoloom"):
        Index(project / "newer.arrow")
