from importlib import import_module

import pytest

from tests.engine.memory.networks import LORA, workload_of

OTHERS = [pytest.param(name, marks=pytest.mark.slow) for name in ("wan", "kandinsky5", "cosmos", "ltx2")]


@pytest.fixture(scope="session", params=["nano", *OTHERS])
def adapted(request, tmp_path_factory):
    """A LoRA of each kind of block. Hunyuan's and OmniWeaving's are nano's."""
    if request.param == "nano":
        return workload_of(lora=LORA)
    model = import_module(f"tests.miniatures.{request.param}").make(tmp_path_factory.mktemp(request.param))
    return workload_of(model, LORA)
