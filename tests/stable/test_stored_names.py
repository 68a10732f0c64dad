"""The texts that reach cache keys, fingerprints and draws, spelled as the first release spelled them.

`test_records.py` notices a change to those that its runs use, `surface.txt` holds the settings' names, and these tests
say which text has changed. They also cover what no recorded run draws, such as substitutes and the loaders' replay.
"""

import ast
import hashlib
import re
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import kinoloom
from kinoloom.core.files import digest
from kinoloom.core.tasks import TASKS
from kinoloom.data.controls.effects import Blur, Edges, OneObject, Paint
from kinoloom.data.index import clip, table
from kinoloom.data.index.clip import Caption, Clip, Stream
from kinoloom.data.plan.examples import IMAGE_CONTEXT
from kinoloom.data.specs import FrameSlice

PURPOSES = {
    *("order", "substitute", "expert", "sigma", "drop", "noise", "latent", "caption"),
    *("stretch", "offset", "window", "stride", "context stretch", "context frame"),
    *("controls", "seg colours", "invert", " masked", " mask"),
    *("eval", "sample", "item", "nano", "view", "cosmos", "cameras"),
    *("replay", "validation", "again", "user"),
}


@pytest.mark.parametrize(
    ("effect", "stored"),
    [
        (Edges(low=10, high=90), "Edges(low=10, high=90)"),
        (Blur(), "Blur(filter_shrink=1, shrink=1, bilateral=None, gaussian=None)"),
        (
            Blur(filter_shrink=2, shrink=10, bilateral=(30, 150, 100), gaussian=(21, 10.5)),
            "Blur(filter_shrink=2, shrink=10, bilateral=(30, 150, 100), gaussian=(21, 10.5))",
        ),
        (Paint(key=7), "Paint(key=7)"),
        (OneObject(key=7, share=0.2, invert=True), "OneObject(key=7, share=0.2, invert=True)"),
    ],
)
def test_an_effect_keeps_its_stored_form_when_its_class_is_renamed_and_extended(effect, stored):
    @dataclass(frozen=True)
    class Renamed(type(effect)):
        added: int = 0

    for each in (effect, Renamed(**vars(effect))):
        assert stored in FrameSlice(Stream("a.mp4"), (16, 16), effect=each).identity()


def test_a_clips_content_hash_does_not_depend_on_the_fields_of_caption():
    @dataclass(frozen=True)
    class Extended(Caption):
        language: str = "en"

    values = {"text": "a cat", "weight": 2.0, "style": "long", "view": "left", "start_frame": 1, "end_frame": 5}
    expected = int(digest([("target", "", "", None, "abc")], [values], {"n": 0, "d": 1}, None)[:15], 16)
    clips = [Clip("a", (Stream("a.mp4", digest="abc"),), (kind(**values),)) for kind in (Caption, Extended)]
    assert table.tabulate(clips)["content"].to_pylist() == [expected, expected]


def test_tasks_keep_their_names_order_and_roles():
    released = {
        "t2v": (0,),
        "i2v": (1, "first_frame"),
        "key_frames_to_v": (2, "key_frame"),
        "multi_imgs_to_v": (3, "reference"),
        "v2v": (4, "source"),
        "tiv2v": (5, "source", "reference"),
        "control": (6, "control"),
        "extend": (7, "opening"),
    }
    found = {name: (task.order, *(each.role for each in task.conditions)) for name, task in TASKS.items()}
    assert found.items() >= released.items()
    assert len({task.order for task in TASKS.values()}) == len(TASKS)


def test_streams_keep_their_roles():
    roles = [clip.TARGET, clip.MASK, clip.CONTROL, clip.EMBEDDING, clip.RLE, IMAGE_CONTEXT]
    assert roles == ["target", "mask", "control", "embedding", "rle", "image_context"]


def test_every_released_purpose_still_seeds_a_draw():
    drawing = re.compile(r"\brng\.(key|generator|normal)\b|\bchoices\.(pick|free|up_to)\(|\bchance\(|\b_key\(choices")
    texts = (file.read_text("utf-8") for file in Path(kinoloom.__file__).parent.rglob("*.py"))
    nodes = (node for text in texts if drawing.search(text) for node in ast.walk(ast.parse(text)))
    calls = (node for node in nodes if isinstance(node, ast.Call) and drawing.search(ast.unparse(node)))
    found = {node.value for call in calls for node in ast.walk(call) if isinstance(node, ast.Constant)}
    assert PURPOSES - found == set()


def test_digest_keeps_the_bytes_of_fractions_paths_and_ranges():
    values = [Fraction(30000, 1001), Fraction(-3), Path("/a/b"), range(3), range(1, 9, 2), {"b": (1.5,), "a": None}]
    text = b'["30000/1001", "-3", "/a/b", "range(0, 3)", "range(1, 9, 2)", {"a": null, "b": [1.5]}]'
    assert digest(*values) == hashlib.sha256(text).hexdigest()[:32]


@pytest.mark.parametrize("value", [Caption("a"), Edges(1, 2), {1, 2}, b"a", np.int64(1), np.zeros(2), object()])
def test_digest_refuses_an_object_with_no_stored_form(value):
    with pytest.raises(TypeError, match=f"type {type(value).__name__} has no stored form"):
        digest("key", {"nested": [value]})
