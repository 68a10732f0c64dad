"""The texts that are read from diffusers' source. It has reworded one before, which changes what a model is told."""

from hashlib import sha256

from kinoloom.families.common.literals import diffusers_constant
from kinoloom.families.cosmos import Cosmos
from kinoloom.families.hunyuan15.family import system_message
from kinoloom.families.kandinsky5.family import templates


def test_every_release_of_diffusers_within_our_bounds_gives_the_same_texts():
    texts = {
        "hunyuan15": system_message(),
        "kandinsky5 video": templates()["video"],
        "kandinsky5 image": templates()["image"],
        "kandinsky5 negative": diffusers_constant("kandinsky5/pipeline_kandinsky.py", "negative_prompt"),
        "cosmos negative": Cosmos.defaults["sampling"]["negative_prompt"],
    }
    assert {name: sha256(text.encode()).hexdigest()[:12] for name, text in texts.items()} == {
        "hunyuan15": "547f3e99c78b",
        "kandinsky5 video": "09efacd0c758",
        "kandinsky5 image": "04de998d6e83",
        "kandinsky5 negative": "0c7acab80fec",
        "cosmos negative": "6d7ca93077e7",
    }
