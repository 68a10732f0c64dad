"""A Theora encoder for flat grey frames, after Xiph's specification. PyAV decodes Theora, but cannot encode it."""

import struct
from itertools import groupby

_GRANULE_SHIFT = 6
_END_OF_BLOCKS, _LARGE_VALUE = 6, 22  # the only two tokens in use, which get the codes 0 and 1


def write_theora(path, levels, *, side=32, fps=24):
    """A frame for each luma level, from 163 to 235. As in libtheora, one that equals the last is an empty packet."""
    picture = *[(side // 16, 16)] * 2, *[(side, 24)] * 2, (0, 16)
    rates = (fps, 32), (1, 32), (1, 24), (1, 24), (0, 38), (_GRANULE_SHIFT, 5), (0, 5)
    pages = [([b"\x80theora\3\2\1" + _bits(*picture, *rates)], 0), ([b"\x81theora" + bytes(8), _setup()], 0)]
    first = 1
    for level, run in groupby(levels):
        repeats = len(list(run)) - 1
        pages.append(([_key_frame(level, side), *[b""] * repeats], first << _GRANULE_SHIFT | repeats))
        first += 1 + repeats
    flags = [2, *[0] * (len(pages) - 2), 4]  # the stream's beginning and end
    path.write_bytes(b"".join(_page(number, flags[number], *page) for number, page in enumerate(pages)))
    return path


def _setup():
    """No loop filter, a quantizer of 16 throughout, and 80 copies of one Huffman tree."""
    scales = [(6, 4), *[(100, 7)] * 64]
    matrices = [(1, 9), *[(4, 8)] * 128, (0, 1), (62, 6), (0, 1), (0, 8)]
    tree = [(0, 1), (1, 1), (_END_OF_BLOCKS, 5), (1, 1), (_LARGE_VALUE, 5)]
    return b"\x82theora" + _bits((0, 3), *scales * 2, *matrices, *tree * 80)


def _key_frame(level, side):
    """The first block has a DC coefficient, from which all the other luma blocks predict theirs."""
    blocks = (side // 8) ** 2 * 3 // 2
    header, tables, end = (0, 12), (0, 8), (0, 1)
    value = (1, 1), (0, 1), (2 * (level - 128) - 69, 9)
    return _bits(header, tables, *value, end, (blocks - 1, 12), tables, end, (1, 12))


def _bits(*fields):
    """Pairs of a value and its width in bits, as bytes."""
    digits = "".join(f"{value:0{width}b}" for value, width in fields)
    digits += "0" * (-len(digits) % 8)
    return int(digits, 2).to_bytes(len(digits) // 8)


def _page(number, flags, packets, granule):
    lacing = b"".join(b"\xff" * (len(packet) // 255) + bytes([len(packet) % 255]) for packet in packets)
    head, body = struct.pack("<4sBBqII", b"OggS", 0, flags, granule, 1, number), bytes([len(lacing)]) + lacing
    body += b"".join(packets)
    crc = 0
    for byte in head + bytes(4) + body:
        crc ^= byte << 24
        for _ in range(8):
            crc = crc << 1 ^ (0x104C11DB7 if crc >> 31 else 0)
    return head + crc.to_bytes(4, "little") + body
