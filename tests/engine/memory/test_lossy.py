"""What saves memory at the price of an error, and how large that is."""

import os
import socket
import subprocess
import sys

import pytest
import torch

import kinoloom
from kinoloom.core.settings.marks import Mark
from kinoloom.engine.memory import adamw8bit
from kinoloom.engine.memory.quantization import QuantizedLinear
from kinoloom.engine.training.settings import TrainSettings
from kinoloom.io.tensors.distributed import CheckpointTensors
from tests.engine.memory.networks import LORA, errors, gradients, rank_batch_of, trainer_of, workload_of
from tests.engine.memory.ranks import CASES
from tests.support import metrics, write_clips, write_recipe


def test_fp8_equals_ordinary_layers_that_hold_the_rounded_weights():
    workload = workload_of(lora=LORA)
    plain, narrow = trainer_of(workload), trainer_of(workload, fp8=True)
    ours = gradients(workload, narrow)
    loss, gradient = errors(ours, gradients(workload, plain))
    print(f"fp8: loss {loss:.2%}, gradient {gradient:.2%}")
    assert loss < 0.01 and 0 < gradient < 0.1

    pairs = zip(narrow.network.modules(), plain.network.modules(), strict=True)
    layers = [(stored, wide) for stored, wide in pairs if isinstance(stored, QuantizedLinear)]
    assert len(layers) == 4 * 14
    for stored, wide in layers:
        rounded = stored.weight.float() * stored.scale
        assert stored.weight.element_size() == 1 and errors([rounded], [wide.weight])[0] < 0.027
        wide.weight.copy_(rounded)
    assert max(errors(ours, gradients(workload, plain))) < 1e-6


def test_nf4_moves_the_loss_little():
    workload = workload_of(lora=LORA)
    loss, gradient = errors(*(gradients(workload, trainer_of(workload, nf4=nf4)) for nf4 in (True, False)))
    print(f"nf4: loss {loss:.2%}, gradient {gradient:.2%}")
    assert loss < 0.01 and 0 < gradient < 0.25


def test_fp8_weights_can_be_swapped():
    workload = workload_of(lora=LORA)
    kept, swapped = (trainer_of(workload, fp8=True, swap_blocks=count, checkpointing="full") for count in (0, 4))
    assert errors(gradients(workload, swapped), gradients(workload, kept)) == [0, 0]


def test_only_lossy_settings_are_part_of_a_runs_past():
    plain = TrainSettings().marked(Mark.STEP)
    assert TrainSettings(compile=True, swap_blocks=3, profile=2).marked(Mark.STEP) == plain
    assert plain not in (
        TrainSettings(fp8=True).marked(Mark.STEP),
        TrainSettings(optimizer="adamw8bit").marked(Mark.STEP),
    )


def test_8_bit_moments_follow_adamw_in_about_a_quarter_of_the_memory(monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("the network was touched"))
    workload, moved, sizes = workload_of(), [], []
    for optimizer in ("adamw8bit", "adamw"):
        trainer = trainer_of(workload, optimizer=optimizer, learning_rate=1e-4)
        start = torch.nn.utils.parameters_to_vector(trainer.weights.values()).detach()
        for step in range(1, 11):
            trainer.step(step, rank_batch_of(workload, trainer))
        moved.append(torch.nn.utils.parameters_to_vector(trainer.weights.values()).detach() - start)
        sizes.append(sum(each.nbytes for each in trainer.optimizer.state.values()))
    (error,) = errors(moved[:1], moved[1:])
    print(f"adamw8bit: movement {error:.2%}, state {sizes[0] / sizes[1]:.0%}")
    assert 0 < error < 0.1 and sizes[0] < 0.3 * sizes[1]


def test_rows_take_the_same_8_bit_step_however_they_are_shared():
    options = {"lr": 0.1, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.01}
    start, grads, results = torch.randn(7, 96), torch.randn(3, 7, 96), []
    for shares in ([slice(7)], [slice(4), slice(4, 7)]):
        weight = start.clone()
        state = adamw8bit.initial_state(weight)
        for step, grad in enumerate(grads):
            for rows in shares:
                own = {part: each[rows] for part, each in state.items()}
                adamw8bit.update(weight[rows], grad[rows], torch.tensor(float(step)), own, **options)
        results.append(weight)
    assert torch.equal(*results) and not torch.equal(results[0], start)


@pytest.mark.slow
def test_8_bit_state_survives_a_resume(tmp_path):
    clips, train = write_clips(tmp_path / "clips", 2), {"optimizer": "adamw8bit"}
    whole = kinoloom.train(write_recipe(tmp_path, clips, name="whole", train=train))
    recipe = write_recipe(tmp_path, clips, train=train)
    kinoloom.train(recipe, "train.steps=2")
    assert metrics(kinoloom.train(recipe), "loss") == metrics(whole, "loss")


@pytest.mark.slow
def test_two_ranks_take_the_same_steps_and_their_state_loads_on_one(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    for name, launcher in {"one": [], "two": torchrun}.items():
        command = [sys.executable, *launcher, "-m", "tests.engine.memory.ranks", tmp_path / name]
        subprocess.run(command, check=True, timeout=300, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    for name, (lora, train) in CASES.items():
        one, two = (torch.load(tmp_path / ranks / f"{name}.pt") for ranks in ("one", "two"))
        assert two == pytest.approx(one, rel=1e-5)
        states = [trainer_of(workload_of(lora=lora), **train).state() for _ in range(2)]
        for state, ranks in zip(states, ("one", "two"), strict=True):
            CheckpointTensors(str(tmp_path / ranks / name)).load_into(state)
        assert errors(*([torch.cat([x.flatten().float() for x in state.values()])] for state in states))[0] < 0.01
