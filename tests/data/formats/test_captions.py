"""Captions as other trainers' data sets keep them."""

import json

import pytest

from kinoloom.core.errors import InputError
from kinoloom.data.corpus.accounts import orphan_captions, summary
from kinoloom.data.plan.draws import Draws, DrawSettings
from tests.data.formats.files import entries, outcomes, video, write

STYLES = {"long": "A kite moves slowly to the right.", "short": "A kite.", "medium": "A kite moves."}


def drawn(corpus):
    draws = Draws(corpus, DrawSettings(caption_dropout=0), 0)
    return {draws.at(step, 0).example.spec.captions[0] for step in range(1, 20)}


def test_cosmos_predicts_json_gives_the_first_captioners_first_style(root, corpus):
    video(root / "videos/kite.mp4")
    write(root / "captions/kite.json", json.dumps({"first": STYLES, "second": {"long": "other"}}))
    assert drawn(corpus(root)) == {STYLES["long"]}
    assert drawn(corpus(root, caption_styles={"short": 1})) == {STYLES["short"]}


def test_cosmos_json_that_is_not_understood_is_a_rejection(root, scan):
    video(root / "videos/a.mp4")
    write(root / "captions/a.json", '{"story": ["a kite"]}')
    assert outcomes(scan(root)) == {"a.mp4": ["unreadable captions"]}


def test_files_beside_a_clip_caption_it(root, scan):
    files = {
        "a.json": '{"caption": "from a key", "fps": 24}',
        "b.caption": "from a caption file",
        "c.json": '["from a list"]',
        "d.txt": "text comes first",
        "d.json": "{broken",
        "e.json": "{broken",
        "f.json": '{"camera": {"make": "Acme"}}',
        "lost.caption": "of nothing",
    }
    for name, content in files.items():
        write(root / name, content)
    for stem in "abcdef":
        video(root / f"{stem}.mp4")
    source = scan(root)
    assert list(outcomes(source).values()) == [
        *("from a key", "from a caption file", "from a list", "text comes first"),
        *(["unusable caption"], ["no caption"]),
    ]
    assert orphan_captions(source) == [str(root / "lost.caption")]
    assert "Passed over: d.json, f.json" in summary(source)


def test_one_json_file_captions_a_folder(root, corpus):
    video(root / "a.mp4")
    write(root / "captions.json", json.dumps({"a.mp4": ["one", "two"], "gone.mp4": ["three"]}))
    found = corpus(root)
    assert drawn(found) == {"one", "two"}
    assert orphan_captions(found.sources[0]) == [str(root / "gone.mp4")]


@pytest.mark.parametrize("files", ["videos/b.mp4\nvideos/a.mp4\n", "\ufeffvideos\\b.mp4\r\n\r\n./videos/a.mp4 "])
def test_each_line_of_prompts_captions_the_same_line_of_videos(root, scan, files):
    video(root / "videos/a.mp4"), video(root / "videos/b.mp4")
    write(root / "videos.txt", files)
    write(root / "prompts.txt", "a kite climbs\na boat drifts\n")
    assert outcomes(scan(root)) == {"videos/a.mp4": "a boat drifts", "videos/b.mp4": "a kite climbs"}
    write(root / "prompts.txt", "one\ntwo\nthree\nfour")
    assert "prompts.txt has 4 lines and" in entries(scan(root))["videos/a.mp4"]["reason"]


def test_the_trigger_takes_the_place_of_its_placeholder(root, corpus, scan):
    video(root / "a.mp4", "[trigger] opens a door")
    assert drawn(corpus(root, trigger="zephyr")) == {"zephyr opens a door"}
    assert drawn(corpus(root, trigger="zephyr", edition=1)) == {"zephyr, [trigger] opens a door"}
    assert "[trigger] is left in 1 clip" in summary(scan(root))


@pytest.mark.parametrize(
    ("layout", "keys", "given"),
    [
        ("{}", {"trigger": "zephyr"}, "zephyr"),
        ("{}", {"default_caption": "a clip"}, "a clip"),
        ("videos/{}", {}, "a video"),
        ("videos/{}", {"default_caption": "a clip", "trigger": "zephyr"}, "zephyr, a clip"),
    ],
)
def test_the_summary_counts_default_captions(root, scan, layout, keys, given):
    for name, caption in (("a.mp4", "a video of its own"), ("b.mp4", None), ("c.mp4", " ")):
        video(root / layout.format(name), caption)
    (root / "metas").mkdir()
    assert f'Default caption: 2 clips with none, given "{given}": b.mp4, c.mp4' in summary(scan(root, **keys))


def test_the_summary_shows_text_that_was_not_unicode_and_a_key_corrects_it(root, scan):
    video(root / "a.mp4", "ダンス, 1girl".encode("cp932"))
    video(root / "b.mp4", "a café")
    text = summary(scan(root))
    assert 'Not Unicode: 1 file; if any is misread, set `encoding`\n    a.txt as cp932: "ダンス, 1girl"' in text
    write(root / "a.txt", "кот, solo".encode("cp1251"))
    assert "a.txt" in summary(scan(root))
    assert outcomes(scan(root, encoding="windows-1251")) == {"a.mp4": "кот, solo", "b.mp4": "a café"}
    manifest = write(root / "rows.csv", "video,caption\nb.mp4,кот".encode("cp1251"))
    assert outcomes(scan(manifest, encoding="cp1251")) == {"b.mp4": "кот"}
    with pytest.raises(ValueError, match="should name a code page"):
        scan(root, encoding="russian")


def test_a_windows_path_in_a_musubi_config_gets_the_advice_on_backslashes(root, scan):
    config = write(root / "dataset.toml", '[[datasets]]\nvideo_directory = "D:\\train\\new"\n')
    with pytest.raises(InputError, match="for each backslash"):
        scan(config)
