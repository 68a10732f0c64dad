"""A source's sound: where it comes from, what a scan says of it, and which of it an example gets."""

import json
import tarfile
import wave
from fractions import Fraction
from functools import partial

import numpy as np
import pytest

import kinoloom
from kinoloom.core import rng
from kinoloom.core.errors import InputError
from kinoloom.data.decode import decode_sound
from kinoloom.data.index.clip import AUDIO
from kinoloom.data.index.streams import loose_stream
from kinoloom.data.plan.examples import draw_example, every_example
from kinoloom.io.media import write_video
from tests.support import frames_of, write_clip, write_recipe

RATE = 8000


def tone(seconds, pitch=500, level=0.5):
    return (level * np.sin(2 * np.pi * pitch * np.arange(round(seconds * RATE)) / RATE))[None]


def pitch_of(samples, rate=RATE):
    return np.abs(np.fft.rfft(samples[0])).argmax() * rate / samples.shape[1]


def write_wav(path, samples):
    with wave.open(str(path), "wb") as file:
        file.setparams((len(samples), 2, RATE, 0, "NONE", ""))
        file.writeframes((samples.clip(-1, 1).T * 32767).astype("<i2").tobytes())


def video(path, number, sound=None, frames=24):
    write_video(path, frames_of(number, frames), 24, audio=sound, audio_rate=RATE)
    path.with_suffix(".txt").write_text(path.stem)


def examples(source):
    windows = source.windows("t2v", source.used)
    return [
        draw_example(source, each, "t2v", partial(rng.generator, 0)) for each in windows.at(np.arange(len(windows)))
    ]


def sounds(source):
    """The sound of each clip's first window."""
    return {example.clip: example.sound for example in reversed(examples(source))}


@pytest.fixture(autouse=True)
def own_index_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    root = tmp_path_factory.mktemp("mixed")
    video(root / "good.mp4", 0, tone(1))
    video(root / "mute.mp4", 1)
    video(root / "quiet.mp4", 2, tone(1, level=0))
    video(root / "loud.mp4", 3, tone(1, level=4))
    video(root / "short.mp4", 4)
    write_wav(root / "short.wav", tone(0.3))
    video(root / "dubbed.mp4", 5, tone(1))
    write_wav(root / "Dubbed.WAV", tone(1, pitch=1200))
    write_clip(root / "still.png", 6, "still", frames=1)
    return root


def test_a_scan_says_which_clips_have_sound_and_what_is_amiss(mixed, tmp_path):
    result = kinoloom.scan(mixed, report=tmp_path / "scan.html", previews=tmp_path / "previews")
    clips = {clip["id"]: clip for clip in result["clips"]}
    assert {clip["status"] for clip in clips.values()} == {"used"}
    assert "sound" not in clips.pop("still.png")
    assert {name: clip["sound"] and clip["sound"]["flaws"] for name, clip in clips.items()} == {
        "good.mp4": [],
        "dubbed.mp4": [],
        "mute.mp4": None,
        "quiet.mp4": ["silent"],
        "loud.mp4": ["clipped"],
        "short.mp4": ["shorter than the picture"],
    }
    page = (tmp_path / "scan.html").read_text("utf-8")
    for line in (
        "Sound: 5 of 6 videos",
        "No sound: mute.mp4",
        "Silent: quiet.mp4",
        "Clipped: loud.mp4",
        "Shorter than the picture: short.mp4 (by 0.70 s)",
    ):
        assert line in result["summary"]
        assert line in page
    listing = json.loads((tmp_path / "previews/previews.json").read_text())
    files = {each["clip"]: tmp_path / "previews" / each["views"][0]["file"] for each in listing}
    assert pitch_of(kinoloom.read_audio(files["dubbed.mp4"], rate=RATE)) == 1200
    with pytest.raises(InputError, match="no sound track"):
        kinoloom.read_audio(files["mute.mp4"])


def test_a_window_gets_sound_only_where_a_track_covers_it(mixed, scan):
    source = scan(mixed, audio=True, frames=[9])
    assert {clip for clip, sound in sounds(source).items() if sound is None} == {"mute.mp4", "still.png"}
    first, second = (each.sound for each in examples(source) if each.clip == "short.mp4")
    assert (first.seconds, first.heard, second) == (Fraction(9, 24), (0, pytest.approx(0.3)), None)
    assert not any(sounds(scan(mixed, frames=[9])).values())


@pytest.mark.parametrize(
    ("keys", "seconds"),
    [
        ({}, Fraction(5, 24)),
        ({"fps": 10}, Fraction(1, 2)),
        ({"frame_stride": 3, "offset_frames": [2, 2]}, Fraction(5, 8)),
    ],
)
def test_sound_keeps_its_pitch_and_covers_exactly_the_time_of_the_frames(root, scan, keys, seconds):
    video(root / "a.mp4", 0, frames=48)
    sound = tone(2) * np.linspace(0.1, 1, 2 * RATE)
    write_wav(root / "a.wav", sound)
    found = examples(scan(root, audio=True, **keys))
    assert len({str(each.sound.identity()) for each in found}) == len({each.sound for each in found}) == len(found) > 1
    for example in found:
        [target] = example.targets
        samples = decode_sound(example.sound.at(RATE, 2))
        first = round((target.start + target.frames[0] / target.fps) * RATE)
        assert samples.shape == (2, round(seconds * RATE))
        np.testing.assert_allclose(samples, sound[[0, 0], first : first + samples.shape[1]], atol=1e-4)


def test_a_mirrored_picture_has_left_and_right_exchanged(root, scan):
    video(root / "a.mp4", 0, frames=9)
    write_wav(root / "a.wav", np.concatenate([tone(1), tone(1, pitch=1000)]))
    source = scan(root, audio=True, flip=True, frames=[9])
    [window] = source.windows("t2v", source.used).at(np.arange(1))
    both = list(every_example(source, window, "t2v"))
    left = {each.targets[0].flip: round(pitch_of(decode_sound(each.sound.at(RATE, 2))), -1) for each in both}
    assert left == {False: 500, True: 1000}
    assert [len({str(each.sound.at(RATE, channels).identity()) for each in both}) for channels in (1, 2)] == [1, 2]


@pytest.mark.slow
def test_sound_survives_curation(root, scan, tmp_path):
    video(root / "a.mp4", 0, frames=72)
    write_wav(root / "a.wav", tone(3, pitch=1200))
    kinoloom.curate(root, out=tmp_path / "curated", captioner="none")
    [row] = map(json.loads, (tmp_path / "curated/clips.jsonl").read_text().splitlines())
    assert (tmp_path / "curated" / row["audio"]).samefile(root / "a.wav")


def test_a_sound_file_counts_only_for_a_source_that_trains_on_sound(root, scan):
    def fingerprint(**keys):
        source = scan(root, **keys)
        return source.index.fingerprint(source.used)

    video(root / "a.mp4", 0, tone(1))
    without, with_sound = fingerprint(), fingerprint(audio=True)
    write_wav(root / "a.wav", tone(1))
    dubbed = fingerprint(audio=True)
    write_wav(root / "a.wav", tone(1, pitch=700))
    assert fingerprint() == without
    assert len({with_sound, dubbed, fingerprint(audio=True)}) == 3


def test_a_manifest_names_sound_which_is_on_the_clock_of_the_video_file(root, scan):
    for number in range(2):
        video(root / f"{number}.mp4", number, frames=48)
    video(root / "other.mp4", 2, tone(2, pitch=900), frames=48)
    write_wav(root / "1.wav", tone(2, pitch=300))
    write_wav(root / "take.wav", np.concatenate([tone(1), tone(1, pitch=1200)], axis=1))
    cells = {"file": "take.wav", "video": "other.mp4", "gone": "gone.wav", "mute": "1.mp4", "flag": True}
    rows = [{"id": name, "video": "0.mp4", "audio": cell, "start": 1, "caption": "a"} for name, cell in cells.items()]
    rows.append({"id": "beside", "video": "1.mp4", "caption": "a"})
    (root / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    source = scan(root / "rows.jsonl", audio=True, fps=10)
    pitches = {clip: pitch_of(decode_sound(sound.at(RATE, 1))) for clip, sound in sounds(source).items()}
    assert pitches == {"file": 1200, "video": 900, "beside": 300}
    reasons = {clip.id: source.refusal(row, clip, "t2v") for row, clip in enumerate(source.index)}
    assert "gone.wav does not exist" in reasons["gone"].reason
    assert "1.mp4 has no sound track" in reasons["mute"].reason
    assert "give a path" in reasons["flag"].reason
    assert scan(root / "rows.jsonl").used.all()


def test_sound_survives_packing_and_packing_again(mixed, scan, tmp_path):
    before = sounds(scan(mixed, audio=True))
    once = kinoloom.pack(write_recipe(tmp_path, mixed), tmp_path / "once")
    for packed in (once, kinoloom.pack(once, tmp_path / "twice")):
        after = sounds(scan(packed, audio=True))
        assert after.keys() == before.keys()
        for clip, sound in before.items():
            assert (sound and sound.identity()) == (after[clip] and after[clip].identity())
        np.testing.assert_array_equal(decode_sound(after["dubbed.mp4"]), decode_sound(before["dubbed.mp4"]))
    assert all(len(clip.streams) == 1 for clip in scan(once).index)


def test_a_task_that_makes_one_stream_from_the_other_needs_sound_throughout(mixed, scan):
    source = scan(mixed, audio=True, tasks={"t2v": 1, "a2v": 1})
    faults = {
        clip.id: found.fault for row, clip in enumerate(source.index) if (found := source.refusal(row, clip, "a2v"))
    }
    assert faults == {"mute.mp4": "no sound", "still.png": "no sound", "short.mp4": "short sound"}
    assert source.serves["t2v"].all()
    assert "is one image" in source.refusal(6, source.index[6], "a2v").reason


def test_a_file_named_for_its_sound_may_be_a_video_but_must_have_a_track(mixed):
    assert loose_stream(mixed / "short.wav", AUDIO).track.end == pytest.approx(0.3)
    assert loose_stream(mixed / "good.mp4", AUDIO).track.channels == 1
    with pytest.raises(InputError, match=r"mute\.mp4 has no sound track"):
        loose_stream(mixed / "mute.mp4", AUDIO)


def test_plain_webdataset_samples_have_the_sound_of_their_members(mixed, scan, tmp_path):
    with tarfile.open(tmp_path / "plain.tar", "w") as tar:
        for sample, field in (("a", "wav"), ("b", "audio.wav")):
            for name, file in (("mp4", "mute.mp4"), ("txt", "mute.txt"), (field, "Dubbed.WAV")):
                tar.add(mixed / file, f"{sample}.{name}")
    found = sounds(scan(tmp_path / "plain.tar", audio=True, fps=10))
    assert {clip: pitch_of(decode_sound(sound)) for clip, sound in found.items()} == {"a": 1200, "b": 1200}


def test_a_source_that_asks_for_sound_and_has_none_is_refused(root, corpus, tmp_path):
    video(root / "a.mp4", 0)
    with pytest.raises(InputError, match="says audio = true, but none of its usable clips has sound"):
        corpus(root, audio=True).pools()
    with pytest.raises(InputError, match="says audio = true"):
        kinoloom.scan(write_recipe(tmp_path, root, data={"audio": True}))
