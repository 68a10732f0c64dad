"""Files that the first release misread: HDR charts made by the standards' equations, and cropped videos."""

import re
import struct
import zlib

import av
import numpy as np
import pillow_heif

from tests.io.media.clips import encode

PQ, HLG, SRGB, BT2020, P3 = 16, 18, 13, 9, 12
COLOURS = np.array(
    [
        *([level] * 3 for level in (255, 125, 40)),
        *([194, 150, 130], [115, 82, 68], [98, 122, 157], [87, 108, 67], [175, 54, 60]),
    ]
)
_TO_2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])  # BT.2087
_TO_P3 = np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]])


def chart(transfer):
    """The colours as patches 16 wide, uint16 [16, 128, 3]: in HDR as BT.2408 places them, or else in Display P3."""
    levels = COLOURS / 255
    nits = 203 * levels**2.4 @ _TO_2020.T
    if transfer == PQ:
        power = (nits / 10_000) ** (2610 / 16384)
        signal = ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)
    elif transfer == HLG:
        scene = nits / 1000 * (nits @ [[0.2627], [0.6780], [0.0593]] / 1000) ** (-0.2 / 1.2)
        high = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
        signal = np.where(scene <= 1 / 12, np.sqrt(3 * scene), high)
    else:
        signal = 1.055 * (((levels + 0.055) / 1.055) ** 2.4 @ _TO_P3.T) ** (1 / 2.4) - 0.055
    return np.tile(np.repeat((signal * 65535).round().astype(np.uint16), 16, axis=0), (16, 1, 1))


def patches(frame):
    return frame[8, 8::16].astype(int)


def write_chart(path, transfer, *, frames=1, mastering=None):
    """The chart as a 10-bit MOV, AVIF or HEIC, or a 16-bit PNG. It is tagged, and has no ICC profile."""
    signal, primaries = chart(transfer), P3 if transfer == SRGB else BT2020
    if path.suffix == ".png":
        chunks = {
            b"IHDR": struct.pack(">2I5B", 128, 16, 16, 2, 0, 0, 0),
            b"cICP": bytes([primaries, transfer, 0, 1]),
            b"IDAT": zlib.compress(b"".join(b"\0" + row.tobytes() for row in signal.astype(">u2"))),
            b"IEND": b"",
        }
        body = (len(x).to_bytes(4) + name + x + zlib.crc32(name + x).to_bytes(4) for name, x in chunks.items())
        path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(body))
        return path
    if path.suffix == ".heic":
        tags = {"color_primaries": primaries, "transfer_characteristics": transfer, "matrix_coefficients": 9}
        pillow_heif.from_bytes("RGB;16", (128, 16), signal.tobytes()).save(path, quality=-1, chroma=444, **tags)
        return path

    def tag(stream):
        encoder = stream.codec_context
        encoder.color_primaries, encoder.color_trc, encoder.colorspace, encoder.color_range = primaries, transfer, 9, 1

    red, green, blue = np.moveaxis(signal / 65535, 2, 0)
    luma = 0.2627 * red + 0.6780 * green + 0.0593 * blue
    planes = 64 + 876 * luma, 512 + 896 * (blue - luma)[::2, ::2] / 1.8814, 512 + 896 * (red - luma)[::2, ::2] / 1.4746
    frame = av.VideoFrame(128, 16, "yuv420p10le")
    for plane, codes in zip(frame.planes, planes, strict=True):
        np.frombuffer(plane, "<u2").reshape(plane.height, -1)[:, : plane.width] = codes.round()
    codec, options = "libsvtav1", {"crf": "1"}
    if path.suffix != ".avif":
        display = f":master-display={mastering}" if mastering else ""
        codec, options = "libx265", {"x265-params": f"log-level=none:pools=none:lossless=1{display}"}
    return encode(path, [frame] * frames, fps=24, codec=codec, pix_fmt="yuv420p10le", options=options, prepare=tag)


def write_cropped(path, frames, left, top, right, bottom, **settings):
    """A lossless MOV with a clean aperture, or a Matroska file with PixelCrop, that hides these margins."""
    muxer = {"live": "1", "write_crc32": "0"} if path.suffix == ".mkv" else None  # nothing else to correct afterwards
    encode(path, frames, fps=24, codec="libx264rgb", pix_fmt="rgb24", options={"crf": "0"}, muxer=muxer, **settings)
    data, (height, width, _) = bytearray(path.read_bytes()), frames[0].shape
    if path.suffix == ".mov":
        terms = width - left - right, 1, height - top - bottom, 1, left - right, 2, top - bottom, 2
        entry = data.index(b"avc1", data.rindex(b"stsd")) - 4
        for box in entry, *(data.rindex(name) - 4 for name in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd")):
            data[box : box + 4] = (int.from_bytes(data[box : box + 4]) + 40).to_bytes(4)
        data[entry + 86 : entry + 86] = struct.pack(">I4s8i", 40, b"clap", *terms)
    else:
        names = b"\x54\xcc", b"\x54\xbb", b"\x54\xdd", b"\x54\xaa"
        crop = b"".join(
            name + bytes([0x81, side]) for name, side in zip(names, (left, top, right, bottom), strict=True)
        )
        tracks = data.rindex(b"\x16\x54\xae\x6b") + 4
        video = re.search(rb"(?s)\xe0.\xb0", data).start() + 1
        track = data.index(b"\xae\1", tracks) + 1
        data[video : video + 1] = bytes([data[video] + len(crop)]) + crop
        size = int.from_bytes(data[track + 1 : track + 8]) + len(crop)
        data[tracks : track + 8] = b"\1%b\xae\1%b" % ((size + 9).to_bytes(7), size.to_bytes(7))
    path.write_bytes(data)
    return path
