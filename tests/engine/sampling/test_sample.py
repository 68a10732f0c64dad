import av
import numpy as np
import pytest
import torch

from kinoloom import InputError, read_video, sample
from kinoloom.app.cli import main
from kinoloom.app.runs.trained import Trained
from kinoloom.data.controls import edges
from kinoloom.families.nano.encoders import CosineCodec
from tests.support import write_clip


def encoded(pixels):
    return CosineCodec()(None, [pixels])["mean"]


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, name in enumerate(("a.png", "b.png")):
        write_clip(name, number, frames=1)
    write_clip("long.mp4", 3, frames=14)
    write_clip("short.mp4", 4, frames=3)


def test_the_command_writes_h264_in_the_shape_that_the_run_trained_on(run, tmp_path, capsys):
    main(["sample", str(run), "--prompt", "a square", "--out", str(tmp_path / "a.mp4")])
    assert capsys.readouterr().out.strip() == str(tmp_path / "a.mp4")
    with av.open(tmp_path / "a.mp4") as file:
        video = file.streams.video[0]
        assert (video.codec.name, video.pix_fmt, video.frames, video.average_rate) == ("h264", "yuv420p", 9, 24)
        assert (video.width, video.height) == Trained.open(run).shape.size


def test_the_same_options_give_the_same_file_and_each_option_changes_it(run, tmp_path):
    changes = [{}, {}, {"seed": 1}, {"guidance": 5.0}, {"negative_prompt": "blurry"}, {"steps": 3}, {"step": 2}]
    first, again, *others = (
        sample(run, prompt="a", out=tmp_path / "a.mp4", **each)[0].read_bytes() for each in changes
    )
    assert first == again
    assert len({first, *others}) == 6


def test_without_guidance_the_negative_prompt_does_nothing(run, tmp_path, seen):
    for negative in ("", "blurry"):
        sample(run, prompt="a", out=tmp_path / "a.mp4", guidance=1.0, negative_prompt=negative)
    assert torch.equal(seen[0].latents, seen[1].latents)


def test_prompts_are_numbered_and_none_depends_on_the_others_in_its_batch(run, tmp_path, seen):
    (tmp_path / "prompts.txt").write_text("a very much longer prompt than the rest\n\n  short \r\nlast\n")
    paths = sample(run, prompts=tmp_path / "prompts.txt", out=tmp_path / "out", seed=5)
    assert paths == sorted((tmp_path / "out").iterdir()) == [tmp_path / "out" / f"000{n}.mp4" for n in range(3)]
    sample(run, prompt="short", out=tmp_path / "alone.mp4", seed=6)
    assert [each.batch for each in seen] == [3, 3, 3, 1]
    torch.testing.assert_close(seen[1].latents, seen[3].latents, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("flags", "task", "conditions"),
    [
        ("--image a.png", "i2v", [("first_frame", 0, 1)]),
        ("--key-frame a.png --key-frame b.png", "key_frames_to_v", [("key_frame", 0, 1), ("key_frame", 2, 1)]),
        ("--key-frame a.png --key-time 0.16", "key_frames_to_v", [("key_frame", 1, 1)]),
        ("--reference a.png --reference b.png", "multi_imgs_to_v", [("reference", 0, 1), ("reference", 1, 1)]),
        ("--source-video long.mp4", "v2v", [("source", 0, 1)]),
        ("--source-video long.mp4 --reference a.png", "tiv2v", [("source", 0, 1), ("reference", 0, 1)]),
        ("--extend long.mp4", "extend", [("opening", 0, 1)]),
        ("--control depth=long.mp4 --control-weight 0.5", "control", [("depth", 0, 0.5)]),
        (
            "--control depth=long.mp4 --video long.mp4 --control blur:low --control-weight blur=2",
            "control",
            [("depth", 0, 1), ("blur", 0, 2)],
        ),
    ],
)
def test_the_flags_decide_the_task(run, files, seen, flags, task, conditions):
    main(["sample", str(run), "--prompt", "a", "--out", "out.mp4", *flags.split()])
    assert seen[0].conditioning.task == task
    assert [(each.name, each.at, each.weight) for each in seen[0].conditioning.conditions] == conditions
    assert len(read_video("out.mp4")) == 9


def test_a_video_is_extended_from_its_last_frames(run, files, seen):
    sample(run, prompt="a", out="out.mp4", extend="long.mp4", size=(32, 32))
    torch.testing.assert_close(seen[0].conditioning.conditions[0].latents[0], encoded(read_video("long.mp4")[-5:]))


def test_a_control_is_computed_from_the_video_at_its_preset(run, files, seen):
    sample(run, prompt="a", out="out.mp4", video="long.mp4", control=["edge:very_low"], size=(32, 32))
    wanted = edges(read_video("long.mp4", frames=9), "very_low")
    assert wanted.any()
    torch.testing.assert_close(seen[0].conditioning.conditions[0].latents[0], encoded(wanted))


def test_a_lower_sigma_max_stays_nearer_the_video(run, files):
    video, errors = read_video("long.mp4", frames=9).astype(float), []
    for level in (0.02, 0.4, 0.9):
        sample(run, prompt="a", out="out.mp4", video="long.mp4", sigma_max=level, size=(32, 32))
        errors.append(np.abs(read_video("out.mp4") - video).mean())
    assert errors == sorted(errors)
    assert errors[0] < 12 < errors[1]


def test_each_camera_gets_its_own_input_and_prompt(rig, tmp_path, seen):
    maps = rig.parents[1] / "clips" / "control_input_hdmap_bbox"
    options = {"control": [f"hdmap={maps}/{{view}}/a.mp4"], "view_prompt": ["rear=a bus behind us"]}
    (path,) = sample(rig, prompt="a road", out=tmp_path / "a.mp4", length=20, **options)
    assert read_video(path).shape == (20, 32, 64, 3)
    shape = Trained.open(rig).shape
    assert shape.opening == 1
    assert shape.captions("a road", {"rear": "a bus"}) == ("From the front. a road", "From the rear. a bus")
    assert [len(view["text"]) for view in seen[0].conditioning.embeddings] == [6, 8]
    for view, camera in enumerate(("front", "rear")):
        second = read_video(maps / camera / "a.mp4")[8:17]
        torch.testing.assert_close(seen[1].conditioning.conditions[0].latents[view], encoded(second))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": None}, "either --prompt"),
        ({"prompt": None, "prompts": "none.txt"}, "none.txt is not a file"),
        ({"out": "."}, "is a folder"),
        ({"out": "a.png"}, "cannot hold 9 frames"),
        ({"frames": 10}, "use 9 or 13"),
        ({"size": (30, 32)}, "use 32×32"),
        ({"steps": 0}, "steps is 0"),
        ({"image": "none.png"}, "none.png does not exist"),
        ({"image": "a.png", "source_video": "long.mp4"}, "No task takes"),
        ({"source_video": "short.mp4"}, "has 3 frames at 24 fps, but 9 are needed"),
        ({"extend": "short.mp4"}, "but 5 are needed"),
        ({"key_frame": ["a.png"], "key_time": [9.0]}, "from 0 to 0.333"),
        ({"control": ["edge"]}, "computed from a video, and there is none"),
        ({"control": ["edge"], "video": "short.mp4"}, "but 9 are needed"),
        ({"control": ["depth"], "video": "long.mp4"}, "use edge or blur"),
        ({"control": ["edge:sharp"], "video": "long.mp4"}, "no preset 'sharp'"),
        ({"control": ["long.mp4"]}, "write it as NAME=FILE"),
        ({"control": ["depth=long.mp4"], "control_weight": ["edge=1"]}, "no such control"),
        ({"control": ["depth=long.mp4"], "control_weight": ["much"]}, "give a number"),
        ({"control": ["depth=long.mp4"], "length": 20}, "but 20 are needed"),
        ({"control_weight": ["1"]}, "no control to weigh"),
        ({"video": "long.mp4"}, "would not be used"),
        ({"sigma_max": 0.5}, "starts from a video"),
        ({"sigma_max": 1.5}, "at most 1"),
        ({"length": 20, "overlap": 9}, "leaves nothing new"),
        ({"length": 20, "overlap": 4}, "use 1 or 5"),
        ({"length": 5}, "less than one chunk"),
        ({"overlap": 5}, "add --length"),
        ({"strength": 0.5}, "scales a LoRA"),
        ({"view_prompt": ["top=a"]}, "no camera 'top'"),
    ],
)
def test_bad_input_is_refused_before_any_model_loads(run, files, no_model, options, message):
    with pytest.raises(InputError, match=message):
        sample(run, **{"prompt": "a", "out": "out.mp4"} | options)


def test_one_file_cannot_serve_several_cameras(rig, files, no_model):
    with pytest.raises(InputError, match=r"write \{view\} in the path where their names \(front, rear\) go"):
        sample(rig, prompt="a", out="out.mp4", image="a.png")
