"""The example plugin, installed by pip beside a package whose plugins are all broken."""

import ast
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import kinoloom
from kinoloom import plugin
from kinoloom.data.formats.registry import formats
from tests.support import metrics, write_clips, write_recipe

EXAMPLE = Path(__file__).parents[1] / "examples/kinoloom-toy"
GROUPS = ("families", "formats", "objectives", "window_modes")
QUICK = (
    "train.steps=4",
    "train.batch=2",
    "train.micro_batch=1",
    "cache.workers=0",
    "data.held_out=0.3",
    "eval.every=4",
)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    source, site = shutil.copytree(EXAMPLE, folder / "source"), folder / "site"  # pip builds inside the source
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *offline, "--target", site, source], check=True)
    (broken := site / "broken-1.dist-info").mkdir()
    (broken / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (broken / "entry_points.txt").write_text("".join(f"[kinoloom.{group}]\nbroken = absent:X\n" for group in GROUPS))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        formats.cache_clear()
        yield site
    formats.cache_clear()


@pytest.fixture(scope="module")
def recipe(site):
    clips = write_clips(site.parent / "project")
    lines = [f"{number}.mp4 | square {number}" for number in range(5)]
    (clips / "clips.playlist").write_text("\n".join([*lines, "5.mp4"]))
    return shutil.copy(EXAMPLE / "recipe.toml", clips)


@pytest.fixture(scope="module")
def run(recipe):
    return kinoloom.train(recipe, *QUICK)


def test_every_public_name_loads_and_no_other():
    assert all(hasattr(plugin, name) for name in plugin.__all__)
    assert not hasattr(plugin, "move")


def test_the_example_imports_only_the_plugin_module_and_torch():
    nodes = [node for file in EXAMPLE.glob("src/*/*.py") for node in ast.walk(ast.parse(file.read_text("utf-8")))]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {name.name for node in nodes if isinstance(node, ast.Import) for name in node.names}
    allowed = {*sys.stdlib_module_names, "torch", "kinoloom_toy"}
    assert {name for name in modules if name.partition(".")[0] not in allowed} == {"kinoloom.plugin"}


def test_each_named_loss_is_logged_and_their_sum_is_trained(run):
    lines = metrics(run)
    assert len(lines) == 4
    for line in lines:
        assert min(line["losses/flow"], line["losses/motion"]) > 0
        assert line["loss"] == pytest.approx(line["losses/flow"] + line["losses/motion"])
        assert line["loss"] == pytest.approx(sum(line["sample_losses"]) / 2, rel=1e-3)
        assert "5.mp4" not in line["samples"]


def test_the_objective_reaches_the_gradient_and_the_held_out_loss(recipe, run):
    plain = kinoloom.train(recipe, *QUICK, "output=plain", "train.objective=flow_matching")
    ours, theirs = metrics(run), metrics(plain)
    assert ours[0]["losses/flow"] == theirs[0]["loss"]
    assert ours[1]["losses/flow"] != theirs[1]["loss"]
    assert not [key for key in theirs[0] if key.startswith("losses/")]
    both, flow = (json.loads((each / "held_out.jsonl").read_text().splitlines()[-1])["loss"] for each in (run, plain))
    assert both > 1.5 * flow


def test_it_resumes_to_the_same_losses_and_not_under_another_objective(recipe, run):
    kinoloom.train(recipe, *QUICK, "output=resumed", "train.steps=2")
    with pytest.raises(kinoloom.InputError, match=r"train\.objective: .*flow_and_motion"):
        kinoloom.train(recipe, *QUICK, "output=resumed", "train.objective=flow_matching")
    assert metrics(kinoloom.train(recipe, *QUICK, "output=resumed"), "loss") == metrics(run, "loss")


def test_it_samples(run, tmp_path):
    kinoloom.sample(run, prompt="square 1", out=tmp_path / "square.mp4")
    assert kinoloom.read_video(tmp_path / "square.mp4").shape == (8, 32, 32, 3)


def test_a_family_with_no_export_formats_plans_and_checks_and_says_that_it_cannot_export(recipe, run, tmp_path):
    assert kinoloom.plan(recipe, *QUICK)["phases"]["train"]["host_bytes"] > 0
    statuses = {each["name"]: each["status"] for each in kinoloom.check(recipe, *QUICK)["checks"]}
    assert (statuses["step"], statuses["sample"], statuses["export"]) == ("passed", "passed", "skipped")
    with pytest.raises(kinoloom.InputError, match="has no export formats; generate with `kinoloom sample`"):
        kinoloom.export_weights(run, format="native", out=tmp_path / "export")


def test_scanning_a_plugins_recipe_loads_no_torch_and_warns_of_a_broken_format(site, recipe):
    code = "import sys, kinoloom; kinoloom.scan(sys.argv[1]); assert 'torch' not in sys.modules"
    path = os.pathsep.join([str(site), *sys.path])
    done = subprocess.run(
        [sys.executable, "-c", code, recipe], env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "The plugin broken (absent:X) cannot be imported" in done.stderr


@pytest.mark.parametrize("key", ["model.family", "train.objective", "data.windows"])
def test_a_recipe_that_uses_a_broken_plugin_is_told_which(recipe, tmp_path, key):
    built_in = write_recipe(tmp_path, Path(recipe).parent)
    with pytest.raises(kinoloom.InputError, match=r"The plugin broken \(absent:X\) cannot be imported"):
        kinoloom.train(built_in, f"{key}=broken")
