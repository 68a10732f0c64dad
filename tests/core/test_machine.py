import pytest
import torch

from kinoloom.core import machine
from kinoloom.core.machine import GIB, Machine


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/jobs/7\n", {"jobs/7/memory.max": "max\n", "jobs/memory.max": f"{GIB}\n"}),
        ("0::/outside/the/container\n", {"memory.max": f"{GIB}\n"}),
        ("5:cpu:/a\n4:memory:/a\n", {"memory/a/memory.limit_in_bytes": f"{GIB}\n"}),
    ],
)
def test_a_containers_limit_is_the_hosts_memory_and_ranks_share_it(tmp_path, monkeypatch, membership, files):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert Machine.of(torch.device("cpu")) == Machine(GIB // 2)
