import hashlib
import threading

import pytest
import torch

from kinoloom.core.files import digest
from kinoloom.engine.weights import checksums


@pytest.mark.parametrize("cores", [1, 3])
def test_a_checksum_is_that_of_the_values_in_float32_on_any_number_of_cores(monkeypatch, cores):
    monkeypatch.setattr(checksums, "cores", lambda: cores)
    tensors = {f"net.{rows}": torch.randn(rows, 1000).bfloat16() for rows in (*range(1, 30), 2500)}
    expected = {name: hashlib.sha256(each.float().numpy().tobytes()).hexdigest() for name, each in tensors.items()}
    assert checksums.checksums(reversed(tensors.items())) == {"net": digest(expected)}


def test_tensors_are_hashed_side_by_side_and_few_are_held(monkeypatch):
    together, hashed = threading.Barrier(2, timeout=30), []

    def meet(tensor):
        together.wait()
        hashed.append(tensor)
        return ""

    def tensors():
        for number in range(40):
            assert number - len(hashed) <= 8
            yield f"net.{number}", torch.zeros(1)

    monkeypatch.setattr(checksums, "cores", lambda: 2)
    monkeypatch.setattr(checksums, "_checksum", meet)
    checksums.checksums(tensors())
    assert len(hashed) == 40
