"""Whatever is exported can be trained from again."""

import pytest
import torch

from kinoloom.engine.weights.adapter_files import read_adapter
from kinoloom.engine.weights.deltas import stack
from kinoloom.families import FAMILIES
from tests.tools.export.deltas import adapter, exporter, pairs_of, tuned, updates


@pytest.mark.parametrize("name", [*FAMILIES.names(), "wan:2.2-i2v", "wan:2.1-flf2v", "kandinsky5:nabla"])
def test_every_format_loads_as_a_starting_adapter(name, miniature, tmp_path):
    family = miniature(name)
    delta = adapter(family, "blocks")
    for format in family.export_formats().dialects if ":" not in name else ["comfyui"]:
        export = exporter(family, format).adapter([delta], tmp_path / format)
        read = read_adapter(tmp_path / format, family)
        torch.testing.assert_close(updates(read), updates(delta))
        assert max(len(down) for down, _ in pairs_of(read).values()) == 2
        assert export.comparison.difference < 1e-5


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("hunyuan15", "diffusers"),
        ("omniweaving", "native"),
        ("hunyuan15", "comfyui"),
        ("wan", "comfyui"),
        ("wan", "native"),
        ("wan:2.1-flf2v", "kohya"),
        ("kandinsky5", "native"),
        ("cosmos", "native"),
    ],
)
def test_whole_weights_load_as_a_base_model(name, format, miniature, tmp_path):
    family = miniature(name)
    deltas = [tuned(family), adapter(family)]
    (path,) = exporter(family, format).weights(deltas, tmp_path).paths
    read = dict(miniature(name, transformer=str(path)).weights())
    torch.testing.assert_close(read, dict(stack(family.weights(), deltas)), atol=0, rtol=0)


def test_a_native_config_describes_a_model_that_came_from_diffusers(miniature, tmp_path):
    family = miniature("omniweaving", deepstack="off")
    (converted,) = exporter(family, "diffusers").weights([], tmp_path / "there").paths
    (native,) = exporter(miniature("hunyuan15", transformer=str(converted)), "native").weights([], tmp_path).paths
    again = miniature("hunyuan15", transformer=str(native))
    assert again.transformer_config.values == family.transformer_config.values
    torch.testing.assert_close(dict(again.weights()), dict(family.weights()), atol=0, rtol=0)


def test_only_the_trained_expert_is_written(miniature, tmp_path):
    family = miniature("wan:2.2-t2v", trains="low")
    weights = exporter(family, "native").weights([tuned(family, "transformer_2.")], tmp_path / "whole")
    delta = adapter(family, ("transformer_2.blocks.",))
    (lora,) = exporter(family, "diffusers").adapter([delta], tmp_path / "walk.safetensors").paths
    assert weights.paths == [tmp_path / "whole/transformer_2"]
    torch.testing.assert_close(updates(read_adapter(lora, family)), updates(delta))


def test_each_control_branch_of_a_multiview_model_has_a_native_file(miniature, tmp_path):
    branches = {"depth": miniature("cosmos").settings.path + "/controlnet"}
    family = miniature("cosmos", camera_count=2, controlnets=branches)
    deltas = [tuned(family)]
    plain, depth = exporter(family, "native").weights(deltas, tmp_path / "whole").paths
    again = miniature("cosmos", camera_count=2, transformer=str(plain), controlnets={"depth": str(depth)})
    torch.testing.assert_close(dict(again.weights()), dict(deltas[0].tensors), atol=0, rtol=0)
    delta = adapter(family, ("control_blocks",))
    exporter(family, "native").adapter([delta], tmp_path / "lora")
    torch.testing.assert_close(updates(read_adapter(tmp_path / "lora", family)), updates(delta))
