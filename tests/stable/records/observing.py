"""What is observed of a recipe and its run. Only this file knows Kinoloom's insides, and it may follow them."""

import json
import tomllib
from pathlib import Path

import torch

import kinoloom
from kinoloom.app.commands.common import draws_of, family_of
from kinoloom.app.recipe import load_recipe
from kinoloom.app.runs.fingerprint import resume_fingerprint
from kinoloom.core.files import digest
from kinoloom.core.workers import Ranks
from kinoloom.engine.cache.cache import Cache
from kinoloom.engine.cache.fetch import example_requests
from kinoloom.tools.evaluation.examples import identity
from tests.support import metrics

STEPS = (1, 2, 3, 4, 5, 200_000)


def observe(path):
    """The draws of some steps with their cache keys, and the resume fingerprint of step 1 but for the weights."""
    recipe = load_recipe(path)
    family = family_of(recipe)
    draws = draws_of(recipe, family, Ranks())
    keys = Cache(family, recipe.cache, torch.device("cpu")).keys
    encoders = {name: keys.encoder(name) for name in ("vae", "text")}
    found = {
        "draws": [{"step": step, **_draw(draws.at(step, slot), family, keys)} for step in STEPS for slot in (0, 1)],
        "tasks": " ".join(draws.plan.at(step)[0].task for step in range(1, 25)),
        "fingerprint": resume_fingerprint(recipe, family, draws.corpus, 1, encoders=encoders),
    }
    return json.loads(json.dumps(found))


def _draw(draw, family, keys):
    example, target = draw.example, draw.example.targets[0]
    return {
        "clip": example.clip,
        "window": f"{target.frames[0]}-{target.frames[-1]} from {target.start} at {target.fps}",
        "captions": example.spec.captions,
        "conditions": [condition.name for condition in example.spec.conditions],
        "sigma": f"{draw.sigma:.6f}",
        "seed": draw.key,
        "example": digest(identity(example), [mask.identity() for mask in example.masks])[:12],
        "keys": " ".join(keys.of(request)[:12] for request in example_requests(family, example)),
    }


def filled_in(path):
    """The values in the recipe that a run stored, and those that it would resume with, by table and key."""
    recipe = load_recipe(path, ["train.steps=1"])
    texts = Path(recipe.output, "recipe.toml").read_text(), recipe.suited_to(family_of(recipe)).to_toml()
    tables = ("train", "lora", "parallel", "sampling", "validation", "eval")
    return [{(name, key): each for name in tables for key, each in tomllib.loads(text)[name].items()} for text in texts]


def outcome(run):
    """A finished run's losses, and the names of what its last checkpoint holds."""
    from torch.distributed.checkpoint import FileSystemReader

    last = max(Path(run).glob("checkpoints/step-*"))
    held_out = [json.loads(line) for log in Path(run).glob("held_out.jsonl") for line in log.read_text().splitlines()]
    return {
        "losses": [loss for (loss,) in metrics(run, "loss")] + [entry["loss"] for entry in held_out[-1:]],
        "tensors": digest(sorted(FileSystemReader(last).read_metadata().state_dict_metadata)),
    }


def picture(run):
    """The mean brightness of each 8×8 square of a sampled image."""
    (file,) = kinoloom.sample(run, prompt="red", frames=1, size=(32, 32), out=Path(run, "picture.png"))
    return kinoloom.read_video(file).reshape(4, 8, 4, 8, 3).mean((1, 3, 4)).round(1).ravel().tolist()
