"""Stored embeddings against Python's own unpickler, and the pickled table of contents of a checkpoint."""

import pickle
import pickletools
import zipfile
from collections import OrderedDict
from io import BytesIO

import numpy as np
import pytest
import torch

from kinoloom.io.pickles import load
from kinoloom.io.tensors.distributed import CheckpointTensors, start_saving, wait_for
from tests.fuzz.mutation import NUMBERS, damaged
from tests.io.storage.test_pickles import bombs, saved

pytestmark = pytest.mark.filterwarnings("ignore:invalid (octal )?escape sequence")

SHARED = [1.5, "犬", b"\xff"]
PLAIN = {"a": [SHARED, SHARED, (1, 2**70, None)], (1, "b"): {True: -3}}
ARRAYS = [{"a": np.arange(6, dtype=np.float16).reshape(2, 3).T, "b": np.float32(2)}, {1, 2}, OrderedDict(c=1j)]
TENSORS = {"a": torch.arange(6.0).reshape(2, 3)[:, 1:], "b": torch.ones(2, dtype=torch.bfloat16)}
OPCODES = [opcode.code.encode("latin1") for opcode in pickletools.opcodes]


class WithoutNames(pickle._Unpickler):
    def find_class(self, module, name):
        raise LookupError


def respelled(data, chance):
    """A pickle with whole opcodes repeated, dropped or replaced, or with other numbers in it."""
    found = list(pickletools.genops(data))
    ends = [*(start for *_, start in found[1:]), len(data)]
    steps = [data[start:end] for (code, _, start), end in zip(found, ends, strict=True) if code.name != "FRAME"]
    for _ in range(chance.randint(1, 2)):
        at = chance.randrange(len(steps))
        if steps[at][:1] in (pickle.BININT, pickle.BININT1, pickle.BININT2):
            steps[at] = pickle.dumps(chance.choice(NUMBERS), 2)[2:-1]
        else:
            steps[at] = chance.choice([b"", steps[at] * 2, chance.choice(steps), chance.choice(OPCODES)])
    return b"".join(steps)


def variant(data, chance):
    return damaged(data, chance, OPCODES) if chance.random() < 0.5 else respelled(data, chance)


def zipped(entries):
    with zipfile.ZipFile(file := BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in entries.items():
            archive.writestr(name, data)
    return file.getvalue()


def test_pickles(fuzz):
    with zipfile.ZipFile(BytesIO(saved(TENSORS))) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    files = [zipped(entries), saved(TENSORS, _use_new_zipfile_serialization=False)]

    def case(chance):
        match chance.randrange(4):
            case 0:
                data = damaged(chance.choice(files), chance, OPCODES)
            case 1:
                data = zipped(entries | {"archive/data.pkl": variant(entries["archive/data.pkl"], chance)})
            case _:
                data = variant(pickle.dumps(chance.choice([PLAIN, ARRAYS]), chance.randint(0, 5)), chance)
        found = load(data, "item")
        assert "kinoloom" not in repr(found)
        try:
            expected = WithoutNames(BytesIO(data), encoding="latin1").load()
        except (LookupError, pickle.UnpicklingError):  # it holds arrays, which only our reader may build from damage
            return
        if expected != 0x1950A86A20F9469CFC6C:  # the first of the pickles in torch's older format
            np.testing.assert_equal(found, expected)

    fuzz(case, 600)


HEAVY = b"(" + b"K\1" * 100_000 + b"t"
BOMBS = {
    "a long key used often": b"\x80\x04}" + HEAVY + b"\x94Ns" + b"h\0Ns" * 100_000 + b".",
    "a long number used often": b"\x80\x04}\x8b\0\0\4\0" + b"\1" * 2**18 + b"\x94Ns" + b"h\0Ns" * 100_000 + b".",
    "a set made often": b"\x80\x04cbuiltins\nset\n\x94]" + HEAVY + b"a\x85\x94" + b"h\0h\1R0" * 50_000 + b".",
    "a list in itself": b"\x80\x04]\x94h\0a.",
    "nested lists": b"\x80\x04" + b"]" * 50_000 + b"a" * 49_999 + b".",
    "a far place in the memo": b"\x80\x04]r\xff\xff\xff\x7f0.",
}


@pytest.mark.parametrize("data", [*BOMBS.values(), *bombs()], ids=len)
def test_bombs(refusal, tmp_path, data):
    assert "a.pkl" in refusal(load, data, "a.pkl")
    (tmp_path / ".metadata").write_bytes(data)
    assert str(tmp_path) in refusal(CheckpointTensors, str(tmp_path))


def test_checkpoints(fuzz, tmp_path):
    wait_for(start_saving(TENSORS, str(tmp_path), None)[0])
    whole = (tmp_path / ".metadata").read_bytes()
    assert CheckpointTensors(str(tmp_path))["a"].equal(TENSORS["a"])

    def case(chance):
        (tmp_path / ".metadata").write_bytes(variant(whole, chance))
        for name, tensor in CheckpointTensors(str(tmp_path)).items():
            if name in TENSORS and tensor.numel():
                assert tensor.equal(TENSORS[name].to(tensor.dtype))

    fuzz(case)


def test_a_checkpoint_cannot_alter_the_classes_that_it_names(refusal, tmp_path):
    named = b"\x80\x04ctorch.distributed.checkpoint.metadata\nMetadata\n"
    (tmp_path / ".metadata").write_bytes(named + b"N}Valtered\nK\1s\x86b.")
    assert refusal(CheckpointTensors, str(tmp_path))
    assert not hasattr(torch.distributed.checkpoint.Metadata, "altered")
