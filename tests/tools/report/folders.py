"""Run folders and data sets made by hand, so that no model is loaded."""

import json
import math
import shutil

import numpy as np
import tomli_w

from kinoloom.app.commands.common import open_corpus
from kinoloom.engine.checkpoint.log import Log
from kinoloom.engine.checkpoint.run import Run
from kinoloom.tools.report.data import describe
from tests.support import write_clip, write_manifest, write_recipe

MARKUP = "</script><img src=x onerror=\"document.title='broken'\"> & <b>bold</b> {{ 7 * 7 }}"
ODD_NAME = "<i>a #1 50%? 猫"


def write_data(folder):
    """A recipe over a manifest with every kind of condition, a caption of markup, and two rows that are rejected."""
    clips = folder / "clips"
    manifest = write_manifest(clips, 4)
    (clips / "empty.mp4").touch()
    rows = [json.loads(line) for line in manifest.read_text().splitlines()]
    rows[0] |= {"video": write_clip(clips / f"{ODD_NAME}.mp4", 50).name, "caption": MARKUP, "mask": "0-subject.png"}
    rows += [
        {"video": "empty.mp4", "caption": "nothing"},
        {"video": write_clip(clips / "short.mp4", 9, frames=3).name, "caption": "brief"},
    ]
    manifest.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return write_recipe(folder, manifest, data={"tasks": {"i2v": 1, "control": 1}, "controls": ["depth", "edge"]})


def write_metrics(run, steps, spike=None):
    noise = np.random.default_rng(steps).lognormal(0, 0.1, (steps, 3)).tolist()
    with run.metrics.path.open("w") as file:
        for step, (first, second, third) in enumerate(noise, 1):
            entry = {
                "step": step,
                "task": "t2v" if step % 3 else "i2v",
                "samples": [MARKUP, "twice.mp4", "twice.mp4"] if step == spike else [f"{step % 7}.mp4", "other.mp4"],
                "sample_losses": [0.2, 2.5, 0.3] if step == spike else [0.1, 0.1],
                "loss": 1.0
                if step == spike
                else first * (0.1 + 0.05 * bool(step % 3) + 1.6 * math.exp(-9 * step / steps)),
                "grad_norm": second / step**0.3,
                "learning_rate": 2e-3 * min(step / 20, 1),
                "seconds": third / 4,
                "data_wait_seconds": second / 200,
                "tokens_per_second": 9000 / third,
                "peak_memory_bytes": 8e8,
            }
            file.write(json.dumps(entry) + "\n")


def write_bare_run(folder):
    run = Run(folder)
    run.write_record({"id": folder.name, "model": {"family": "nano"}, "shape": {"size": [32, 32]}})
    return run


def write_run(folder, recipe, *, steps=300, learning_rate=0.002):
    """A run with every part. Its samples are two prompts at three steps, and its sweep is of two guidances."""
    run = write_bare_run(folder)
    write_metrics(run, steps, spike=steps - 50)
    tables = {"model": {"family": "nano"}, "train": {"steps": steps, "learning_rate": learning_rate}}
    run.recipe.write_text(tomli_w.dumps({"output": str(folder), **tables, "validation": {"prompts": [MARKUP]}}))
    (folder / "data.json").write_text(json.dumps(describe(open_corpus(recipe))))
    run.damage.append({"step": 7, "clip": "torn.mp4", "reason": "torn.mp4 ends early; copy it again."})
    clips = recipe.parent / "clips"

    def video(place, name, number):
        place.mkdir(parents=True, exist_ok=True)
        return shutil.copy(clips / f"{number % 2 * 2}{'-source' * (number > 1)}.mp4", place / name).name

    for turn, loss in enumerate((0.5, 0.25, 0.3), 1):
        step = turn * steps // 3
        parts = {"tasks": {"t2v": loss, "i2v": loss / 2}, "sigmas": {"0.1": loss * 2, "0.9": loss / 3}}
        Log(folder / "held_out.jsonl").append({"step": step, "loss": loss, "windows": 8, **parts})
        place = run.samples / f"step-{step:08d}"
        inputs = [{"name": "first_frame", "file": "inputs/0001-0.png"}]
        write_clip(place / inputs[0]["file"], 0, frames=1)
        entries = [
            {"file": video(place, "0000.mp4", turn), "prompt": MARKUP, "task": "t2v", "inputs": []},
            {"file": video(place, "0001.mp4", 0), "prompt": "a square moves right", "task": "i2v", "inputs": inputs},
        ]
        (place / "samples.json").write_text(json.dumps(entries))

    place = folder / "eval" / "sweep"
    cells = [
        {
            "file": video(place, f"{ODD_NAME} {item} {guidance}.mp4", item),
            "item": item,
            "prompt": f"swept prompt {item}",
            "task": "t2v",
            "inputs": [],
            "settings": {"step": steps, "seed": 0, "guidance": guidance},
            "scores": {"psnr": 20.0 + guidance},
        }
        for guidance in (1.5, 4.5)
        for item in (0, 1)
    ]
    groups = [
        {
            "settings": {"guidance": guidance},
            "scores": {"psnr": {"mean": 20 + guidance, "low": 19, "high": 26, "count": 2}},
        }
        for guidance in (1.5, 4.5)
    ]
    losses = [{"step": steps, "loss": 0.321, "windows": 3, "clips": 1, "low": None, "high": None}]
    results = {"title": "A sweep", "cells": cells, "groups": groups, "losses": losses, "left_out": ["gone.mp4 is gone"]}
    (place / "results.json").write_text(json.dumps(results))
    return run
