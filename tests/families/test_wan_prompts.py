"""umT5's tokens, and the sampling defaults of each Wan model."""

from pathlib import Path

import pytest
import torch

from kinoloom.app.recipe import parse_recipe
from kinoloom.core.errors import InputError
from kinoloom.engine.cache.keys import CacheKeys
from kinoloom.families.base import TEXT, EncodeRequest
from kinoloom.families.common.encoders import load_tokenizer
from kinoloom.families.common.files import read_tensors
from kinoloom.families.wan import tokenizer
from tests.engine.weights.files import gguf, write_gguf
from tests.families.test_layouts import reopen
from tests.families.test_wan import CPU, open_model
from tests.families.test_wan_weights import assert_encode_alike
from tests.miniatures import hunyuan15, releases, wan

CAPTIONS = ["a cat", "a 猫", "a <unk> and <s>", "", "cat " * 200 + "猫"]


@pytest.fixture(params=["folder", "file"])
def family(request, a14b, comfyui):
    return open_model(comfyui if request.param == "file" else {"family": "wan", "path": str(a14b)})


def test_an_unknown_character_is_token_3(family):
    assert tokenizer.token_ids(family.umt5.processor, "a 猫") == [4, 5, 4, 3, 1]


def test_only_captions_whose_tokens_changed_have_new_keys(family, a14b, tmp_path, monkeypatch):
    stock, requests = load_tokenizer(a14b / "tokenizer"), [EncodeRequest(TEXT, text=caption) for caption in CAPTIONS]
    changed = [
        stock(caption, max_length=512, truncation=True)["input_ids"]
        != tokenizer.token_ids(family.umt5.processor, caption)
        for caption in CAPTIONS
    ]
    keys = CacheKeys(family, "float32", "float32", tmp_path)
    now = list(map(keys.of, requests))
    monkeypatch.setattr(family, "amendment", lambda request: None)
    assert [keys.of(request) != key for request, key in zip(requests, now, strict=True)] == changed
    assert (changed[0], changed[1], changed[-1]) == (False, True, False)


def test_the_encoder_says_once_that_it_encodes_such_captions_again(family, capsys):
    encoder = family.encoder(TEXT).load(CPU, torch.float32)
    for caption in "a cat", "a 猫", "a 犬":
        encoder(EncodeRequest(TEXT, text=caption), [])
    said = "".join(capsys.readouterr())
    assert said.count("encoded again") == 1
    assert "a 猫" in said


def test_a_gguf_file_gives_its_own_tokenizer_and_asks_no_hub(comfyui, a14b, hub, tmp_path):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.T5ENCODER, 2)
    tensors = {names.get_name(name, [".weight"]): tensor for name, tensor in read_tensors(a14b / "text_encoder")}
    pieces = releases.UMT5_PIECES
    vocabulary = {"tokenizer.ggml.tokens": pieces, "tokenizer.ggml.scores": [-1.0] * len(pieces)}
    write_gguf(file := tmp_path / "umt5.gguf", tensors, "Q8_0", "t5encoder", lambda *_: False, vocabulary)
    lone = open_model(comfyui, text_encoder=str(file))
    assert_encode_alike(lone, open_model(comfyui), EncodeRequest(TEXT, text="a cat and a 猫"))
    assert (lone.umt5.processor, hub.requests) == (file, 0)


def test_a_damaged_tokenizer_in_a_file_is_refused(tmp_path):
    file = releases.save({"spiece_model": releases.as_tensor(b"no model")}, tmp_path / "umt5.safetensors")
    with pytest.raises(InputError, match=r"The tokenizer in .* is damaged"):
        tokenizer.load(Path(file))


@pytest.mark.parametrize(
    ("variant", "folder", "expected"),
    [
        ("2.1-t2v", "model", (50, 5, 5)),
        ("2.1-i2v", "I2V-480P", (40, 3, 5)),
        ("2.1-i2v", "I2V-720P", (40, 5, 5)),
        ("2.1-flf2v", "model", (50, 16, 5)),
        ("2.2-t2v", "model", (40, 12, (3, 4))),
        ("2.2-i2v", "model", (40, 5, 3.5)),
        ("2.2-5b", "model", (50, 5, 5)),
    ],
)
def test_a_new_run_samples_as_wan_does(tmp_path, variant, folder, expected):
    table = wan.make(tmp_path / folder, variant)
    recipe = parse_recipe({"output": "run", "model": table, "data": [{"source": "clips"}]}, tmp_path, "recipe")
    new, early = (recipe.suited_to(reopen(table, sources)).sampling for sources in (None, {}))
    assert (new.steps, new.shift, new.guidance) == expected
    assert new.negative_prompt.startswith("色调艳丽")
    assert (early.steps, early.shift, early.guidance, early.negative_prompt) == (50, 5, 5, "")


def test_validation_takes_the_shift_of_sampling(tmp_path):
    table = hunyuan15.make(tmp_path)
    values = {"output": "run", "model": table, "data": [{"source": "clips"}], "sampling": {"shift": 9.0}}
    recipe = parse_recipe(values, tmp_path, "recipe").suited_to(open_model(table))
    assert recipe.validation.over(recipe.sampling).shift == 9
