"""Wan 2.2's two experts, whose files differ only in their names and values."""

import shutil

import pytest
import torch

from kinoloom.core.errors import InputError
from kinoloom.families.common.files import read_tensors
from kinoloom.families.wan.experts import HIGH, LOW, named_expert
from tests.families.test_layouts import reopen
from tests.families.test_wan import open_model
from tests.miniatures import releases

RANGES = {HIGH: (0.875, 1.0), LOW: (0.0, 0.875)}


def assert_holds(family, folder, *experts):
    expected = {f"{part}.{name}": tensor for part in experts for name, tensor in read_tensors(folder / part)}
    torch.testing.assert_close(dict(family.weights()), expected, atol=0, rtol=0)


def alone(comfyui, location, key=HIGH):
    return comfyui | {HIGH: None, LOW: None} | {key: str(location)}


@pytest.mark.parametrize(
    ("location", "expert"),
    [
        ("wan2.2_t2v_high_noise_14B_fp8_scaled.safetensors", HIGH),
        ("Wan2.2-I2V-A14B-LowNoise-Q4_K_M.gguf", LOW),
        ("Wan2_2-T2V-A14B-LOW_fp8_e4m3fn_scaled_KJ.safetensors", LOW),
        ("Wan2.2-T2V-A14B/low_noise_model", LOW),
        ("HighNoise/model.gguf", HIGH),
        ("diffusers/transformer_2", LOW),
        ("low_noise_model/wan_high_noise.safetensors", HIGH),
        ("dreamMixWan22_i2vHigh.safetensors", HIGH),
        ("DreamWAN22I2V14B_softLowV9.safetensors", LOW),
        ("wan2.2_ti2v_5B_low_vram.safetensors", None),
        ("wan2.1_14B_low_vram.safetensors", None),
        ("wan2.2_a14b_flow_highres.safetensors", None),
        ("high_noise_and_low_noise_merged.safetensors", None),
    ],
)
def test_a_name_says_which_expert_it_is(location, expert):
    assert named_expert(f"/models/{location}", surely_one=False) == expert


def test_swapped_files_are_refused(comfyui):
    with pytest.raises(InputError, match=r"by its name .*low_noise.* is the low-noise one; .* exchange"):
        open_model(comfyui | {HIGH: comfyui[LOW], LOW: comfyui[HIGH]})


@pytest.mark.parametrize(
    "names", [("dreamMix_t2vHigh", "dreamMix_t2vLow"), ("mix_HN", "mix_LN"), ("high/model", "low/model")]
)
def test_so_are_those_whose_names_say_less(comfyui, tmp_path, names):
    high, low = (tmp_path / f"{name}.safetensors" for name in names)
    for part, file in ((HIGH, high), (LOW, low)):
        file.parent.mkdir(exist_ok=True)
        shutil.copy(comfyui[part], file)
    assert open_model(comfyui | {HIGH: str(high), LOW: str(low)}).experts == tuple(RANGES.values())
    with pytest.raises(InputError, match="if the files are swapped"):
        open_model(comfyui | {HIGH: str(low), LOW: str(high)})


@pytest.mark.parametrize("key", [HIGH, LOW])
def test_diffusers_folder_of_the_high_noise_expert_is_told_by_its_neighbour(comfyui, a14b, key):
    assert open_model(alone(comfyui, a14b / HIGH, key)).experts == (RANGES[HIGH],)


def test_one_file_twice_is_refused_under_any_name(comfyui, tmp_path):
    with pytest.raises(InputError, match="are the same weights"):
        open_model(comfyui | {LOW: comfyui[HIGH]})
    copy = shutil.copy(comfyui[HIGH], tmp_path / "low_noise.safetensors")
    with pytest.raises(InputError, match="are the same weights"):
        open_model(comfyui | {LOW: str(copy)}).check_weights()


def test_a_folder_with_the_files_of_both_is_not_read_as_one_model(comfyui, tmp_path):
    for part in (HIGH, LOW):
        shutil.copy(comfyui[part], tmp_path)
    with pytest.raises(InputError, match=r"holds more than one model, as \S*high_noise\S* and \S*low_noise"):
        open_model(alone(comfyui, tmp_path), trains="high").check_weights()


@pytest.mark.parametrize(
    ("expert", "key", "trains"), [(HIGH, HIGH, "both"), (LOW, HIGH, "both"), (LOW, HIGH, "low"), (LOW, LOW, "both")]
)
def test_one_expert_alone_learns_on_its_own_range(comfyui, a14b, capsys, expert, key, trains):
    family = open_model(alone(comfyui, comfyui[expert], key), trains=trains)
    assert family.experts == (RANGES[expert],)
    assert_holds(family, a14b, expert)
    assert "Samples are poor without the other" in "".join(capsys.readouterr())


def test_the_low_noise_file_as_transformer_is_what_learns(comfyui, a14b, tmp_path):
    path = shutil.copytree(a14b, tmp_path / "model", ignore=shutil.ignore_patterns(LOW))
    family = open_model({"family": "wan", "path": str(path), HIGH: comfyui[LOW], "trains": "low"})
    assert family.trained == (LOW,)
    assert_holds(family, a14b, HIGH, LOW)


def test_an_expert_that_cannot_be_told_is_asked_about(comfyui, a14b, tmp_path):
    file = shutil.copy(comfyui[LOW], tmp_path / "wan2.2_14B_tuned.safetensors")
    with pytest.raises(InputError, match="its name does not say which"):
        open_model(alone(comfyui, file))
    with pytest.raises(InputError, match=r"the expert under model\.path would learn"):
        open_model(alone(comfyui, file), path=str(a14b), trains="low")
    with pytest.raises(InputError, match="is the high-noise expert and no other is given"):
        open_model(alone(comfyui, comfyui[HIGH]), trains="low")
    assert_holds(open_model(alone(comfyui, file), trains="low"), a14b, LOW)


def test_an_expert_over_a_folder_of_wan_21_is_still_an_expert(comfyui, a14b, tmp_path):
    family = open_model(releases.wan_owner(a14b, tmp_path, experts=False), transformer=comfyui[LOW])
    assert family.experts == (RANGES[LOW],)
    assert_holds(family, a14b, LOW)


def test_a_folder_without_its_index_keeps_both_experts(a14b, tmp_path):
    path = shutil.copytree(a14b, tmp_path / "model", ignore=shutil.ignore_patterns("model_index.json"))
    table = {"family": "wan", "path": str(path)}
    assert open_model(table).experts == tuple(RANGES.values())
    assert_holds(open_model(table), a14b, HIGH, LOW)
    assert reopen(table, {}).experts == ((0.0, 1.0),), "a run that began as Wan 2.1 keeps its draws"
