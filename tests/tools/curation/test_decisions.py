"""Decisions, from a file or from edits of the manifest, across runs of `curate`."""

import json
import shutil
from dataclasses import replace

import pytest

from kinoloom import InputError, curate
from kinoloom.tools.curation.decisions import Decisions
from kinoloom.tools.curation.store import Store
from tests.tools.curation.servers import chat_server, completion
from tests.tools.curation.stages import manifest_in, rewrite, row_of, write_walls


def decide(out, *decisions, name="decisions.json"):
    out.mkdir(exist_ok=True)
    (out / name).write_text(json.dumps({"format": 1, "decisions": decisions}))


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Curates a video of a red, a green and a blue shot, and a short one, and gives each row's caption and verdict."""
    monkeypatch.setenv("OPENAI_API_KEY", "")
    write_walls(tmp_path / "source/a.mp4", "red", "green", "blue")
    write_walls(tmp_path / "source/short.mp4", "blue", seconds=1)
    with chat_server() as server:

        def run(**flags):
            curate(tmp_path / "source", out=run.out, captioner=server.url, **flags)
            return [(row["caption"], row["rejected"]) for row in manifest_in(run.out)]

        run.out, run.server = tmp_path / "out", server
        yield run


def test_edits_of_the_manifest_outlast_another_captioner(project):
    assert project() == [("A red wall.", None), ("A green wall.", None), ("A blue wall.", None), ("", "too short")]
    red, green, _, short = manifest_in(project.out)
    rewrite(project.out, [red | {"caption": "Mine."}, green | {"rejected": "ugly"}, short | {"rejected": None}])
    project.server.answer = lambda body: completion("New.")
    for instruction in ("Again.", "And again."):
        found = project(instruction=instruction)
        assert found == [("Mine.", None), ("A green wall.", "by hand"), ("A blue wall.", "by hand"), ("New.", None)]
    assert "captioner" not in manifest_in(project.out)[0]

    rewrite(project.out, [row | {"caption": ""} if row["id"] == red["id"] else row for row in manifest_in(project.out)])
    assert project()[0] == ("A red wall.", None)


@pytest.mark.parametrize("typed", ["trip/cafe\u0301.mp4", "trip\\caf\u00e9.mp4"])
def test_a_decision_finds_its_video_as_another_system_spells_it(tmp_path, typed):
    row = replace(row_of(write_walls(tmp_path / "a.mp4", "red", seconds=1)), source_id="trip/caf\u00e9.mp4")
    decide(tmp_path, {"video": typed, "rejected": True})
    assert Decisions(tmp_path, Store(tmp_path / ".work")).apply([row])[0].rejected == "by hand"


def test_an_edit_made_while_curate_runs_is_kept(project):
    project()
    rows = manifest_in(project.out)

    def answer(body):
        rewrite(project.out, [rows[0] | {"caption": "Mine."}, *rows[1:]])
        return completion("New.")

    project.server.answer = answer
    assert [text for text, _ in project(instruction="Again.", concurrency=1)] == ["Mine.", "New.", "New.", ""]


def test_a_broken_edit_stops_the_run_and_stays_in_the_file(project):
    project()
    broken = (project.out / "clips.jsonl").read_text().replace("A red wall.", 'A "red" wall.')
    (project.out / "clips.jsonl").write_text(broken)
    with pytest.raises(InputError, match=r"clips\.jsonl line 1 is not valid JSON"):
        project()
    assert (project.out / "clips.jsonl").read_text() == broken

    shutil.rmtree(project.out / ".work")
    project()
    assert [file.read_text() for file in project.out.glob("*.bak")] == [broken]


def test_decisions_follow_a_renamed_file_but_not_another_of_its_name(project, tmp_path, capsys):
    digest = row_of(tmp_path / "source/a.mp4").stream.digest
    decide(project.out, {"video": "a.mp4", "digest": digest, "start": 3, "end": 6, "rejected": True})
    (tmp_path / "source/a.mp4").rename(tmp_path / "source/b.mp4")
    write_walls(tmp_path / "source/a.mp4", "green", "red", seconds=4)
    project()
    assert [row["id"] for row in manifest_in(project.out) if row["rejected"] == "by hand"] == ["b.mp4@3-6"]
    (tmp_path / "source/b.mp4").unlink()
    project()
    assert "No row fits 1 decision, such as one on a.mp4" in capsys.readouterr().err


def test_decisions_fit_rows_that_were_cut_otherwise_and_the_latest_holds(tmp_path):
    clip = write_walls(tmp_path / "a.mp4", "red", seconds=12)

    def decided(*spans):
        rows = Decisions(tmp_path, Store(tmp_path / ".work")).apply([row_of(clip, *span) for span in spans])
        return [(row.captions[0].text if row.captions else "", row.rejected) for row in rows]

    first, second = {"video": "a.mp4", "start": 0, "end": 4}, {"video": "a.mp4", "start": 4, "end": 8}
    decide(tmp_path, first | {"caption": "Mine.", "at": 5}, second | {"rejected": True, "at": 5})
    assert decided((0, 2), (2, "4.1"), ("4.1", "7.9"), ("7.9", 12)) == [("Mine.", "")] * 2 + [("", "by hand"), ("", "")]
    assert decided((0, 12)) == [("", "by hand")]

    later = first | {"caption": "Older.", "at": 4}, second | {"rejected": False, "at": 6}
    decide(tmp_path, *later, name="decisions (1).json")
    assert decided((0, 4), (4, 8)) == [("Mine.", ""), ("", "")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[]", 'has no list under "decisions"'),
        ('{"decisions": [', "is not valid JSON"),
        ('{"format": 2, "decisions": []}', "upgrade Kinoloom"),
        ('{"decisions": [{"video": "a.mp4", "reject": true}]}', "`reject` in decision 1 of"),
        ('{"decisions": [{"video": "a.mp4", "caption": [{"text": []}]}]}', "`caption` in decision 1 of"),
    ],
)
def test_a_wrong_file_is_named_with_its_fault(tmp_path, text, message):
    (tmp_path / "decisions.json").write_text(text)
    with pytest.raises(InputError, match=message):
        Decisions(tmp_path, Store(tmp_path / ".work"))
