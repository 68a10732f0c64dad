"""Checkpoints that torch wrote by itself, whose metadata holds the folder that they were written to."""

import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from kinoloom.io.tensors.distributed import CheckpointTensors


@pytest.mark.parametrize("kind", ["PosixPath", "WindowsPath"])
def test_a_checkpoint_that_holds_either_systems_path_opens(tmp_path, kind):
    weights = torch.arange(6.0)
    dcp.save({"weights": weights}, checkpoint_id=tmp_path)
    file, own = tmp_path / ".metadata", type(Path()).__name__.encode()
    written = pickle.dumps(pickle.loads(file.read_bytes()), protocol=3)  # which names classes in plain lines
    assert own in written
    file.write_bytes(written.replace(own, kind.encode()))
    assert CheckpointTensors(str(tmp_path))["weights"].equal(weights)
