"""Valid inputs, changed a little: in their values, in their text or in their bytes. None names a URL."""

import copy
import math

NUMBERS = [0, 1, -1, 2, 3, 5, 9, 16, 64, 2**19, 2**31, 2**62, 2**63, -(2**63), 10**30, 0.5, 29.97, 1e-9, 1e300]
TEXTS = ["", " ", "a", "a.png", "..", "/", "a/b", "~nobody/a", "\0", "\n", "\ud800", "\udce9", "犬", "x" * 300, "²"]
TEXTS += ["1", "-1", "1:30", "1/0", "1e999999999", "[1", "['a']", "{1: 2}", "{0..9}", "*", "C:\\a\\b", "full", "source"]
VALUES = [None, True, False, math.nan, math.inf, *NUMBERS, *TEXTS, [], {}, [0], [2, 1], ["a"], [[1]], [{}], {"a": 1}]
MARKS = [bytes([mark]) for mark in b"\0\n\r\t \"',.:;=|#[]{}()\\-09e\xe9\xff"] + [b"\xff\xfe", b'"""', b"9" * 5000]


def any_value(chance):
    return copy.deepcopy(chance.choice(VALUES))


def changed(document, chance, keys=("other",)):
    """A copy in which a few values, at any depth, are replaced, removed, wrapped, moved or added under `keys`."""
    document = copy.deepcopy(document)
    for _ in range(chance.choice([1, 1, 2, 3])):
        if not (places := list(_places(document))):
            break
        (holder, key), (other, other_key) = chance.choice(places), chance.choice(places)
        match chance.randrange(8):
            case 0:
                del holder[key]
            case 1:
                holder[key] = [holder[key]]
            case 2:
                holder[key] = copy.deepcopy(other[other_key])
            case 3 | 4 if isinstance(holder, dict):
                holder[chance.choice(keys)] = any_value(chance)
            case 5 | 6 if type(holder[key]) in (int, float):
                holder[key] = chance.choice(NUMBERS)
            case _:
                holder[key] = any_value(chance)
    return document


def damaged(data, chance, marks=MARKS):
    """The bytes with a few flipped, cut out, repeated, or replaced by marks that mean something to the parser."""
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 4])):
        at, length = chance.randint(0, len(data)), chance.choice([0, 1, 1, 2, 8, 40])
        match chance.randrange(12):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + length]
            case 2:
                data[at:at] = data[at : at + length] * chance.choice([1, 2, 500])
            case 3 | 4 | 5:
                data[at : at + length] = chance.randbytes(length)
            case 6 | 7 if at < len(data):
                data[at] ^= 1 << chance.randrange(8)
            case _:
                data[at : at + length] = chance.choice(marks)
    return bytes(data).replace(b"://", b":__")


def _places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])
