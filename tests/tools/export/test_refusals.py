"""An export that is wrong, or would lose something, fails and leaves no file."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from kinoloom.core.errors import InputError, KinoloomError
from kinoloom.engine.weights.deltas import WeightDelta
from kinoloom.tools.export import checking, writing
from tests.tools.export.deltas import adapter, exporter, tuned


@pytest.fixture
def out(tmp_path):
    """A place in a folder that must still be empty afterwards."""
    yield tmp_path / "new" / "export"
    assert not list(tmp_path.iterdir())


def tamper(monkeypatch, change):
    """Change the tensors of a single file just before they are written."""

    def save(layouts, tensors, metadata):
        ((path, layout),) = layouts.items()
        stored = {name: each.to(layout[name].dtype).contiguous().clone() for name, each in tensors}
        save_file(change(stored), path, metadata)

    monkeypatch.setattr(writing, "write_tensor_files", save)


@pytest.mark.parametrize(
    "change",
    [
        lambda tensors: {name: each * 1.2 if name.endswith("alpha") else each for name, each in tensors.items()},
        lambda tensors: {name: each for name, each in tensors.items() if "1.ffn.2" not in name},
    ],
    ids=["wrong alpha", "lost layer"],
)
def test_a_wrong_adapter_is_caught_even_where_rounding_would_hide_it(change, miniature, out, monkeypatch):
    family = miniature("wan")
    tamper(monkeypatch, change)
    with pytest.raises(KinoloomError, match=r"the update of transformer\.blocks.* is not the trained one"):
        exporter(family, "comfyui", torch.bfloat16).adapter([adapter(family, "blocks", scale=1e-3)], out)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors | {"head.head.bias": tensors["head.head.bias"].flip(0)}, "proj_out.bias is not the"),
        (lambda tensors: tensors | {"stray": torch.ones(1)}, "its stray has no place"),
        (lambda tensors: {name: each for name, each in tensors.items() if name != "head.head.bias"}, "lacks proj_out"),
    ],
)
def test_wrong_weights_are_caught(change, message, miniature, out, monkeypatch):
    family = miniature("wan")
    tamper(monkeypatch, change)
    with pytest.raises(KinoloomError, match=message):
        exporter(family, "native", torch.bfloat16).weights([tuned(family)], out)


def test_predictions_beyond_the_tolerance_fail(miniature, out, monkeypatch):
    monkeypatch.setitem(checking.TOLERANCES, torch.bfloat16, 1e-4)
    with pytest.raises(KinoloomError, match=r"its predictions differ by \d\.\de-03"):
        exporter(miniature("wan"), "native", torch.bfloat16).weights([], out)


def test_a_weight_that_float16_cannot_hold_fails(miniature, out):
    family = miniature("wan")
    bias = dict(family.weights())["transformer.proj_out.bias"]
    with pytest.raises(KinoloomError, match="use --dtype float32"):
        exporter(family, "native", torch.float16).weights([WeightDelta({"transformer.proj_out.bias": bias + 1e5})], out)


def test_what_a_program_has_no_place_for_is_named(miniature, out):
    weaver, wan = miniature("omniweaving"), miniature("wan")
    with pytest.raises(InputError, match=r"no place for transformer\.mm_in.*model\.deepstack=off"):
        exporter(weaver, "diffusers").weights([], out)
    with pytest.raises(InputError, match=r"no place for transformer\.mm_in"):
        exporter(weaver, "comfyui").adapter([adapter(weaver)], out)
    with pytest.raises(InputError, match=r"has head\.head, but .* only blocks\.\*"):
        exporter(wan, "kohya").adapter([adapter(wan, ("proj_out", "to_q"))], out)
    with pytest.raises(InputError, match="no multiview model"):
        exporter(miniature("cosmos", camera_count=2), "diffusers").weights([], out)
    with pytest.raises(InputError, match="does not run this model; use one of diffusers, native"):
        exporter(miniature("cosmos"), "kohya")


def test_one_file_cannot_take_what_needs_a_folder(miniature, out):
    family, file = miniature("wan:2.2-t2v"), out.with_suffix(".safetensors")
    with pytest.raises(InputError, match=r"high_noise.* and low_noise.*name a folder"):
        exporter(family, "kohya").adapter([adapter(family, "blocks")], file)
    with pytest.raises(InputError, match="keeps whole weights in a folder"):
        exporter(family, "diffusers").weights([], file)


def test_an_update_where_nothing_was_trained_is_caught(miniature, out, monkeypatch):
    family = miniature("hunyuan15")
    tamper(
        monkeypatch, lambda tensors: {name: each + ("lora_up" in name) * (each == 0) for name, each in tensors.items()}
    )
    with pytest.raises(KinoloomError, match=r"it adapts .*to_k, which was not trained"):
        exporter(family, "comfyui").adapter([adapter(family, ("0.attn.to_q",))], out)


def test_only_an_earlier_export_is_replaced(miniature, tmp_path):
    family = miniature("wan")
    (tmp_path / "mine.safetensors").write_text("mine")
    with pytest.raises(InputError, match="is not an earlier export"):
        exporter(family, "kohya").weights([], tmp_path / "mine.safetensors")
    with pytest.raises(InputError, match="needs a folder there"):
        exporter(family, "kohya").weights([], tmp_path / "mine.safetensors/inside")
    for dtype in torch.float32, torch.float16:
        (folder,) = exporter(family, "diffusers", dtype).weights([], tmp_path).paths
    with pytest.raises(InputError, match="belongs to the run's base model"):
        exporter(miniature("wan", transformer=str(folder)), "diffusers").weights([], tmp_path)
    stored = load_file(folder / "diffusion_pytorch_model.safetensors")
    assert {tensor.dtype for tensor in stored.values()} == {torch.float16}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["mine.safetensors", "transformer"]
    assert (tmp_path / "mine.safetensors").read_text() == "mine"
