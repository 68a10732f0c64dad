"""A video in a less common container is listed, and read at the right speed."""

import av
import pytest

from kinoloom.data.formats.folder import FolderFormat
from kinoloom.data.settings import DataSettings
from kinoloom.io.media import probe, read_frames, read_video, verify
from tests.io.media.clips import numbered_clip, numbers
from tests.io.media.theora import write_theora

# Each suffix with one that FFmpeg writes the same container for, and a codec.
KINDS = {
    ".h264": (".h264", "libx264"),
    ".hevc": (".hevc", "libx265"),
    ".m2v": (".m2v", "mpeg2video"),
    ".ivf": (".ivf", "libvpx-vp9"),
    ".nut": (".nut", "libx264"),
    ".m2t": (".ts", "mpeg2video"),
    ".MOD": (".vob", "mpeg2video"),
    ".ogm": (".ogv", "libvpx"),
    ".insv": (".mp4", "libx264"),
    ".3g2": (".3g2", "libx264"),
    ".asf": (".asf", "wmv2"),
    ".divx": (".avi", "mpeg4"),
}


def listed(folder):
    return [(clip.id, clip.fault) for clip in FolderFormat().clips(DataSettings(source=str(folder)))]


@pytest.mark.parametrize("suffix", KINDS)
def test_it_is_listed_and_read(tmp_path, suffix):
    written, codec = KINDS[suffix]
    path = numbered_clip(tmp_path / f"a{written}", 15, fps=30, codec=codec).rename(tmp_path / f"a{suffix}")
    assert listed(tmp_path) == [(path.name, "")]
    assert (probe(path).frames, probe(path).fps) == (15, 30)
    assert numbers(read_video(path, start_seconds=0.2, fps=15)) == [6, 8, 10, 12, 14]


def test_a_bare_stream_that_states_no_rate_has_25_fps(tmp_path):
    path = numbered_clip(tmp_path / "a.obu", 5, fps=30, codec="libsvtav1")
    assert listed(tmp_path) == [("a.obu", "")]
    assert (probe(path).fps, numbers(read_video(path))) == (25, [0, 1, 2, 3, 4])


@pytest.mark.parametrize("b_frames", [1, 3])
def test_an_mp4_that_lost_the_display_times_of_its_b_frames_is_read_in_order(tmp_path, b_frames):
    sound = numbered_clip(tmp_path / "sound.mp4", 30, options={"x264-params": f"bframes={b_frames}:b-adapt=0"})
    with av.open(sound) as reader, av.open(path := tmp_path / "a.mp4", "w") as writer:
        stream = writer.add_stream_from_template(reader.streams.video[0])
        for number, packet in enumerate(each for each in reader.demux(video=0) if each.size):
            packet.pts = packet.dts = number * packet.duration
            packet.stream = stream
            writer.mux(packet)
    assert numbers(read_video(path)) == list(range(30))
    assert numbers(read_frames(path, fps=30, indices=[13], size=(144, 64))) == [13]
    assert (probe(path).amendment, probe(sound).amendment) == ("order", "")


def luma(frames):
    return [round(16 + frame.mean() * 219 / 255) for frame in frames]


@pytest.mark.parametrize("levels", [[170] * 4 + [190] * 4 + [210] * 4 + [230], [170, 190] + [210] * 11, [170] * 13])
def test_theora_in_ogg_keeps_its_repeated_frames(tmp_path, levels):
    path = write_theora(tmp_path / "a.ogg", levels)
    assert listed(tmp_path) == [("a.ogg", "")]
    info = probe(path)
    assert (info.frames, info.fps, info.amendment) == (13, 24, "repeats")
    verify(path)
    assert luma(read_video(path)) == levels
    indices = [6, 7, 11, 12]
    assert luma(read_frames(path, fps=24, indices=indices, size=(32, 32))) == [levels[index] for index in indices]


def test_theora_with_no_repeats_has_no_amendment(tmp_path):
    info = probe(write_theora(tmp_path / "a.ogv", [170, 190, 210]))
    assert (info.frames, info.fps, info.amendment) == (3, 24, "")
