"""Reading and writing sound, on the picture's clock."""

import shutil
import subprocess
import wave
from functools import partial

import av
import numpy as np
import pytest

from kinoloom import read_audio
from kinoloom.core.errors import InputError, UnusableError
from kinoloom.core.sound import Track
from kinoloom.io.media import listen, write_image, write_video
from tests.io.media.beeps import beep_clip, flashes, onset

RATE = 16000
BLACK = np.zeros((24, 16, 16, 3), np.uint8)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def assert_in_time(path, beeps=2):
    """Each beep is within 2 ms of its flash, whether the whole track is read or a window of it."""
    whole, times = read_audio(path, rate=RATE, channels=1), flashes(path)
    assert len(times) == beeps
    for flash in times:
        window = read_audio(path, start_seconds=flash - 0.5, seconds=1, rate=RATE, channels=1)
        assert window.shape == (1, RATE)
        assert onset(whole, RATE, flash) == pytest.approx(flash, abs=0.002)
        assert onset(window, RATE, 0.5) == pytest.approx(0.5, abs=0.002)


def write_wav(path, samples, rate=8000):
    with wave.open(str(path), "wb") as file:
        file.setparams((len(samples), 2, rate, 0, "NONE", ""))
        file.writeframes((np.asarray(samples).T * 32768).astype("<i2").tobytes())
    return path


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return beep_clip(tmp_path_factory.mktemp("beeps") / "a.mkv", rate=22050, layout="stereo")


@pytest.mark.parametrize(
    ("name", "codec", "rate", "layout"),
    [
        ("a.mp4", "aac", 8000, "mono"),
        ("a.webm", "libopus", 48000, "mono"),
        ("a.ts", "aac", 22050, "5.1"),
        ("a.mov", "pcm_s24le", 11025, "stereo"),
        slow("a.mp4", "aac", 44100, "5.1"),
        slow("a.mp4", "libopus", 48000, "stereo"),
        slow("a.mp4", "libmp3lame", 44100, "stereo"),
        slow("a.mov", "alac", 96000, "mono"),
        slow("a.mkv", "aac", 8000, "7.1"),
        slow("a.mkv", "pcm_u8", 11025, "mono"),
        slow("a.mkv", "flac", 22050, "stereo"),
        slow("a.webm", "vorbis", 44100, "stereo"),
        slow("a.ts", "ac3", 48000, "5.1(side)"),
        slow("a.ts", "mp2", 32000, "stereo"),
        slow("a.avi", "pcm_s16le", 44100, "mono"),
    ],
)
def test_a_beep_is_read_with_its_flash(tmp_path, name, codec, rate, layout):
    path = beep_clip(tmp_path / name, codec, rate, layout)
    assert_in_time(path)
    own = read_audio(path)
    assert (own.dtype, own.shape) == (np.float32, (av.AudioLayout(layout).nb_channels, 9 * rate))


@pytest.mark.parametrize("name", ["a.mp4", "a.ts", slow("a.mov"), slow("a.mkv"), slow("a.webm")])
@pytest.mark.parametrize(
    "timing",
    [
        {"heard": lambda seconds: seconds > 1.3},
        {"picture_from": 1.2},
        {"heard": lambda seconds: not 3 < seconds < 6.3},
        {"shift": 100},
    ],
    ids=["late", "early", "gap", "shifted"],
)
def test_a_track_need_not_begin_with_the_picture_nor_be_unbroken(tmp_path, name, timing):
    assert_in_time(beep_clip(tmp_path / name, "libopus" if name == "a.webm" else "aac", 8000, **timing))


def test_an_edit_list_cuts_sound_and_picture_alike(tmp_path):
    path = beep_clip(tmp_path / "a.mp4", rate=8000, shift=-1)
    assert flashes(path) == [1, 6]
    assert_in_time(path)


def test_joined_recordings_restart_the_sound_with_the_picture(tmp_path):
    first = beep_clip(tmp_path / "a.ts", rate=22050, heard=lambda seconds: seconds < 8)
    second = beep_clip(tmp_path / "b.ts", rate=32000, layout="stereo")
    (tmp_path / "both.ts").write_bytes(first.read_bytes() + second.read_bytes())
    assert_in_time(tmp_path / "both.ts", beeps=4)


def test_jitter_in_timestamps_neither_moves_sound_nor_breaks_it(tmp_path):
    def jittering(sample):
        return sample + 90 * (0, 1, 0, -1)[sample // 1024 % 4]

    steady = beep_clip(tmp_path / "a.mkv", rate=8000)
    shaky = beep_clip(tmp_path / "b.mkv", rate=8000, stamp=jittering)
    np.testing.assert_array_equal(read_audio(shaky), read_audio(steady))


@pytest.mark.parametrize("rate", [None, 16000, 48000])
@pytest.mark.parametrize("start", [1.9, 6.9])
def test_a_window_is_that_part_of_the_whole_track(clip, rate, start):
    whole, window = read_audio(clip, rate=rate), read_audio(clip, start_seconds=start, seconds=0.3, rate=rate)
    first = round(start * (rate or 22050))
    assert window.shape == (2, round(0.3 * (rate or 22050)))
    np.testing.assert_allclose(window, whole[:, first : first + window.shape[1]], atol=0.005)


def test_resampling_keeps_pitch_and_level_and_drops_what_the_rate_cannot_hold(tmp_path):
    times = np.arange(44100) / 44100
    path = write_wav(
        tmp_path / "a.wav", [0.4 * np.sin(880 * np.pi * times) + 0.4 * np.sin(24000 * np.pi * times)], 44100
    )
    expected = 0.4 * np.sin(880 * np.pi * np.arange(RATE) / RATE)
    np.testing.assert_allclose(read_audio(path, rate=RATE)[0, 100:-100], expected[100:-100], atol=1e-3)


@pytest.mark.parametrize(
    ("levels", "channels", "expected"),
    [([0.5], 2, [0.5, 0.5]), ([0.5, 0.25], 1, [0.375]), ([0.5, 0.25], 3, [0.5, 0.25, 0]), ([0.5] * 6, 2, [0.5, 0.5])],
)
def test_mono_is_doubled_and_a_mix_keeps_the_level(tmp_path, levels, channels, expected):
    path = write_wav(tmp_path / "a.wav", np.repeat(np.array(levels)[:, None], 800, axis=1))
    assert read_audio(path, channels=channels)[:, 400] == pytest.approx(expected)


def test_a_window_past_the_end_is_filled_with_silence_but_may_not_begin_there(tmp_path, clip):
    path = write_wav(tmp_path / "a.wav", np.full((1, 800), 0.5))
    assert read_audio(path.read_bytes()).shape == (1, 800)
    assert read_audio(path, start_seconds=0.05, seconds=0.1)[0].tolist() == [0.5] * 400 + [0] * 400
    for source, start in ((path, 0.1), (clip, 20)):
        with pytest.raises(UnusableError, match="start earlier"):
            read_audio(source, start_seconds=start, seconds=1)


def test_a_source_with_no_track_is_not_silence(tmp_path):
    write_video(tmp_path / "a.mp4", BLACK, 24)
    write_image(tmp_path / "a.png", BLACK[0])
    for source in (tmp_path / "a.mp4", tmp_path / "a.png", tmp_path):
        with pytest.raises(UnusableError, match="has no sound track"):
            read_audio(source)
        assert listen(source) == Track()


def test_damage_is_refused_only_in_the_windows_that_hold_it(tmp_path):
    path = beep_clip(tmp_path / "a.mp4", rate=8000)
    with av.open(path) as container:
        packet = next(each for each in container.demux(audio=0) if each.pts > 2 * 8000)
        data, place = bytearray(path.read_bytes()), slice(packet.pos, packet.pos + packet.size)
        data[place] = b"\x21" * packet.size
    assert "its sound has errors at 2.0" in listen(bytes(data)).fault
    with pytest.raises(UnusableError, match="damaged"):
        read_audio(bytes(data), start_seconds=1.5, seconds=1)
    for start in (0, 3):
        assert read_audio(bytes(data), start_seconds=start, seconds=1).shape == (1, 8000)


@pytest.mark.parametrize(
    "bad",
    [{"start_seconds": -1}, {"seconds": 0}, {"seconds": float("nan")}, {"rate": 0}, {"rate": 1.5}, {"channels": 0}],
)
def test_a_bad_argument_is_named(clip, bad):
    with pytest.raises(InputError, match=f"^{next(iter(bad))} is"):
        read_audio(clip, **bad)


@pytest.mark.parametrize(("channels", "seconds"), [(1, 0.7), (2, 3)])
def test_written_sound_starts_and_ends_with_the_picture(tmp_path, channels, seconds):
    times = np.arange(round(seconds * 8000)) / 8000
    beep = np.tile(0.5 * np.sin(2000 * np.pi * times) * ((times >= 0.5) & (times < 0.6)), (channels, 1))
    for name in ("a.mp4", "b.mp4"):
        write_video(tmp_path / name, BLACK, 24, audio=beep, audio_rate=8000)
    assert (tmp_path / "a.mp4").read_bytes() == (tmp_path / "b.mp4").read_bytes()
    with av.open(tmp_path / "a.mp4") as container:
        assert container.duration == 1_000_000
        samples = np.concatenate([frame.to_ndarray() for frame in container.decode(audio=0)], axis=1)
    assert len(samples) == channels
    assert onset(samples, 48000, 0.5) == pytest.approx(0.5, abs=0.001)


def test_the_writer_takes_any_values_but_not_any_shape(tmp_path):
    write = partial(write_video, tmp_path / "a.mp4", BLACK, 24)
    write(audio=np.array([[np.nan, np.inf, -9.0] * 100]), audio_rate=8000)
    assert np.isfinite(read_audio(tmp_path / "a.mp4")).all()
    with pytest.raises(InputError, match=r"\[1 or 2, samples\]"):
        write(audio=np.zeros((8000, 2)), audio_rate=8000)
    with pytest.raises(InputError, match="audio_rate is None"):
        write(audio=np.zeros((1, 8000)))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="It needs the ffmpeg program on PATH.")
@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mp4", "aac"),
        ("a.mov", "aac"),
        ("a.mkv", "aac"),
        ("a.ts", "aac"),
        ("a.webm", "libopus"),
        ("a.webm", "libvorbis"),
    ],
)
def test_files_that_the_ffmpeg_program_writes_and_cuts_are_read_as_it_reads_them(tmp_path, name, codec):
    def ffmpeg(arguments):
        command = ["ffmpeg", "-v", "error", *arguments.split()]
        return subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, check=True, timeout=60).stdout

    picture = "color=black:s=32x32:r=25:d=9,drawbox=c=white:t=fill:enable='eq(n,50)+eq(n,175)'"
    sound = "aevalsrc='0.5*sin(2000*PI*t)*(between(t,2,2.1)+between(t,7,7.1))':s=48000:d=9"
    ffmpeg(f"-f lavfi -i {picture} -f lavfi -i {sound} -g 25 -ac 6 -c:a {codec} {name}")
    ffmpeg(f"-ss 0.8 -i {name} -c copy cut-{name}")
    assert_in_time(tmp_path / name)
    assert_in_time(tmp_path / f"cut-{name}")

    # It gives the samples from the track's own start, and mixes down as we do when it writes whole numbers.
    theirs = np.frombuffer(ffmpeg(f"-i {name} -ac 2 -f s16le -"), "<i2").reshape(-1, 2).T / 32768
    first = round((onset(theirs, 48000, 7) - 0.5) * 48000)
    ours = read_audio(tmp_path / name, start_seconds=6.5, seconds=1, channels=2)
    np.testing.assert_allclose(
        ours, theirs[:, first + 24000 - round(onset(ours, 48000, 0.5) * 48000) :][:, :48000], atol=0.002
    )
