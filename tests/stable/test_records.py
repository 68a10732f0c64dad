"""Runs that the first release began keep their draws, cache keys and resume fingerprints.

The records were made by the code of c1a719a. They are never made again: a test that fails here has found a fault.
"""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

import kinoloom
from kinoloom.app.commands.common import family_of, steering_of
from kinoloom.app.recipe import load_recipe
from kinoloom.core.workers import Ranks
from kinoloom.tools.evaluation.examples import identity
from tests.stable.records.observing import filled_in, observe, outcome, picture

pytestmark = pytest.mark.filterwarnings("ignore:.*was made for another base")  # true of the repeating weights

FOLDER = Path(__file__).with_name("records")
RECORDS = json.loads((FOLDER / "c1a719a.json").read_text())
MODELS = [case for case, record in RECORDS.items() if "outcome" in record]
QUICK = ("nano", "wan-2.2-both-experts", "hunyuan15", "omniweaving", "kandinsky5", "cosmos")
"""One model of each family. The others resume in `make test-slow`."""


@pytest.fixture(scope="module")
def archived(tmp_path_factory):
    """The project as it was recorded. No test trains here."""
    folder = tmp_path_factory.mktemp("records")
    with tarfile.open(FOLDER / "c1a719a.tar.xz") as tar:
        tar.extractall(folder, filter="data")
    return folder


@pytest.fixture
def project(archived, tmp_path):
    """A copy to train in, which shares the models."""
    shutil.copytree(archived, tmp_path / "project", ignore=shutil.ignore_patterns("models"))
    (tmp_path / "project/models").symlink_to(archived / "models")
    return tmp_path / "project"


@pytest.mark.parametrize("case", RECORDS)
def test_a_run_keeps_its_draws_keys_and_fingerprint(archived, case):
    found, record = observe(archived / f"{case}.toml"), RECORDS[case]
    assert found["tasks"] == record["tasks"]
    assert found["draws"] == record["draws"]
    assert found["fingerprint"] == {key: value for key, value in record["fingerprint"].items() if key != "weights"}


@pytest.mark.slow
@pytest.mark.parametrize("case", RECORDS)
def test_a_run_can_be_amended_and_keeps_the_draws_that_the_change_leaves(archived, case):
    def timeline(*overrides):
        recipe = load_recipe(archived / f"{case}.toml", ["train.steps=9", *overrides])
        return steering_of(recipe, family_of(recipe), Ranks()).timeline()

    plain, amended = timeline(), timeline("train.on_change=amend", "train.weight_decay=0.37")
    assert amended.amended_at == [2]
    assert [each.partition(":")[0] for each in amended.records[-1].changes] == ["train.weight_decay"]
    for step in range(1, 10):
        then, now = (each.draws.at(step, 0) for each in (plain, amended))
        assert (identity(now.example), now.sigma, now.key) == (identity(then.example), then.sigma, then.key)


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=() if case in QUICK else pytest.mark.slow) for case in MODELS]
)
def test_a_run_of_each_model_resumes_to_the_same_losses(project, case):
    """Resuming also compares the weights' fingerprint, and needs every parameter under its stored name."""
    _assert_outcome(kinoloom.train(project / f"{case}.toml"), RECORDS[case]["outcome"])


def test_a_seed_gives_the_same_new_adapter_and_the_same_sample(project):
    run = kinoloom.train(project / "nano.toml", "output=unbroken")
    _assert_outcome(run, RECORDS["nano"]["outcome"])
    assert picture(run) == pytest.approx(RECORDS["nano"]["picture"], abs=1)


@pytest.mark.parametrize("case", MODELS)
def test_a_run_keeps_every_value_that_the_first_release_filled_in(archived, case):
    written, found = filled_in(archived / f"{case}.toml")
    assert {key: found[key] for key in written} == written


def _assert_outcome(run, record):
    assert outcome(run) == record | {"losses": pytest.approx(record["losses"], rel=1e-4)}
