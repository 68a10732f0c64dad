from unittest.mock import Mock

import cv2
import numpy as np
import pytest
from PIL import Image

from benchmarks.curation import encode, footage
from kinoloom.tools.curation import clipping
from kinoloom.tools.curation.duplicates import choosing
from kinoloom.tools.curation.duplicates.hashing import candidate_pairs
from tests.tools.curation.footage import curated, shot


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


def verdicts(rows):
    return {row["id"].partition(".")[0]: row.get("duplicate_of", row["rejected"]) for row in rows}


def test_the_best_copy_is_kept_and_all_are_of_one_group(folder, tmp_path):
    frames = shot(0, 90)
    encode(folder / "blurred.mp4", [cv2.GaussianBlur(each, (0, 0), 1) for each in frames])
    encode(folder / "coarse.mp4", frames, crf=33)
    encode(folder / "original.mp4", frames, crf=14)
    encode(folder / "other.mp4", shot(1))
    encode(folder / "small.mp4", [cv2.resize(each, (80, 46), interpolation=cv2.INTER_AREA) for each in frames])
    encode(folder / "trimmed.mp4", frames[23:80], crf=10)
    (folder / "coarse.txt").write_text("An astronaut.")
    rows = curated(folder, tmp_path / "out")
    copies = dict.fromkeys(("blurred", "coarse", "small", "trimmed"), "original.mp4")
    assert verdicts(rows) == copies | {"original": None, "other": None}
    assert len({row["split_group"] for row in rows}) == 2
    assert [row["caption"] for row in rows if not row["rejected"]] == ["An astronaut.", ""]


def test_distinct_shots_of_a_fixed_camera_are_kept(folder, tmp_path):
    for path in range(3):
        encode(folder / f"{path}.mp4", shot(0, path=path, speed=0))
    assert verdicts(curated(folder, tmp_path / "out")) == {"0": None, "1": None, "2": None}


def test_real_footage_is_preferred_to_its_distorted_copy(folder, tmp_path):
    for name in ("carphone_distorted", "carphone_pristine"):
        (folder / f"{name}.mp4").write_bytes(footage(name).read_bytes())
    rows = curated(folder, tmp_path / "out")
    assert verdicts(rows) == {"carphone_distorted": "carphone_pristine.mp4", "carphone_pristine": None}


def test_shots_that_only_overlap_are_both_kept_and_held_out_together(folder, tmp_path):
    frames = shot(0, 140)
    encode(folder / "early.mp4", frames[:100])
    encode(folder / "late.mp4", frames[40:])
    early, late = curated(folder, tmp_path / "out")
    assert (early["rejected"], late["rejected"], early["split_group"]) == (None, None, late["split_group"])


def test_shared_opening_titles_do_not_tie_episodes_together(folder, tmp_path):
    encode(folder / "1.mp4", shot(0, 51) + shot(1, 70))
    encode(folder / "2.mp4", shot(0, 51) + shot(2, 70))
    rows = curated(folder, tmp_path / "out")
    assert [row["rejected"] for row in rows].count("duplicate") == 1
    assert rows[0]["split_group"] != rows[2]["split_group"]


def test_many_copies_cost_one_comparison_each_and_no_video_is_loaded_twice(folder, tmp_path, monkeypatch):
    for number in range(7):
        encode(folder / f"{number}.mp4", shot(0), crf=14 + number)
    monkeypatch.setattr(clipping, "tracks_of", loads := Mock(wraps=clipping.tracks_of))
    monkeypatch.setattr(choosing, "shared_frames", comparisons := Mock(wraps=choosing.shared_frames))
    assert [row["rejected"] for row in curated(folder, tmp_path / "out")].count("duplicate") == 6
    assert (loads.call_count, comparisons.call_count) == (7, 6)


def test_a_smaller_copy_of_a_still_is_rejected(folder, tmp_path):
    Image.fromarray(shot(0, 1)[0]).resize((96, 54)).save(folder / "a.jpg")
    Image.fromarray(shot(0, 1)[0]).save(folder / "b.png")
    Image.fromarray(shot(1, 1)[0]).save(folder / "c.png")
    Image.new("RGB", (64, 64)).save(folder / "d.png")
    assert verdicts(curated(folder, tmp_path / "out")) == {"a": "b.png", "b": None, "c": None, "d": "black"}


def test_pairs_stay_few_when_all_shots_look_alike_and_a_rare_hash_is_still_followed():
    hashes = [np.array([1, 2, 1000 + each], np.uint32) for each in range(5000)]
    hashes[4000] = hashes[17]
    pairs = candidate_pairs(hashes)
    assert [17, 4000] in pairs.tolist() and len(pairs) <= 8 * len(hashes)
