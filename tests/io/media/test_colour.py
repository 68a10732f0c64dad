"""Colours are checked against the standards' own equations."""

from pathlib import Path

import av
import numpy as np
import pytest
from av.video.reformatter import ColorPrimaries, ColorRange, ColorTrc
from PIL import ExifTags, Image
from PIL.PngImagePlugin import PngInfo

from kinoloom.io.media import probe, read_frames, read_video, tonemap, verify
from kinoloom.io.media.filters import FilterChain
from tests.io.media.charts import COLOURS, HLG, PQ, SRGB, chart, patches, write_chart
from tests.io.media.clips import RED, distance, encode, flat

# FFmpeg's number for each matrix, and its weights of red and blue.
MATRICES = {
    "601": (6, 0.299, 0.114),
    "709": (1, 0.2126, 0.0722),
    "2020": (9, 0.2627, 0.0593),
    "none": (2, 0.299, 0.114),
}
# As HDR10 files declare: a P3 display that peaks at 1,000 cd/m².
MASTERING = "G(13250,34500)B(7500,3000)R(34000,16000)WP(15635,16450)L(10000000,1)"


def tagged_clip(
    path: Path,
    signal: object,
    matrix: str,
    *,
    bits: int = 10,
    full: bool = False,
    transfer: int = 2,
    primaries: int = 2,
    hevc: bool = False,
) -> Path:
    """A near-lossless clip of one R'G'B' signal in 0–1, converted by hand."""
    number, kr, kb = MATRICES[matrix]
    r, g, b = np.asarray(signal, float)
    y = kr * r + (1 - kr - kb) * g + kb * b
    cb, cr = (b - y) / (2 - 2 * kb), (r - y) / (2 - 2 * kr)
    codes = np.array([16 + 219 * y, 128 + 224 * cb, 128 + 224 * cr]) * 2 ** (bits - 8)
    if full:
        codes = np.array([y, cb, cr]) * (2**bits - 1) + [0, 2 ** (bits - 1), 2 ** (bits - 1)]
    pix_fmt = "yuv420p" if bits == 8 else "yuv420p10le"
    frame = av.VideoFrame(64, 64, pix_fmt)
    for plane, code in zip(frame.planes, codes, strict=True):
        plane.update(
            np.full(plane.buffer_size, round(code), "u1" if bits == 8 else "<u2").tobytes()[: plane.buffer_size]
        )

    def tag(stream: av.VideoStream) -> None:
        encoder = stream.codec_context
        encoder.colorspace, encoder.color_range = number, ColorRange.JPEG if full else ColorRange.MPEG
        encoder.color_trc, encoder.color_primaries = transfer, primaries

    codec, options = "libx264", {"crf": "1", "x264-params": f"mastering-display={MASTERING}"}
    if hevc:
        codec, options = "libx265", {"crf": "1", "x265-params": f"log-level=none:master-display={MASTERING}"}
    return encode(path, [frame] * 2, codec=codec, pix_fmt=pix_fmt, options=options, prepare=tag)


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("bits", [8, 10])
@pytest.mark.parametrize("matrix", MATRICES)
def test_matrix_and_range_are_honoured(tmp_path: Path, matrix: str, bits: int, full: bool) -> None:
    path = tagged_clip(tmp_path / "clip.mp4", np.divide(RED, 255), matrix, bits=bits, full=full)
    for size in (None, (20, 20), (100, 100)):
        assert distance(read_video(path, size=size), RED) <= 2


def test_reserved_colour_tags_are_ignored(tmp_path: Path) -> None:
    path = tagged_clip(tmp_path / "clip.mp4", np.divide(RED, 255), "709", transfer=3, primaries=3)
    assert distance(read_video(path), RED) <= 2


def test_a_wide_gamut_is_brought_to_709_alike_in_every_frame(tmp_path: Path) -> None:
    to_2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])  # BT.2087
    colour = (170, 110, 90)
    signal = (to_2020 @ np.divide(colour, 255) ** 2.4) ** (1 / 2.4)
    path = tagged_clip(tmp_path / "clip.mp4", signal, "2020", transfer=ColorTrc.BT709, primaries=ColorPrimaries.BT2020)
    assert distance(read_video(path), colour) <= 3


# Black, mid grey, diffuse white and a highlight, from BT.2408. PQ's highlight is 1,000 cd/m².
@pytest.mark.parametrize(
    ("transfer", "levels"),
    [(ColorTrc.SMPTE2084, [0, 0.38, 0.58, 0.75]), (ColorTrc.ARIB_STD_B67, [0, 0.38, 0.75, 0.95])],
)
def test_hdr_is_tone_mapped_without_clipping(tmp_path: Path, transfer: int, levels: list[float]) -> None:
    paths = [
        tagged_clip(
            tmp_path / f"{level}.mp4",
            [level] * 3,
            "2020",
            transfer=transfer,
            primaries=ColorPrimaries.BT2020,
            hevc=True,
        )
        for level in levels
    ]
    black, grey, white, highlight = (read_video(path).mean() for path in paths)
    assert black < 8
    assert 70 < grey < 140
    assert 200 < white < highlight - 15


@pytest.mark.parametrize(("transfer", "mastering"), [(HLG, None), (PQ, None), (PQ, MASTERING)])
def test_hdr_keeps_the_levels_that_bt_2408_gives_sdr(tmp_path: Path, transfer: int, mastering: str | None) -> None:
    path = write_chart(tmp_path / "chart.mov", transfer, frames=2, mastering=mastering)
    for frame in read_video(path):
        assert distance(patches(frame)[0], 228) <= 1
        assert distance(patches(frame)[1:], COLOURS[1:]) <= 2
    assert probe(path).amendment == "hdr"


@pytest.mark.parametrize("suffix", [".avif", ".heic", ".png"])
@pytest.mark.parametrize("transfer", [PQ, HLG, SRGB])
def test_a_tagged_still_is_read_as_a_video_of_the_same_signal(tmp_path: Path, transfer: int, suffix: str) -> None:
    still, video = (write_chart(tmp_path / f"chart{each}", transfer) for each in (suffix, ".mov"))
    assert distance(patches(read_video(still)[0]), patches(read_video(video)[0])) <= 2
    assert distance(patches(read_video(still)[0])[1:], COLOURS[1:]) <= 2
    assert probe(still).amendment == probe(video).amendment == ("gamut" if transfer == SRGB else "hdr")


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_an_hdr_still_is_turned_upright_with_or_without_alpha(tmp_path: Path, mode: str) -> None:
    tags, exif = PngInfo(), Image.Exif()
    tags.add(b"cICP", bytes([ColorPrimaries.BT2020, HLG, 0, 1]))
    exif[ExifTags.Base.Orientation] = 6
    stored = Image.fromarray(np.rot90((chart(HLG) / 257).round().astype(np.uint8)))
    stored.convert(mode).save(tmp_path / "chart.png", pnginfo=tags, exif=exif)
    assert distance(patches(read_video(tmp_path / "chart.png")[0])[1:], COLOURS[1:]) <= 3


def test_what_was_read_rightly_has_no_amendment(tmp_path: Path) -> None:
    paths = [wide_clip(tmp_path), encode(tmp_path / "plain.mkv", [flat(RED)] * 2)]
    for suffix in ".avif", ".png":
        Image.fromarray(flat(RED)).save(tmp_path / f"plain{suffix}")
        paths.append(tmp_path / f"plain{suffix}")
    assert not any(probe(path).amendment for path in paths)


def wide_clip(tmp_path: Path) -> Path:
    return tagged_clip(
        tmp_path / "clip.mp4", [0.5] * 3, "2020", transfer=ColorTrc.BT709, primaries=ColorPrimaries.BT2020
    )


def test_gamut_mapping_is_set_up_once_for_all_sizes(tmp_path: Path) -> None:
    path = wide_clip(tmp_path)
    grey, mappers = read_video(path)[0, 0, 0], dict(tonemap._mappers)
    assert distance(read_video(path, size=(333, 101)), grey) <= 1
    assert tonemap._mappers == mappers


@pytest.mark.slow
def test_gamut_mapping_by_tiles_gives_what_ffmpeg_gives_for_the_whole_frame(tmp_path: Path) -> None:
    with av.open(wide_clip(tmp_path)) as container:  # a decoded frame brings the mastering data
        decoded = next(container.decode(video=0))
    frame = FilterChain(decoded, ["scale=w=333:h=101", "format=rgb48le"])(decoded)
    rows = np.frombuffer(frame.planes[0], "<u2").reshape(101, -1)
    rows[:] = np.random.default_rng(0).integers(2**16, size=rows.shape)
    assert distance(tonemap.tone_map(frame, True), FilterChain(frame, tonemap._FILTERS)(frame).to_ndarray()) <= 1


def test_grey_video_is_rgb(tmp_path: Path) -> None:
    path = encode(tmp_path / "grey.mkv", [flat((90, 90, 90))] * 2, codec="ffv1", pix_fmt="gray")
    assert distance(read_video(path), [flat((90, 90, 90))] * 2) <= 1


@pytest.mark.parametrize(
    ("name", "codec", "pix_fmt"),
    [("a.mov", "prores_ks", "yuva444p10le"), ("a.webm", "libvpx-vp9", "yuva420p"), ("a.webm", "libvpx", "yuva420p")],
)
def test_video_with_alpha_is_composited_on_white(tmp_path: Path, name: str, codec: str, pix_fmt: str) -> None:
    frame = flat((*RED, 255))
    frame[:, 32:] = (0, 255, 0, 0)
    options = {"auto-alt-ref": "0", "g": "10", "qmax": "4"} if "vpx" in codec else {}
    path = encode(tmp_path / name, [frame] * 40, codec=codec, pix_fmt=pix_fmt, options=options | {"crf": "4"})
    verify(path)
    found = read_frames(path, fps=30, indices=[0, 35], size=(64, 64))
    assert distance(found[:, :, :24], RED) <= 3
    assert distance(found[:, :, 34:], 255) <= (1 if "vpx" in codec else 0)
