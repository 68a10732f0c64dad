"""A small project whose files each have two versions, and what an undisturbed run of it gives."""

import shutil
import tomllib
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp

import tomli_w
from safetensors.torch import load, load_file, save

import kinoloom
from kinoloom.engine.checkpoint.run import Run
from tests.data.formats.shards.tars import archive
from tests.miniatures import wan
from tests.support import metrics, write_clip, write_recipe

LAST_STEP = 6
FILES = {
    "base": "model/transformer/diffusion_pytorch_model.safetensors",
    "vae": "model/vae/diffusion_pytorch_model.safetensors",
    "clip": "clips/a.mp4",
    "caption": "clips/a.txt",
    "shard": "shard.tar",
}


@dataclass(frozen=True)
class History:
    """All that a run's steps may depend on."""

    seed: int
    edited: frozenset[str] = frozenset()
    """The `FILES` that are in their second version."""
    origin: "Origin | None" = None

    @property
    def rank(self):
        """A lower one than an earlier run's makes that run's LoRA a part of the base."""
        return 4 if not self.origin else self.origin.history.rank if self.origin.is_branch else 2

    @property
    def overrides(self):
        return [f"seed={self.seed}", f"lora.rank={self.rank}"]


@dataclass(frozen=True)
class Origin:
    """The checkpoint that a run starts from: by `train.branch_from`, or else by `model.path`."""

    history: History
    step: int
    is_branch: bool

    def override(self, location):
        return f"{'train.branch_from' if self.is_branch else 'model.path'}={location}"


class Projects:
    """Makes copies of the project, and trains each history once, undisturbed and with a cache of its own."""

    def __init__(self, folder):
        self.folder, self.template = folder, folder / "template"
        model = wan.make(self.template / "model", "2.1-t2v") | {"path": "./model"}
        videos = [write_clip(folder / f"{number}.mp4", number, frames=5, fps=16).read_bytes() for number in range(4)]
        size = max(map(len, videos))
        self.versions = {
            "clip": videos[:2],
            "caption": [b"a red square", b"a tan square"],
            "shard": [archive([("b.mp4", each.ljust(size, b"\0")), ("b.txt", "a square")]) for each in videos[2:]],
        }
        for name in ("base", "vae"):
            first = (self.template / FILES[name]).read_bytes()
            self.versions[name] = [first, save({key: value * 1.1 for key, value in load(first).items()})]
        (self.template / "clips").mkdir()
        train = {"batch": 1, "save_every": 1, "keep": 2, "optimizer": "adamw", "check_memory": False}
        train["outage_minutes"] = 0  # some of the failures never end
        recipe = write_recipe(self.template, "clips", data={"frames": [5]}, model=model, train=train, lora={})
        tables = tomllib.loads(recipe.read_text())
        tables["data"].append(tables["data"][0] | {"source": "shard.tar"})
        recipe.write_text(tomli_w.dumps(tables))
        self._runs, self._exports = {}, {}

    def new(self):
        self._put(frozenset())
        return Path(shutil.copytree(self.template, mkdtemp(dir=self.folder), dirs_exist_ok=True))

    def losses(self, history):
        return metrics(self._run(history), "step", "samples", "loss")

    def weights(self, history, step):
        if (history, step) not in self._exports:
            run = self._run(history)
            self._put(history.edited)
            self._exports[history, step] = self.export(run, step=step)[1]
        return self._exports[history, step]

    def export(self, run, **options):
        """The step that is exported, and the bytes of its tensors."""
        out = Path(mkdtemp(dir=self.folder), "lora.safetensors")
        step = kinoloom.export_weights(run, format="diffusers", out=out, dtype="float32", **options)["step"]
        return step, save(load_file(out))

    def _run(self, history):
        if history not in self._runs:
            overrides = [*history.overrides, f"train.steps={LAST_STEP}", f"train.keep={LAST_STEP}"]
            if origin := history.origin:
                overrides.append(origin.override(Run(self._run(origin.history)).checkpoints.place(origin.step)))
            self._put(history.edited)
            own = mkdtemp(dir=self.folder)
            overrides += [f"output={own}/run", f"cache.path={own}/cache"]
            self._runs[history] = kinoloom.train(self.template / "recipe.toml", *overrides)
        return self._runs[history]

    def _put(self, edited):
        for name, path in FILES.items():
            (self.template / path).unlink(missing_ok=True)
            (self.template / path).write_bytes(self.versions[name][name in edited])
