"""Window modes as a seam: the manual's example, the keys that modes declare, and modes with mistakes in them."""

import json
import re
import sys
from pathlib import Path

import pytest

import kinoloom
from kinoloom.core.errors import InputError
from kinoloom.data.corpus.accounts import accounts, summary
from kinoloom.data.settings import DataSettings
from kinoloom.data.settings.windows import MODE_KEYS, WINDOW_MODES
from kinoloom.data.windows import modes
from tests.data.formats.cosmos.sets import drawn, imagined, source_of
from tests.data.windows.test_windows import windows_of
from tests.support import metrics, write_clip

PAGE = (Path(__file__).parents[3] / "docs/adding-a-window-mode.md").read_text("utf-8")
CODE, RECIPE = (re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)[0] for language in ("python", "toml"))


@pytest.fixture
def add_mode(tmp_path, monkeypatch):
    """Adds a file to the package of modes, as if it had been there when the process started."""

    def add(code):
        (tmp_path / "modes").mkdir()
        (tmp_path / "modes/ends.py").write_text(code)
        monkeypatch.setattr(modes, "__path__", [*modes.__path__, str(tmp_path / "modes")])
        vars(WINDOW_MODES).pop("_own", None)

    yield add
    vars(WINDOW_MODES).pop("_own", None)
    sys.modules.pop(f"{modes.__name__}.ends", None)


def test_the_manuals_mode_scans_and_trains(tmp_path, add_mode):
    add_mode(CODE)
    write_clip(tmp_path / "clips/long.mp4", 0, "a long clip", frames=30, fps=24)
    write_clip(tmp_path / "clips/short.mp4", 1, "a short clip", frames=9, fps=24)
    (tmp_path / "ends.toml").write_text(RECIPE)

    clips = kinoloom.scan(tmp_path / "ends.toml")["clips"]
    assert [[window["start"] for window in clip["windows"]] for clip in clips] == [[0, 21], [0]]
    run = kinoloom.train(tmp_path / "ends.toml", "cache.workers=0", "train.batch=1", "model.blocks=1", "model.heads=2")
    assert sorted(clip for (step,) in metrics(run, "samples") for clip in step) == ["long.mp4", "long.mp4", "short.mp4"]
    assert "ends" in DataSettings.model_json_schema()["properties"]["windows"]["enum"]


def test_the_manuals_mode_works_from_another_package(tmp_path, monkeypatch):
    (tmp_path / "my_modes.py").write_text(CODE.replace("kinoloom.data.windows.mode", "kinoloom.plugin"))
    (installed := tmp_path / "my_modes-1.0.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: my-modes\nVersion: 1.0\n")
    (installed / "entry_points.txt").write_text("[kinoloom.window_modes]\nends = my_modes:Ends\n")
    monkeypatch.syspath_prepend(tmp_path)
    (found,) = windows_of([30], windows="ends", frames=[9]).by_clip()
    assert [window.start for window in found] == [0, 21]


def test_a_new_mode_reports_the_footage_that_it_leaves_unused(tmp_path, add_mode):
    add_mode(CODE)
    assert "Unused: 1.0 s (71%)" in summary(source_of(tmp_path, [imagined("a", 34, fps=24)], windows="ends"))


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("2, 1)", "2, 0)", "ends gives a clip no window; make its `count` at least 1"),
        ("number * slack", "number * length", "ends starts a window at frame 9, .* which is 3 here"),
    ],
)
def test_a_mode_with_a_mistake_is_refused(add_mode, right, wrong, message):
    add_mode(CODE.replace(right, wrong))
    with pytest.raises(InputError, match=message):
        list(windows_of([9, 12], windows="ends", frames=[9]).by_clip())


@pytest.mark.parametrize("name", ["chunck", 3])
def test_an_unknown_mode_is_refused_with_the_known_ones(name):
    with pytest.raises(InputError, match=f"windows is {name!r}, but it should be 'caption', .* 'slide' or 'uniform'"):
        DataSettings.checked({"source": "clips", "windows": name}, "The table")


@pytest.mark.parametrize("name", [mode.name for mode in WINDOW_MODES.built_in()])
def test_a_mode_declares_exactly_the_keys_that_change_its_windows(tmp_path, name):
    clips = [imagined("a", 300, windows=[(0, 100), (100, 125), (125, 300)]), imagined("b", 30)]
    changes = {"window_stride": 7, "window_count": 3, "section_frames": 60, "min_window_seconds": 1.0}

    def observed(**keys):
        source = source_of(tmp_path, clips, windows=name, **keys)
        return json.dumps(list(accounts(source, windows=True))), [each.targets for each in drawn(source, 4)]

    usual = observed()
    unread = {key for key in MODE_KEYS if observed(**{key: changes[key]}) == usual}
    assert DataSettings.parse({"source": "clips", "windows": name}).unread_window_keys() == unread
