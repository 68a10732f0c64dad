import csv
import io
import json
from collections import Counter
from fractions import Fraction

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kinoloom.core.errors import InputError
from kinoloom.data.decode import decode
from kinoloom.data.formats.manifest.rows import list_manifest
from kinoloom.data.index.captions import with_trigger
from kinoloom.data.plan.draws import Draws, DrawSettings
from kinoloom.data.settings import DataSettings
from tests.data.formats.files import entries, image, jsonl, outcomes, video, write
from tests.io.media.clips import numbers

ROWS = [
    {"video": "clips/a.mp4", "caption": 'the café’s dog, "Rex"; at\nnight'},
    {"video": "clips/b c.mp4", "caption": "NA"},
]
LISTED = [(row["video"], f"/set/{row['video']}", row["caption"]) for row in ROWS]


def delimited(delimiter=",", names=("video", "caption")):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, lineterminator="\n").writerows([names, *(row.values() for row in ROWS)])
    return file.getvalue()


LINES = "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)
FORMS = {
    "plain.csv": delimited(),
    "semicolons.csv": "sep=;\n" + delimited(";"),
    "titled.csv": "Video\nMy clips, 2024\n\n" + delimited() + "\n,\n",
    "windows.CSV": delimited(names=("Video Path", "PROMPT")).replace("clips/", "clips\\"),
    "joined.csv": delimited() + "\nvideo,caption\n",
    "plain.tsv": delimited("\t", ("file_name", "text")),
    "plain.jsonl": f"\n{LINES}\n\n",
    "lines.json": LINES,
    "list.json": json.dumps(ROWS, ensure_ascii=False, indent=1),
    "list.jsonl": json.dumps(ROWS, indent=1),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "by_name.json": json.dumps({row["video"]: row["caption"] for row in ROWS}),
}


def read(name, content, **mapping):
    return list_manifest(f"/set/{name}", mapping, data=content.encode() if isinstance(content, str) else content)


def listed(clips):
    return [(clip.id, clip.target.location, clip.captions[0].text) for clip in clips]


@pytest.mark.parametrize("name", FORMS)
def test_every_form_reads_the_same_in_every_encoding(name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"):
        for ending in ("\n", "\r\n", "\r"):
            assert listed(read(name, FORMS[name].replace("\n", ending).encode(encoding))) == LISTED


def test_parquet_reads_the_same(tmp_path):
    rows = [row | {"controls": {"depth": depth}, "score": 1} for row, depth in zip(ROWS, ("d.mp4", None), strict=True)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "m.parquet")
    data = (tmp_path / "m.parquet").read_bytes()
    clips = read("m.parquet", data)
    assert listed(clips) == LISTED
    assert [[each.name for each in clip.having("control")] for clip in clips] == [["depth"], []]
    with pytest.raises(InputError, match="not a whole Parquet file"):
        read("m.parquet", data[:-20])


def test_other_column_names_can_be_mapped(capsys):
    assert listed(read("m.csv", delimited(names=("shot", "story")), video="Shot", caption="story")) == LISTED
    assert read("m.csv", delimited(names=("video", "story")))[0].captions == ()
    assert "'story'" in capsys.readouterr().err
    with pytest.raises(InputError, match="no column 'tale'"):
        read("m.csv", delimited(), caption="tale")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("m.csv", "video,text,prompt\na.mp4,x,y", "both 'text' and 'prompt'"),
        ("m.csv", "video,caption,caption\na.mp4,x,y", "two columns called 'caption'"),
        ("m.csv", "a.mp4,a dog", "no header"),
        ("m.csv", b"video,caption\na.mp4,\x81 \x8d \x90", "line 2 is neither Unicode nor cp1252"),
        ("m.jsonl", '{"shot": "a.mp4"}', "no column of files"),
        ("m.json", '{"train": [{"video": "a"}], "test": [{"video": "b"}]}', "several lists"),
        ("m.json", '[{"video": "a.mp4"}', "not valid JSON"),
        ("m.json", "[" * 33 + "]" * 33, "32 levels"),
    ],
)
def test_an_ambiguous_file_is_refused_with_the_cause(name, content, cause):
    with pytest.raises(InputError, match=cause):
        read(name, content)


@pytest.mark.parametrize(
    ("name", "row", "cause"),
    [
        ("m.csv", "b.mp4,a dog, running,1", "has 4 cells"),
        ("m.csv", 'b.mp4,"never closed', "quote"),
        ("m.csv", 'b.mp4,x,"1,234"', "thousands or decimals"),
        ("m.csv", ",only a caption", "names no video"),
        ("m.jsonl", '{"video": "b.mp4", "capt', "not valid JSON"),
        ("m.jsonl", r'{"video": "clips\dog.mp4"}', "backslash"),
        ("m.jsonl", r'{"video": "clips\new.mp4"}', "backslash"),
        ("m.jsonl", '{"video": "b.mp4", "caption": "x", "caption": "y"}', "twice"),
        ("m.jsonl", '{"video": "b.mp4", "start": 3, "end": 2}', "after its start"),
        ("m.jsonl", '{"video": "b.mp4", "key_frames": ["k.png"]}', '"time"'),
        ("m.jsonl", '{"video": "b.mp4", "caption": [{"text": "x", "weight": -1}]}', "weight"),
        pytest.param("m.jsonl", json.dumps({"video": "b.mp4", "caption": "x" * 70_000}), "65,536 bytes", id="long"),
        pytest.param("m.jsonl", "[" * 100_000, "32 levels", id="nested"),
    ],
)
def test_a_bad_row_is_rejected_by_line_and_shifts_no_caption(name, row, cause):
    around = {
        "m.csv": ("video,caption,start\na.mp4,first", 'c.mp4,last 5"'),
        "m.jsonl": ('\n{"video": "a.mp4", "caption": "first"}', r'{"video": "c.mp4", "caption": "last 5\""}'),
    }
    first, bad, last = read(name, f"\n{row}\n".join(around[name]))
    assert f"{name} line 3 " in bad.reason
    assert cause in bad.reason
    assert listed([first, last]) == [("a.mp4", "/set/a.mp4", "first"), ("c.mp4", "/set/c.mp4", 'last 5"')]


def test_cells_hold_times_lists_and_quotations_as_people_write_them():
    text = (
        "video;start;end;references;caption\n"
        'a.mp4;1,5;0:01:02.25;r.png|s.png;"Hello" she said\n'
        "b.mp4;;1:30;['r.png'];['one', 'two']\n"
        'c.mp4;;;;[intro] {"scene": 1}\n'
    )
    a, b, c = read("m.csv", text)
    assert [(clip.start, clip.end) for clip in (a, b, c)] == [(Fraction(3, 2), Fraction(249, 4)), (0, 90), (0, None)]
    assert [len(clip.having("reference")) for clip in (a, b, c)] == [2, 1, 0]
    assert [[each.text for each in clip.captions] for clip in (a, b, c)] == [
        ['"Hello" she said'],
        ["one", "two"],
        ['[intro] {"scene": 1}'],
    ]


def test_ids_are_unique_and_stay_when_rows_are_added():
    rows = ["a.mp4,,", "a.mp4,,", "a.mp4,2,", "b.mp4,,mine", "c.mp4,,a.mp4#2"]
    ids = [clip.id for clip in read("m.csv", "\n".join(["video,start,id", *rows]))]
    assert ids == ["a.mp4", "a.mp4#2", "a.mp4@2-", "mine", "a.mp4#2#2"]
    assert [clip.id for clip in read("m.csv", "\n".join(["video,start,id", "new.mp4,,", *rows]))][1:] == ids


def test_paths_from_a_windows_drive_and_text_files_beside_the_clips_are_found(root, scan):
    video(root / "clips/a.mp4", "beside")
    assert list(outcomes(scan(write(root / "m.csv", "video\nD:\\sets\\clips\\a.mp4"))).values()) == ["beside"]


def examples(corpus, count):
    draws = Draws(corpus, DrawSettings(caption_dropout=0), 0)
    return [draws.at(step, 0).example for step in range(1, count + 1)]


def test_start_end_mask_and_key_frames_reach_the_pixels(root, corpus):
    video(root / "a.mp4", frames=48)
    image(root / "mask.png", number=511)
    image(root / "key.png", number=300)
    row = {"video": "a.mp4", "caption": "x", "start": 0.5, "end": 1.0, "mask": "mask.png"}
    manifest = jsonl(root / "m.jsonl", row | {"key_frames": [{"image": "key.png", "time": 0.5 + 8 / 24}]})
    [example] = examples(corpus(manifest, frames=[9], resolution=[144, 64], tasks={"key_frames_to_v": 1}), 1)
    [condition] = example.spec.conditions
    target, mask, key = decode([*example.targets, *example.masks, *condition.slices])
    assert numbers(target) == list(range(12, 21))
    assert numbers(mask) == [511] * 9
    assert (condition.at, numbers(key)) == (2, [300])


def test_captions_are_drawn_by_weight_with_the_trigger_and_the_default(root, corpus):
    video(root / "a.mp4")
    captions = [{"text": "often", "weight": 3}, "ohwx seldom", {"text": "never", "weight": 0}]
    manifest = jsonl(root / "m.jsonl", {"video": "a.mp4", "caption": captions}, {"video": "a.mp4"})
    found = corpus(manifest, windows="head", trigger="ohwx", default_caption="a clip")
    drawn = Counter(example.spec.captions[0] for example in examples(found, 400))
    assert drawn.keys() == {"ohwx, often", "ohwx seldom", "ohwx, a clip"}
    assert drawn["ohwx, a clip"] == 200
    assert drawn["ohwx, often"] == pytest.approx(150, abs=20)


def test_a_trigger_inside_another_word_does_not_count():
    settings = DataSettings.parse({"source": "clips", "trigger": "cat"})
    assert [with_trigger(text, settings) for text in ("a location", "a cat's", "一只cat在")] == [
        "cat, a location",
        "a cat's",
        "一只cat在",
    ]


def test_the_held_out_split_follows_content(root, corpus):
    rows = [{"image": image(root / f"{n}.png", number=n).name, "caption": "x"} for n in range(24)]

    def held(found):
        return {name for name, entry in entries(found.sources[0]).items() if entry["held_out"]}

    before = held(corpus(jsonl(root / "m.jsonl", *rows[:12]), held_out=0.4))
    assert 0 < len(before) < 12
    again = [row | {"id": f"again {row['image']}"} for row in rows]
    found = corpus(jsonl(root / "m.jsonl", *rows[::-1], *again), held_out=0.4)
    after = held(found)
    assert after & {row["image"] for row in rows[:12]} == before
    assert all((row["image"] in after) == (f"again {row['image']}" in after) for row in rows)
    assert {example.clip for example in examples(found, 48)} == entries(found.sources[0]).keys() - after


def test_each_row_is_told_which_tasks_it_serves_and_why_not(root, scan):
    video(root / "a.mp4")
    video(root / "short.mp4", frames=6)
    image(root / "r.png")
    rows = {
        "all": {"source_video": "a.mp4", "references": ["r.png"], "controls": {"depth": "a.mp4"}},
        "lost": {"references": ["gone.png"], "control": "a.mp4"},
        "crowded": {"references": ["r.png"] * 5, "source_video": "a.mp4"},
        "uncovered": {"source_video": "short.mp4"},
        "late": {"start": 5},
    }
    manifest = jsonl(root / "m.jsonl", *({"id": key, "video": "a.mp4", "caption": "x"} | rows[key] for key in rows))
    found = entries(scan(manifest, frames=[9], tasks={"multi_imgs_to_v": 1, "v2v": 1, "control": 1}))
    step_data = [entry.get("tasks") for entry in found.values()]
    assert step_data == [["multi_imgs_to_v", "v2v", "control"], ["control"], ["v2v"], None, None]
    assert "gone.png does not exist" in found["lost"]["not_for"]["multi_imgs_to_v"]
    assert "5 references" in found["crowded"]["not_for"]["multi_imgs_to_v"]
    assert "lasts 0.25 s" in found["uncovered"]["not_for"]["v2v"]
    assert "ends at 0.50 s" in found["late"]["reason"]
