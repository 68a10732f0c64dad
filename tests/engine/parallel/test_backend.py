"""The backend that ranks ask for. No GPU and no other rank is needed to see it."""

from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist

from kinoloom.engine.parallel import world
from kinoloom.engine.parallel.settings import ParallelSettings


@pytest.mark.parametrize(
    ("device", "has_nccl", "backend"), [("cuda", True, "nccl"), ("cuda", False, "gloo"), ("cpu", True, "gloo")]
)
def test_nccl_is_used_only_for_gpus_and_where_torch_has_it(monkeypatch, device, has_nccl, backend):
    starting = Mock(side_effect=InterruptedError)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(world, "default_device", lambda: torch.device(device))
    monkeypatch.setattr(torch.cuda, "set_device", Mock())
    monkeypatch.setattr(dist, "is_nccl_available", lambda: has_nccl)
    monkeypatch.setattr(dist, "rendezvous", lambda *_, **__: iter([(Mock(), 0, 2)]))
    monkeypatch.setattr(world, "_fresh_store", Mock())
    monkeypatch.setattr(dist, "init_process_group", starting)
    with pytest.raises(InterruptedError), world.join(ParallelSettings()):
        pass
    assert starting.call_args.args == (backend,)
