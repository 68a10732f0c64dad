import gc
import json
from fractions import Fraction
from itertools import pairwise

import av
import cv2
import numpy as np
import pytest

import kinoloom
from benchmarks.curation import encode
from benchmarks.splicing import blend
from kinoloom import InputError
from kinoloom.core.files import digest_file
from kinoloom.core.parts import JobPart
from kinoloom.data.index.scanner import isolation
from kinoloom.tools.curation import measuring
from kinoloom.tools.curation.captioning.stage import Captioning
from kinoloom.tools.curation.pipeline import Curation
from tests.tools.curation.footage import curated, rows_in, shot, spans
from tests.tools.curation.stages import row_of


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("footage")
    going, coming, black = shot(1, 70), shot(2, 70), [np.zeros((72, 128, 3), np.uint8)] * 20
    dissolve = going[:60] + blend(going[60:], coming[:10]) + coming[10:]
    encode(folder / "film.mp4", shot(0, 55) + dissolve + black + shot(3, 20) + shot(4, 1) * 55)
    encode(folder / "long.mp4", shot(5, 155))
    encode(folder / "small.mp4", [each[::2, ::2] for each in shot(5, 155)])
    (folder / "broken.mp4").write_bytes(b"not a video")
    return folder


@pytest.fixture(scope="module")
def whole(library, tmp_path_factory):
    """The manifest of one job."""
    return kinoloom.curate(library, out=tmp_path_factory.mktemp("out"), captioner="none", max_seconds=3)["manifest"]


def of(rows, name):
    return [row for row in rows if row["id"].startswith(name)]


def test_every_second_is_in_one_row_that_is_kept_or_has_a_reason(whole):
    film = of(rows_in(whole), "film")
    assert [row["rejected"] for row in film] == [None, None, "dissolve", None, "black", "too short", "frozen"]
    assert [first for first, *_ in spans(film)][:2] + [first for first, *_ in spans(film)][4:] == [0, 55, 185, 205, 225]
    assert (film[0]["start"], film[-1]["end"]) == (0, 280 / 25)
    assert all(a["end"] == b["start"] for a, b in pairwise(film))
    assert all(row["detail"] for row in rows_in(whole) if row["rejected"])


def test_a_long_shot_is_divided_equally_and_its_copy_goes_whole(whole):
    assert spans(of(rows_in(whole), "long")) == [(0, 52, None), (52, 103, None), (103, 155, None)]
    assert [row["duplicate_of"] for row in of(rows_in(whole), "small")] == [
        row["id"] for row in of(rows_in(whole), "long")
    ]


def test_an_unreadable_file_is_listed_and_the_rest_go_on(whole):
    [row] = of(rows_in(whole), "broken")
    assert row["rejected"] == "unreadable" and "broken.mp4" in row["detail"]


def test_damage_in_mid_file_loses_only_what_follows(tmp_path):
    path = encode(tmp_path / "a.mp4", shot(0, 150))
    with av.open(path) as file:
        packet = list(file.demux(video=0))[100]
    content = bytearray(path.read_bytes())
    content[packet.pos : packet.pos + packet.size] = b"\xff" * packet.size
    path.write_bytes(content)
    (first, good, kept), (bad, last, reason) = spans(curated(path, tmp_path / "out"))
    assert (first, kept, last, reason) == (0, None, 150, "damaged") and 85 <= good == bad <= 103


def test_parts_give_the_manifest_of_one_job(library, whole, tmp_path_factory):
    out = tmp_path_factory.mktemp("out")
    results = [kinoloom.curate(library, out=out, captioner="none", max_seconds=3, part=f"{n}/3") for n in (2, 3, 1)]
    assert [(each["parts_left"], bool(each["manifest"])) for each in results] == [(2, False), (1, False), (0, True)]
    assert digest_file(results[-1]["manifest"]) == digest_file(whole)


def test_parts_done_with_another_instruction_do_not_count_as_done(tmp_path):
    footage = [row_of(encode(tmp_path / "a.mp4", shot(0, 5))).reject("too short")]

    def parts_left(part, instruction):
        stage = Captioning("model", None, 1, ["short"], instruction, "", 1)
        return Curation(tmp_path / "out", [stage]).do_part(footage, JobPart.parse(part))

    assert [parts_left("1/2", "Who?"), parts_left("2/2", "Who?"), parts_left("1/2", "Where?")] == [1, 0, 1]


def test_chunks_give_the_same_cuts_and_only_lost_ones_are_decoded_again(library, whole, tmp_path, monkeypatch):
    monkeypatch.setattr(measuring, "_CHUNK_FRAMES", 60)  # one border falls in the dissolve
    source = library / "film.mp4"
    rows = curated(source, tmp_path, max_seconds=3)
    assert spans(rows) == spans(of(rows_in(whole), "film"))

    lost, torn, *others = sorted(tmp_path.glob(".work/tracks/*/*.npz"))
    lost.unlink()
    torn.write_bytes(torn.read_bytes()[:500])
    written = [each.stat().st_mtime_ns for each in others]
    assert curated(source, tmp_path, max_seconds=3) == rows
    assert len(curated(source, tmp_path, min_seconds=0.5, max_seconds=1)) > len(rows)
    assert len(others) == 3 and [each.stat().st_mtime_ns for each in others] == written


def test_added_footage_costs_only_itself(tmp_path):
    def measured():
        return {each: each.stat().st_mtime_ns for each in tmp_path.glob("out/.work/tracks/*/*.npz")}

    (source := tmp_path / "footage").mkdir()
    encode(source / "b.mp4", shot(0))
    [old], before = curated(source, tmp_path / "out"), measured()
    encode(source / "a.mp4", shot(1))
    new, kept = curated(source, tmp_path / "out")
    assert kept == old and new["id"].startswith("a") and not new["rejected"]
    assert before.items() < measured().items() and (len(before), len(measured())) == (1, 2)


def test_the_filter_graphs_of_long_chunks_do_not_pile_up(library, tmp_path, monkeypatch):
    measure_chunk = measuring._measure_chunk

    def counting(store, task):
        gc.disable()  # in the worker
        fault = measure_chunk(store, task)
        (tmp_path / f"{task[1].key}.count").write_text(str(sum(type(x) is av.filter.Graph for x in gc.get_objects())))
        return fault

    monkeypatch.setattr(measuring, "_CHUNK_FRAMES", 60)
    monkeypatch.setattr(measuring, "_LONG_FRAMES", 30)
    monkeypatch.setattr(measuring, "_measure_chunk", counting)
    monkeypatch.setattr(isolation, "cores", lambda: 1)
    curated(library / "long.mp4", tmp_path / "out")
    first, *later = (int(each.read_text()) for each in tmp_path.glob("*.count"))
    assert first and later == [first, first]


def test_a_cut_in_variable_rate_video_is_at_its_frames_own_time(tmp_path):
    ticks = np.cumsum([0, *[20, 70, 33] * 40])
    with av.open(tmp_path / "a.mp4", "w") as file:
        stream = file.add_stream("libx264", width=128, height=72, time_base=Fraction(1, 1000))
        for tick, pixels in zip(ticks, shot(0, 61) + shot(1, 60), strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = int(tick), Fraction(1, 1000)
            file.mux(stream.encode(frame))
        file.mux(stream.encode(None))
    assert [row["start"] for row in curated(tmp_path / "a.mp4", tmp_path / "out")] == [0, ticks[61] / 1000]


def test_bars_become_the_crop_of_their_own_shot_and_a_dark_surround_does_not(tmp_path):
    def boxed(frames, down, across):
        inside = (cv2.resize(each, (256 - 2 * across, 144 - 2 * down)) for each in frames)
        return [np.pad(each, ((down, down), (across, across), (0, 0))) for each in inside]

    spot = cv2.circle(np.zeros((144, 256, 3), np.uint8), (128, 72), 40, (1, 1, 1), -1)
    lit = [each * spot for each in boxed(shot(6, 30), 0, 0)]
    (tmp_path / "in").mkdir()
    encode(tmp_path / "in/a.mp4", boxed(shot(1, 30), 18, 0) + boxed(shot(2, 30), 0, 32) + boxed(shot(3, 30), 0, 0))
    encode(tmp_path / "in/b.mp4", lit)
    crops = [row.get("crop") for row in curated(tmp_path / "in", tmp_path / "out", min_seconds=1)]
    assert crops == [[0, 18, 256, 108], [32, 0, 192, 144], None, None]


def test_scores_measure_what_they_name(tmp_path):
    photo = cv2.resize(shot(1, 1)[0], (256, 72))
    sliding = [photo[:, at : at + 128] for at in range(50)]
    forms = {
        "plain": sliding,
        "blurred": [cv2.GaussianBlur(each, (0, 0), 1.5) for each in sliding],
        "bright": [cv2.add(each, (150,) * 3) for each in sliding],
        "stuck": sliding[:25] + sliding[25:26] * 25,
    }
    (tmp_path / "in").mkdir()
    for name, frames in forms.items():
        encode(tmp_path / f"in/{name}.mp4", frames, crf=16)
    scores = {row["id"][:-4]: row["scores"] for row in curated(tmp_path / "in", tmp_path / "out")}
    assert scores["plain"]["motion"] == pytest.approx(25 / 128, rel=0.1)  # a pixel in each frame
    luma = np.mean([cv2.cvtColor(each, cv2.COLOR_RGB2GRAY) for each in sliding]) / 255
    assert scores["plain"]["brightness"] == pytest.approx(luma, abs=0.02)
    assert scores["blurred"]["sharpness"] < scores["plain"]["sharpness"] / 1.5
    for name in ("plain", "bright"):
        stored = kinoloom.read_video(tmp_path / f"in/{name}.mp4")  # encoding takes some whites below the level
        white = np.mean([cv2.cvtColor(each, cv2.COLOR_RGB2GRAY) >= 250 for each in stored])
        assert scores[name]["clipped"] == pytest.approx(white, abs=0.05)
    assert (scores["plain"]["frozen"], scores["stuck"]["frozen"]) == (0, pytest.approx(0.5, abs=0.05))


def test_no_cut_keeps_a_file_whole_and_records_its_black_and_frozen_shares(library, tmp_path):
    [row] = curated(library / "film.mp4", tmp_path, no_cut=True)
    assert (row["id"], row["rejected"]) == ("film.mp4", None)
    assert row["scores"]["black"] == pytest.approx(20 / 280, abs=0.01)
    assert row["scores"]["frozen"] == pytest.approx(75 / 280, abs=0.03)


def test_a_manifests_spans_captions_and_files_survive_curating_and_so_do_shards(library, tmp_path):
    film, other = (str(library / name) for name in ("film.mp4", "long.mp4"))
    row = {"video": film, "start": 0.2, "end": 4.4, "caption": "Mine.", "controls": {"depth": film}, "audio": other}
    (tmp_path / "list.jsonl").write_text(json.dumps(row))
    rows = curated(tmp_path / "list.jsonl", tmp_path / "a")
    assert spans(rows) == [(5, 55, None), (55, 110, None)]
    for each in rows:
        files = [str((tmp_path / "a" / path).resolve()) for path in (each["controls"]["depth"], each["audio"])]
        assert (each["caption"], files) == ("Mine.", [film, other])

    packed = curated(kinoloom.pack(tmp_path / "list.jsonl", tmp_path / "shards"), tmp_path / "b")
    assert spans(packed) == spans(rows) and digest_file(tmp_path / "b" / packed[0]["video"]) == digest_file(film)


def test_scan_warns_on_request_of_windows_that_cross_a_cut(library, whole, tmp_path, capsys):
    def scanned(source, **options):
        data = {"source": str(source), "frames": [49], "fps": 25, "resolution": [64, 32], "default_caption": "a"}
        recipe = {"model": {"family": "nano"}, "data": [data], "cache": {"path": str(tmp_path)}}
        return kinoloom.scan(recipe | {"output": str(tmp_path / "run")}, **options)

    assert "cuts" not in scanned(library)
    assert [each["id"] for each in kinoloom.scan(library, cuts=True)["cuts"]] == ["film.mp4"]
    [film] = scanned(library, cuts=True)["cuts"]
    # Of the windows from frames 0, 49, 98, 147 and 196, only the first is all of one shot.
    assert (film["id"], film["windows"], film["seconds"][0]) == ("film.mp4", 4, 2.2)
    assert "4 windows" in capsys.readouterr().err
    assert scanned(whole, cuts=True)["cuts"] == []


def test_a_set_cut_from_one_video_says_why_it_cannot_be_held_out(library, tmp_path, capsys):
    manifest = kinoloom.curate(library / "film.mp4", out=tmp_path / "set", captioner="none")["manifest"]

    def recipe(held_out):
        data = {"source": manifest, "frames": [9], "resolution": [64, 32], "default_caption": "a", "held_out": held_out}
        return {"model": {"family": "nano"}, "data": [data], "cache": {"path": str(tmp_path)}, "output": str(tmp_path)}

    kinoloom.scan(recipe(1e-9))
    assert "held_out has no effect, as all its clips are of one video" in " ".join(capsys.readouterr().err.split())
    with pytest.raises(InputError, match="is held out, as all its clips are of one video"):
        kinoloom.plan(recipe(1 - 1e-9))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"part": "0/2"}, "from 1 to N"),
        ({"min_seconds": -1}, "0 or more"),
        ({"max_seconds": 1}, "at least 2"),
        ({"no_cut": True, "max_seconds": 5}, "leave out one"),
    ],
)
def test_bad_options_are_refused(library, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        curated(library, tmp_path, **options)


def test_the_source_is_never_written_to(library, whole):
    with pytest.raises(InputError, match="inside the source"):
        curated(library, library / "out")
    with pytest.raises(InputError, match="would be replaced"):
        curated(whole, whole.removesuffix("clips.jsonl"))
    assert len(list(library.iterdir())) == 4
