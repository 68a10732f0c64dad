"""Captions from a server on loopback, and from miniatures of transformers' models."""

from collections import Counter
from threading import Barrier

import numpy as np
import pytest

from kinoloom import InputError, curate
from kinoloom.app.cli import main
from kinoloom.core.errors import OutageError, UnusableError
from kinoloom.io.media import write_image, write_video
from kinoloom.tools.curation.captioning import server as client
from kinoloom.tools.curation.captioning.questions import Answer, Question, caption_in
from kinoloom.tools.curation.frames import sample_frames
from tests.data.plan.test_order import draws_of
from tests.io.media.clips import numbered_clip, numbers
from tests.tools.curation.servers import chat_server, colour_of, completion, describe, frames_in, question_in
from tests.tools.curation.stages import manifest_in, row_of, wall, write_walls


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "")
    monkeypatch.setattr(client, "_RETRY", client._RETRY.new(backoff_factor=0))
    with chat_server() as server:
        yield server


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    write_walls(folder / "blue.mp4", "blue")
    write_walls(folder / "own.mp4", "red").with_suffix(".txt").write_text("My own words.")
    write_image(folder / "green.png", wall("green")[0])
    return folder


def captions(out):
    return {row["id"]: (row["caption"], row.get("captioner")) for row in manifest_in(out)}


def test_clips_and_stills_are_captioned_once_and_the_owners_captions_stay(source, server, tmp_path):
    expected = {
        "blue.mp4": ("A blue wall.", "painter"),
        "green.png": ("A green wall.", "painter"),
        "own.mp4": ("My own words.", None),
    }
    for captioner in (server.url, server.url.removesuffix("/v1"), f"{server.url}/chat/completions", "none"):
        curate(source, out=tmp_path, captioner=captioner)
        assert captions(tmp_path) == expected
    asked = {len(frames_in(body)): question_in(body) for body in server.asked}
    assert len(server.asked) == 2 and "video" in asked[6] and "video" not in asked[1]


def test_another_trigger_asks_nothing_and_another_instruction_asks_again(source, server, tmp_path):
    curate(source, out=tmp_path, captioner=server.url)
    curate(source, out=tmp_path, captioner=server.url, trigger="ohwx")
    assert len(server.asked) == 2 and captions(tmp_path)["blue.mp4"][0] == "ohwx, A blue wall."

    server.answer = lambda body: completion("Here ohwx stands.")
    curate(source, out=tmp_path, captioner=server.url, trigger="ohwx", instruction="Call it [trigger].")
    assert question_in(server.asked[-1]).startswith("Call it ohwx. ")
    assert [text for text, _ in captions(tmp_path).values()] == ["Here ohwx stands."] * 2 + ["My own words."]


def test_lengths_become_styles_that_a_recipe_weighs(source, server, tmp_path):
    server.answer = lambda body: completion("Brief." if "short" in question_in(body) else "At some length.")
    main(f"curate {source} --out {tmp_path} --captioner {server.url} --length short --length long".split())
    data = {"source": str(tmp_path / "clips.jsonl"), "caption_styles": {"short": 1, "long": 0}}
    draws = draws_of(tmp_path, data, caption_dropout=0)
    assert {draws.at(step, 0).example.spec.captions[0] for step in range(1, 30)} == {"Brief.", "My own words."}


@pytest.mark.parametrize(
    ("answer", "fault"),
    [
        (completion(" \n"), "empty"),
        (completion(None), "empty"),
        (completion("A blue wall that", "length"), "truncated"),
        (completion("I'm sorry, but I can't help with that."), "refused"),
        (completion(None, refusal="No."), "refused"),
        (completion("A wall", "content_filter"), "refused"),
        ((400, {"error": "at most 1 image"}), "server error"),
        ((500, {}), "server error"),
        ((200, ["not", "a", "completion"]), "server error"),
    ],
)
def test_a_bad_answer_is_reported_and_asked_for_again(source, server, tmp_path, answer, fault):
    server.answer = lambda body: answer if len(frames_in(body)) > 1 else describe(body)
    (failure,) = curate(source, out=tmp_path, captioner=server.url)["failures"]
    assert (failure["id"], failure["fault"]) == ("blue.mp4", fault) and "blue.mp4" in failure["reason"]
    assert captions(tmp_path)["blue.mp4"] == ("", None)

    server.answer, server.asked = describe, []
    assert curate(source, out=tmp_path, captioner=server.url)["failures"] == []
    assert len(server.asked) == 1 and captions(tmp_path)["blue.mp4"] == ("A blue wall.", "painter")


def test_thoughts_are_dropped_and_words_of_regret_in_a_caption_are_not_a_refusal():
    assert caption_in(Answer("<think>I cannot tell.</think>\n A dog.\n\nIt runs. ")) == "A dog. It runs."
    for text in ('A sign reads "I\'m sorry".', "I can see a dog.", "一只狗。"):
        assert caption_in(Answer(text)) == text
    with pytest.raises(UnusableError, match="cut off"):
        caption_in(Answer("<think>It may be"))


def test_requests_overlap_and_a_busy_server_is_tried_again(source, server, tmp_path):
    both, tries = Barrier(2, timeout=20), Counter()

    def answer(body):
        tries[colour := colour_of(frames_in(body)[0])] += 1
        both.wait()
        return {1: (429, {}), 2: (503, {})}.get(tries[colour]) or describe(body)

    server.answer = answer
    assert curate(source, out=tmp_path, captioner=server.url, concurrency=2)["failures"] == []
    assert tries == {"blue": 3, "green": 3}


def test_an_outage_stops_the_run_and_loses_no_caption(source, server, tmp_path):
    server.answer = lambda body: describe(body) if len(server.asked) == 1 else (503, {})
    with pytest.raises(OutageError, match="HTTP 503"):
        curate(source, out=tmp_path, captioner=server.url, concurrency=1)
    server.answer, server.asked = describe, []
    curate(source, out=tmp_path, captioner=server.url)
    assert len(server.asked) == 1


def test_the_key_comes_from_the_environment_and_is_never_shown(source, server, tmp_path, monkeypatch):
    server.key = "dummy-right"
    monkeypatch.setenv("OPENAI_API_KEY", "dummy-wrong")
    with pytest.raises(InputError, match="put its key in OPENAI_API_KEY") as raised:
        curate(source, out=tmp_path, captioner=server.url)
    assert "dummy-wrong" not in str(raised.value)
    monkeypatch.setenv("OPENAI_API_KEY", "dummy-right\n")
    curate(source, out=tmp_path, captioner=server.url)
    assert len(server.asked) == 2
    assert not any(b"dummy-right" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


def test_a_server_of_several_models_needs_one_named(source, server, tmp_path):
    server.models = ["one", "two"]
    with pytest.raises(InputError, match="serves one, two; name the one to use with --served-model"):
        curate(source, out=tmp_path, captioner=server.url)
    curate(source, out=tmp_path, captioner=server.url, served_model="two")
    assert {body["model"] for body in server.asked} == {captions(tmp_path)["blue.mp4"][1]} == {"two"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"captioner": "none", "trigger": "ohwx"}, "--trigger has no effect without a captioner"),
        ({"concurrency": 2}, "--concurrency has no effect without a server"),
        ({"caption_frames": 0}, "--caption-frames is 0"),
        ({"length": ["brief"]}, "give short, medium, long"),
        ({"instruction": "Call it [trigger]."}, "give the word with --trigger"),
        ({"depth_model": "a/b"}, "without --depth"),
        ({"tracker": "a/b"}, "without --mask"),
        ({"mask": [" "]}, "--mask is empty"),
    ],
)
def test_flags_that_cannot_work_are_refused_before_any_work(source, tmp_path, flags, message):
    with pytest.raises(InputError, match=message):
        curate(source, out=tmp_path / "out", **flags)
    assert not (tmp_path / "out").exists()


def test_a_model_sees_only_its_rows_frames_and_crop(tmp_path):
    clip = numbered_clip(tmp_path / "a.mp4", 60, fps=10)
    assert numbers(sample_frames(row_of(clip, 1, 5), 4, 640)) == [15, 25, 35, 45]
    assert numbers(sample_frames(row_of(clip, "1.1", "1.2"), 4, 640)) == [11]
    write_video(clip, [np.pad(frame, ((16, 16), (0, 0), (0, 0))) for frame in wall("blue", size=(128, 64))], 10)
    frames = sample_frames(row_of(clip, crop=(0, 16, 128, 64)), 2, 64)
    assert frames.shape == (2, 32, 64, 3) and frames[..., 2].min() > 100


def test_a_local_model_of_the_defaults_kind_sees_the_frames(tmp_path):
    import torch
    from transformers import Qwen2VLImageProcessorPil, Qwen3VLConfig, Qwen3VLForConditionalGeneration

    from kinoloom.tools.curation.captioning.local import LocalCaptioner
    from tests.miniatures import qwen

    ids = {name: value for name, value in qwen.model(1).config.to_dict().items() if name.endswith("_token_id")}
    text = qwen.text_config(2).to_dict() | {"head_dim": 8, "model_type": "qwen3_vl_text"}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": qwen.WIDTH}
    vision |= {"deepstack_visual_indexes": [0], "initializer_range": 0.3}
    torch.manual_seed(0)
    model = Qwen3VLForConditionalGeneration(Qwen3VLConfig(text_config=text, vision_config=vision, **ids))
    for part in (model, qwen.tokenizer(), Qwen2VLImageProcessorPil(patch_size=16)):
        part.save_pretrained(tmp_path)

    captioner = LocalCaptioner(str(tmp_path))
    red, again, blue = (captioner(np.array(wall(each)[:2]), Question("What?", 12)) for each in ("red", "red", "blue"))
    assert red == again != blue
    assert captioner(np.array(wall("red")[:2]), Question("What?", 1)).ending == "truncated"


def test_a_model_that_cannot_be_loaded_is_named_with_the_way_round(source, tmp_path):
    with pytest.raises(InputError, match=r"cannot be loaded as a vision-language model.*--captioner none"):
        curate(source, out=tmp_path / "out", captioner=str(source))
