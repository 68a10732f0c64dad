"""A guidance for each of two experts."""

import pytest

import kinoloom
from kinoloom.engine.sampling.settings import SamplingSettings, ValidationSettings
from kinoloom.families.wan.network import WanNetwork
from tests.miniatures import wan
from tests.support import write_clips, write_recipe


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    model, train = wan.make(folder / "model", "2.2-t2v"), {"steps": 1, "batch": 1}
    sampling = {"guidance": [3, 4], "shift": 1.0}
    clips, tables = write_clips(folder / "clips", 1), {"data": {"frames": [5]}, "lora": {"rank": 1}}
    return kinoloom.train(write_recipe(folder, clips, model=model, train=train, sampling=sampling, **tables))


def test_the_second_of_a_pair_serves_from_the_boundary_up():
    settings = ValidationSettings.parse({"guidance": [3, 4]}).over(SamplingSettings())
    assert [settings.guidance_at(sigma, 0.875) for sigma in (0.1, 0.874, 0.875, 1.0)] == [3, 3, 4, 4]
    guided = [SamplingSettings.parse({"guidance": each}).guided for each in (1, [1, 1], [1, 2], 0)]
    assert guided == [False, False, True, True]


@pytest.mark.parametrize(("pair", "high"), [("[1,4]", [True, True, False]), ("[4,1]", [True, False, False])])
def test_only_the_guided_expert_runs_the_negative_prompt(experts, tmp_path, monkeypatch, pair, high):
    sigmas, forward = [], WanNetwork.forward

    def spy(self, x, sigma, conditionings):
        sigmas.append(sigma.item())
        return forward(self, x, sigma, conditionings)

    monkeypatch.setattr(WanNetwork, "forward", spy)
    kinoloom.sample(experts, f"sampling.guidance={pair}", prompt="a", out=tmp_path / "a.mp4")
    assert [sigma >= 0.875 for sigma in sigmas] == high


def test_a_pair_is_one_point_of_a_sweep_and_shows_in_the_report(experts):
    (cell,) = kinoloom.evaluate(experts)["cells"]
    assert "_guidance-3+4_" in cell["file"]
    assert "guidance [3.0, 4.0]" in (experts / "report.html").read_text()


def test_a_pair_is_refused_for_a_model_without_experts(tmp_path):
    recipe = write_recipe(tmp_path, "clips", validation={"guidance": [3, 4]})
    with pytest.raises(kinoloom.InputError, match=r"validation.guidance is \[3.0, 4.0\].*give one number"):
        kinoloom.train(recipe)
