"""The tutorial from one long video to a run, with its commands as they are printed."""

import json
from pathlib import Path

import pytest

from kinoloom import scan
from kinoloom.core.files import digest_file
from kinoloom.io.media import write_video
from tests.app.test_tutorials import commands, run
from tests.support import metrics
from tests.tools.curation.hub import SMOLVLM, downloaded
from tests.tools.curation.servers import chat_server
from tests.tools.curation.stages import FPS, manifest_in, wall


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_footage(tmp_path, monkeypatch, real):
    """Without the real model, a server on loopback takes its place."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", "")
    write_video(
        "holiday.mp4", [*wall("red"), *wall("green", 1, seed=2), *wall("blue", seed=3), *wall("green", seed=1)], FPS
    )
    before, out = digest_file("holiday.mp4"), Path("holiday")
    with chat_server() as server:
        captioner = downloaded(SMOLVLM) if real else server.url
        first, *rest = ([captioner if word == SMOLVLM else word for word in each] for each in commands("footage.md"))
        run(first)
        rows = manifest_in(out)
        assert [(row["end"], row["rejected"]) for row in rows] == [(3, None), (4, "too short"), (7, None), (10, None)]
        assert "red" in rows[0]["caption"].lower() and "blue" in rows[2]["caption"].lower()
        assert (out / "review.html").exists()

        decisions = [{"start": 0, "end": 3, "caption": "My wall."}, {"start": 7, "end": 10, "rejected": True}]
        decisions = [{"video": "holiday.mp4"} | each for each in decisions]
        (out / "decisions.json").write_text(json.dumps({"decisions": decisions}))
        for words in rest:
            run(words)

    used = [clip["caption"] for clip in scan("holiday.toml")["clips"] if clip["status"] == "used"]
    assert used == ["My wall.", rows[2]["caption"]]
    assert len(metrics("runs/holiday")) == 4 and Path("runs/holiday/report.html").exists()
    assert digest_file("holiday.mp4") == before
