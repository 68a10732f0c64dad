import html
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from kinoloom.app.commands.report import write_report
from kinoloom.core.errors import InputError
from kinoloom.tools.report.charts import Curve, chart
from kinoloom.tools.report.galleries import Gallery, Tile
from tests.tools.report.folders import write_bare_run, write_metrics, write_run


def section(page, name):
    """The text of one section, with single spaces."""
    (markup,) = re.findall(rf'<section id="{name}".*?</section>', page.read_text(), re.DOTALL)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


def test_every_part_of_a_run_is_shown(run):
    page = write_report(run.folder)
    assert page == run.folder / "report.html"
    assert "best 0.25 at step 200" in page.read_text()
    for name, phrases in {
        "loss": ["t2v held out 0.3", "i2v held out 0.15", "σ 0.1 0.6"],
        "health": ["Gradient norm", "Throughput", "Data wait"],
        "samples": ["step 100 step 200 step 300", "first frame"],
        "evaluation-1": ["guidance 1.5 guidance 4.5", "24.5 19 to 26, n = 2", "held-out loss 0.321 n = 1", "gone.mp4"],
        "data": ["4 clips used", "empty.mp4 is empty", "short.mp4", "Step 7, torn.mp4"],
        "recipe": ["learning_rate = 0.002"],
    }.items():
        assert [phrase for phrase in phrases if phrase not in section(page, name)] == []


def test_a_late_spike_is_listed_with_its_clips_though_early_losses_are_higher(run):
    highest, spikes = section(write_report(run.folder), "steps").split("Furthest above their neighbours")
    losses = {entry["step"]: entry["loss"] for entry in run.metrics.read()}
    assert list(map(int, re.findall(r"Step (\d+)", highest))) == sorted(losses, key=losses.get, reverse=True)[:8]
    assert spikes.startswith(" Step 250 ")
    assert re.search(r"Step 250 \D*[^S]*?twice.mp4 2.5 twice.mp4 0.3 ", spikes)


def test_a_run_that_has_only_begun_has_a_page(tmp_path):
    assert "<section" not in write_report(write_bare_run(tmp_path / "new").folder).read_text()


def test_skipped_steps_and_a_line_cut_short_are_borne(tmp_path):
    run = write_bare_run(tmp_path / "run")
    run.metrics.append({"step": 1, "task": "t2v", "samples": ["bad.mp4"], "loss": None, "skipped": True})
    assert "Skipped as not finite: 1 Step 1 t2v – bad.mp4" in section(write_report(run.folder), "steps")
    run.metrics.append({"step": 2, "task": "t2v", "samples": ["good.mp4"], "loss": 0.0})
    with run.metrics.path.open("a") as file:
        file.write('{"step": 3, "task": "t2v", "lo')
    assert "Highest loss Step 2 t2v 0 good.mp4 Skipped" in section(write_report(run.folder), "steps")


@pytest.mark.parametrize("text", ["{ torn", "[1]"])
@pytest.mark.parametrize("file", ["eval/sweep/results.json", "samples/step-00000100/samples.json", "data.json"])
def test_an_unreadable_part_is_named_and_costs_no_other(run, file, text):
    (run.folder / file).write_text(text)
    page = write_report(run.folder)
    assert f"{file} could not be read" in page.read_text()
    assert "step 200 step 300" in section(page, "samples")


def test_a_deleted_video_leaves_a_gap_and_no_dead_link(run):
    (run.samples / "step-00000200/0000.mp4").unlink()
    page = write_report(run.folder)
    assert "no file" in section(page, "samples")
    assert "step-00000200/0000.mp4" not in page.read_text()


def test_runs_are_compared_without_replacing_their_own_pages(run, recipe, tmp_path):
    other = write_run(tmp_path / "other" / "walk", recipe, learning_rate=0.01)
    page = write_report(run.folder, other.folder)
    assert page.name == "comparison.html"
    assert not run.report.exists()
    assert "What differs walk other/walk train.learning_rate 0.002 0.01 walk/" in section(page, "recipe")
    assert "walk step 300 other/walk step 100" in section(page, "samples")
    assert "other/walk 4.5 24.5" in section(page, "evaluation-1")


def test_a_secret_in_the_recipe_stays_out_of_the_page(run):
    run.recipe.write_text('[[data]]\nsource = "https://me:hunter2@store.invalid/a.tar?sig=abcdef"\n')
    text = write_report(run.folder).read_text()
    assert "store.invalid/a.tar" in text
    assert "hunter2" not in text
    assert "abcdef" not in text


def test_bad_arguments_are_refused_and_nothing_is_lost(run, tmp_path):
    with pytest.raises(InputError, match="is not a run folder"):
        write_report(run.folder, tmp_path)
    with pytest.raises(InputError, match="is not a page"):
        write_report(run.folder, out=run.recipe)
    assert "learning_rate" in run.recipe.read_text()


def test_a_long_run_has_a_small_page_that_keeps_its_spike(tmp_path):
    run = write_bare_run(tmp_path / "long")
    write_metrics(run, 100_000, spike=91_234)
    page = write_report(run.folder)
    assert page.stat().st_size < 200_000
    assert "neighbours Step 91,234" in section(page, "steps")


def test_thinning_keeps_the_mean_and_the_extremes():
    values = np.ones(16_000)
    values[5_000] = 101
    curve = Curve.of("", 0, np.arange(16_000), values)
    assert (len(curve.steps), curve.highs.max(), curve.means.max()) == (160, 101, 2)


@pytest.mark.parametrize("values", [[0, 0], [3, 3], [1e-9, 1e9], [-2, 5], [0.1001, 0.1002], [0.2, 4.1]])
def test_points_stay_in_the_frame_beside_distinct_labels(values):
    drawn = chart("", [Curve.of("", 0, [1, 2], values)])
    assert all(0 <= float(each) <= 100 for each in re.split("[ ,]", drawn.lines[0].path))
    assert len({tick.label for tick in drawn.up}) == len(drawn.up) >= 2


def test_videos_that_make_no_grid_fill_a_wall_and_too_many_are_counted():
    entries = [{"item": number % 50, "settings": {"step": 8, "seed": number}} for number in range(500)]
    gallery = Gallery.of([Tile.of(entry, Path(), Path()) for entry in entries])
    assert (gallery.columns, len(gallery.rows), gallery.hidden, gallery.shared) == ([], 480, 20, (("step", 8),))


def test_neither_command_loads_torch(run, recipe, tmp_path):
    commands = [["report", str(run.folder)], ["scan", str(recipe), "--report", str(tmp_path / "a.html"), "--count=1"]]
    code = f"import sys; from kinoloom.app.cli import main; list(map(main, {json.dumps(commands)}))"
    code += "; print('torch' in sys.modules)"
    lines = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.splitlines()
    assert (lines[0], lines[-1]) == (str(run.report), "False")
