"""How the steps are shared among sources and experts, and that the printed mix is what is then drawn."""

import json
import re
from collections import Counter

import pytest

import kinoloom
from kinoloom.app.commands.common import draws_of, family_of
from kinoloom.app.recipe import load_recipe
from kinoloom.core.workers import Ranks
from kinoloom.data.plan.draws import Draws
from kinoloom.data.plan.mix import describe_mix
from tests.support import write_clip, write_clips, write_manifest, write_recipe

EXPERTS = (0.875, 1.0), (0.0, 0.875)


@pytest.fixture
def recipe(tmp_path):
    """Sources of 8 stills, 2 clips with 3 repeats, and a still with a clip of 5 windows."""
    for number in range(8):
        write_clip(tmp_path / f"stills/{number}.png", number, "a still", frames=1)
    write_clips(tmp_path / "clips", 2)
    write_clip(tmp_path / "both/long.mp4", 0, "long", frames=45)
    write_clip(tmp_path / "both/still.png", 1, "a still", frames=1)
    path = write_recipe(tmp_path, "stills", train={"batch": 3})
    values = load_recipe(path).explicit()
    values["data"] += [values["data"][0] | {"source": str(tmp_path / "clips"), "repeats": 3}]
    values["data"] += [values["data"][0] | {"source": str(tmp_path / "both")}]
    values["cache"]["path"] = str(tmp_path / "cache")
    return values


def draws(recipe, *overrides):
    loaded = load_recipe(recipe, overrides)
    return draws_of(loaded, family_of(loaded), Ranks())


def steps_by_source(drawn, steps):
    return [count for _, count in sorted(Counter(drawn.plan.at(step + 1)[0].source for step in range(steps)).items())]


def test_sources_without_a_weight_are_shown_in_proportion_to_their_windows_and_repeats(recipe):
    assert steps_by_source(draws(recipe), 60) == [24, 18, 18]
    once = draws(recipe, "train.batch=1")
    shown = Counter((pool.source, window) for pool, (window,) in map(once.plan.at, range(1, once.epoch_steps + 1)))
    assert sorted(shown.values()) == [1] * 14 + [3] * 2


def test_once_a_source_has_a_weight_the_others_have_1(recipe):
    assert steps_by_source(draws(recipe, "data.0.weight=1"), 60) == [20, 20, 20]
    assert steps_by_source(draws(recipe, "data.1.weight=4"), 60) == [10, 40, 10]


def test_a_run_from_before_keeps_its_equal_shares(recipe, tmp_path):
    (run := tmp_path / "runs/recipe").mkdir(parents=True)
    (run / "run.json").write_text(json.dumps({"format": 1, "id": "0", "model": {"family": "nano"}}))
    (run / "report.html").touch()
    assert steps_by_source(draws(recipe), 60) == [20, 20, 20]
    assert steps_by_source(draws(recipe, f"output={run}-2"), 60) == [24, 18, 18]


def test_scan_prints_the_mix(recipe, tmp_path):
    assert kinoloom.scan(recipe, "data.2.regularisation=true")["summary"].splitlines()[-7:] == [
        "Epoch: 7 steps, for 20 windows at batch 3",
        "Share of the steps:",
        f"   40%  {tmp_path / 'stills'} (8 windows)",
        f"   30%  {tmp_path / 'clips'} (6 windows)",
        f"   30%  {tmp_path / 'both'} (6 windows, regularisation)",
        "  By length: stills 45%, clips 55%",
        "  By task: t2v 100%",
    ]
    swamped = kinoloom.scan(recipe, "data.2.regularisation=true", "data.2.repeats=20")
    assert "Regularisation takes most of the steps" in swamped["summary"]


def test_an_epoch_counts_each_training_window_once_whichever_tasks_it_serves(tmp_path):
    rows = [json.loads(line) for line in write_manifest(tmp_path, 4).read_text().splitlines()]
    for number, row in enumerate(rows):
        del row["references" if number < 2 else "source_video"]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    recipe = write_recipe(tmp_path, "rows.jsonl", train={"batch": 1})
    assert draws(recipe, "data.tasks={t2v=1, i2v=1}").epoch_steps == 4
    assert draws(recipe, "data.tasks={v2v=1, multi_imgs_to_v=1}").epoch_steps == 4
    held = draws(recipe, "data.held_out=0.5")
    assert 0 < held.epoch_steps == 4 - held.sources[0].held_out.sum() < 4


@pytest.mark.parametrize(
    ("key", "share"),
    [("train.shift=7", 0.5), ("train.shift=1", 0.125), ("train.high_noise_share=0.3", 0.3)],
)
def test_each_expert_gets_the_share_that_is_printed_in_every_source(recipe, key, share):
    """Uniform times under a shift s pass σ = 7/8 with probability s / (s + 7)."""
    plain = draws(recipe, key, "train.batch=1")
    two = Draws(plain.corpus, plain.settings, 0, EXPERTS)
    high, low = re.search(r"By expert: high_noise (\d+)%, low_noise (\d+)%", "\n".join(describe_mix(two))).groups()
    assert (int(high), int(low)) == pytest.approx((100 * share, 100 - 100 * share), abs=0.5)
    drawn = [(two.plan.at(step)[0].source, two.at(step, 0).sigma) for step in range(1, 601)]
    for source in range(3):
        highs = [sigma >= 0.875 for each, sigma in drawn if each == source]
        assert sum(highs) / len(highs) == pytest.approx(share, abs=0.1)


def test_a_share_for_experts_that_are_not_there_gets_a_warning(recipe, capsys):
    assert "By expert" not in kinoloom.scan(recipe, "train.high_noise_share=0.3")["summary"]
    assert "train.high_noise_share has no effect unless two experts learn" in capsys.readouterr().err
