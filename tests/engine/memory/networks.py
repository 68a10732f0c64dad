"""Trainers of small networks, on made-up samples."""

from dataclasses import replace

import torch

from benchmarks.models import make_trainer, open_model
from kinoloom.core import rng
from kinoloom.engine.forecast.workload import Workload
from kinoloom.engine.training.trainer import RankBatch
from kinoloom.engine.weights.settings import LoraSettings

LORA = LoraSettings(rank=4)


def workload_of(model=None, lora=None, size=(32, 32), frames=9):
    family = open_model(model or {"family": "nano", "blocks": 4, "heads": 2})
    audio = family.geometry.audio
    return Workload(
        family, lora, frozenset(family.tasks), size, frames, audio_fps=24 if audio and audio.native else None
    )


def trainer_of(workload, device="cpu", **train):
    trainer = make_trainer(workload, device, **{"batch": 2, "micro_batch": 2, "checkpointing": "none"} | train)
    for name, weight in trainer.weights.items():
        if "lora_B" in name:  # at zero it would hide the gradient of lora_A
            values = rng.generator(name).normal(0, 0.02, tuple(weight.shape))
            weight.data.copy_(torch.from_numpy(values))
    return trainer


def rank_batch_of(workload, trainer, captions=(5, 9)):
    """One micro-batch, with a caption of each length."""
    sample = workload.sample(trainer.network)
    (states,) = sample.conditioning.embeddings
    cut = ({name: each[:n] if name == "text" else each for name, each in states.items()} for n in captions)
    conditionings = [replace(sample.conditioning, embeddings=(embeddings,)) for embeddings in cut]
    return RankBatch([replace(sample, conditioning=conditioning) for conditioning in conditionings], sample, 1)


def gradients(workload, trainer, captions=(5, 9)):
    """The losses, and all gradients as one vector."""
    _, losses = trainer.backward(1, rank_batch_of(workload, trainer, captions))
    grads = torch.cat([weight.grad.flatten() for weight in trainer.weights.values() if weight.grad is not None])
    trainer.network.zero_grad()
    return losses["velocity"], grads


def errors(ours, theirs):
    return [((a - b).norm() / b.norm()).item() for a, b in zip(ours, theirs, strict=True)]
