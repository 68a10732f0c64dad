"""Every phase of every family, traced at its released size with no storage."""

import pytest

import kinoloom
from kinoloom.core.machine import GIB
from tests.engine.forecast.jobs import real_recipe

PHASES = ["cache", "train", "validation", "sample", "export"]


@pytest.mark.parametrize(
    ("release", "size", "frames", "gpu", "host", "lossy"),
    [
        ("wan-a14b", (832, 480), 81, 16, 32, ["train.optimizer"]),
        ("wan-14b", (832, 480), 81, 16, 32, []),
        ("hunyuan15", (848, 480), 49, 16, 32, []),
        ("omniweaving", (848, 480), 49, 16, 32, []),
        ("wan-1.3b", (832, 480), 81, 8, 16, []),
        ("kandinsky5", (768, 512), 49, 16, 32, []),
        ("cosmos", (832, 480), 49, 16, 32, []),
    ],
)
def test_plan_finds_settings_for_a_lora_at_480p(tmp_path, release, size, frames, gpu, host, lossy):
    result = kinoloom.plan(real_recipe(tmp_path, release, size, frames), memory=gpu, host_memory=host)
    assert result["bucket"].startswith(f"{size[0]}×{size[1]}×{frames},")
    proposal = result["proposal"]
    assert list(result["phases"]) == list(proposal["phases"]) == PHASES
    assert proposal["lossy"] == lossy
    for phase, usage in proposal["phases"].items():
        assert 0.5 * GIB < usage["host_bytes"] < 0.9 * host * GIB
        assert usage["gpu_bytes"] == 0 if phase == "export" else 0.5 * GIB < usage["gpu_bytes"] < 0.9 * gpu * GIB
    assert proposal["phases"]["export"]["host_bytes"] < 4e9
