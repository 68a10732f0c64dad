"""Our adapters against what ComfyUI's own loader made of their files."""

import re
from functools import cache

import pytest
import torch
from safetensors.torch import load_file

from kinoloom.engine.parallel.settings import ParallelSettings
from kinoloom.engine.parallel.world import World
from kinoloom.engine.training.settings import TrainSettings
from kinoloom.engine.weights.building import for_inference
from kinoloom.engine.weights.settings import StackedLora
from kinoloom.engine.weights.stacking import read_stack, stacked
from kinoloom.families.batch import Conditioning
from tests.upstream import comfyui
from tests.upstream.support import assert_matches, errors, vectors

RECORDED = vectors("comfyui")


@pytest.fixture(scope="module")
def family_of(tmp_path_factory):
    return cache(lambda name: comfyui.open_family(name, tmp_path_factory.mktemp(name)))


def assert_recorded(tensors, sketch):
    assert_matches(comfyui.joined(tensors), {"all": sketch}, 2e-5)


@torch.no_grad()
def predict(family, deltas=(), stack=()):
    world, (noisy, text) = World(torch.device("cpu"), ParallelSettings()), comfyui.inputs()
    network = for_inference(family, deltas, world, torch.float32, TrainSettings())
    with stacked(network, stack):
        return {"all": network(noisy[None], torch.tensor([comfyui.SIGMA]), [Conditioning("t2v", ({"text": text},))])}


@pytest.mark.parametrize("case", comfyui.EXPORTS)
@pytest.mark.parametrize("name", ["wan", pytest.param("hunyuan15", marks=pytest.mark.slow)])
def test_comfyui_applies_every_layer_of_an_export_and_predicts_as_we_do(name, case, family_of, tmp_path):
    family, recorded = family_of(name), RECORDED[name][case]
    delta, file = comfyui.export(family, case, tmp_path)
    tensors, changes = load_file(file), comfyui.changes(family, delta)
    assert_recorded(tensors, recorded["file"])
    assert not recorded["warnings"]
    assert recorded["patched"] == recorded["changed"] == len(changes)
    layers = {re.sub(r"^diffusion_model\.|\.(lora_\w+\.weight|\w+)$", "", key) for key in tensors}
    assert {f"{layer}.weight" for layer in layers} == changes.keys()
    assert_recorded(changes, recorded["changes"])
    if name == "wan":
        prediction = predict(family, [delta])
        assert_recorded(prediction, recorded["prediction"])
        assert errors(prediction, {"all": RECORDED[name]["base"]["prediction"]})["all"] > 5e-3


@pytest.mark.parametrize(("case", "chain"), [("distillation", [("distillation", 1.0)]), ("stack", comfyui.STACK)])
def test_stacked_files_predict_as_they_do_in_comfyui(case, chain, family_of, tmp_path):
    family, recorded = family_of("wan"), RECORDED["wan"][case]
    loras = [StackedLora(path=str(comfyui.export(family, name, tmp_path)[1]), strength=x) for name, x in chain]
    stack = read_stack(loras, family)
    assert recorded["warnings"] == ["lora key not loaded: diffusion_model.blocks.0.diff_m"]
    assert recorded["changed"] == len(dict(stack))
    assert_recorded(predict(family, stack=stack), recorded["prediction"])
