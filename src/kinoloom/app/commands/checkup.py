"""The checks of `kinoloom check`, in an order that holds one large model in memory at a time."""

import json
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

from kinoloom.app.commands.cache import settled_cache
from kinoloom.app.commands.common import draws_of, family_of
from kinoloom.app.commands.export import export_weights, verdict
from kinoloom.app.commands.sample import sample
from kinoloom.app.commands.train import train
from kinoloom.app.recipe import RecipeLike, load_recipe
from kinoloom.app.runs.trained import Trained
from kinoloom.core.files import PARTIAL_SUFFIX
from kinoloom.core.workers import Ranks
from kinoloom.data.plan.draws import Draws
from kinoloom.engine.cache.cache import Cache
from kinoloom.engine.cache.fetch import example_requests
from kinoloom.engine.checkpoint.run import Run
from kinoloom.engine.parallel.world import World, default_device
from kinoloom.engine.training.objectives import open_objective
from kinoloom.engine.weights.building import compute_dtype, for_inference
from kinoloom.families.base import CODECS, EncodeRequest, Family
from kinoloom.families.network import Network
from kinoloom.io.console import count
from kinoloom.io.media import read_video
from kinoloom.tools.checks.encoders import check_encoders, check_round_trip
from kinoloom.tools.checks.environment import check_device, check_kernels
from kinoloom.tools.checks.examples import Case, cases_of
from kinoloom.tools.checks.findings import Findings, Verdict
from kinoloom.tools.checks.inputs import sample_arguments
from kinoloom.tools.checks.predictions import Predictions

_ONE_STEP = (
    *("train.steps=1", "train.warmup_steps=0", "train.branch_from=", "train.checkpoints=", "train.profile="),
    *("train.wandb_project=", "parallel=", "validation.prompts=", "data.held_out=", "eval.keep_best="),
    "validation.prompts_file=",
    "cache.mode=lazy",  # the step's inputs are encoded beforehand, and no others
)
"""Overrides that reduce a recipe to one step on one rank, which writes nothing outside its run and its cache."""
_SHARED = ("index", "hashes")
"""The folders shared with the recipe's real cache, as they are slow to make and training needs them too."""
_SAMPLING_STEPS = 2


def _share(folder: Path, link: Path) -> None:
    """Link to a folder. On a disk that has no links, such as exFAT, the check scans and hashes for itself."""
    with suppress(OSError):
        if sys.platform == "win32":  # a symbolic link would need an administrator
            from _winapi import CreateJunction

            CreateJunction(str(folder), str(link))
        else:
            link.symlink_to(folder)


class Checkup:
    """Runs the checks on a copy of a recipe that is changed to train one step into `folder`."""

    def __init__(self, original: RecipeLike, overrides: Sequence[str], folder: Path) -> None:
        own = load_recipe(original, overrides)
        values = {
            "output": str(folder / "run"),
            "cache.path": str(folder / "cache"),
            "train.batch": min(own.train.batch, 2 * own.train.micro_batch),
            # A run that has begun keeps what was chosen for it then.
            "model.vae_tile": own.model.tile,
            "cache.dtype": own.cache.dtype,
            "cache.vae_dtype": own.cache.vae_dtype,
        }
        changes = [f"{key}={json.dumps(each, ensure_ascii=False)}" for key, each in values.items() if each is not None]
        self.original, self.folder, self.overrides = original, folder, [*overrides, *_ONE_STEP, *changes]
        self.recipe, self.device = load_recipe(original, self.overrides), default_device()
        self.dtype = compute_dtype(self.recipe.train.precision, self.device)
        self.network: Network | None = None

    @classmethod
    @contextmanager
    def open(cls, original: RecipeLike, overrides: Sequence[str]) -> Iterator["Checkup"]:
        """Make a `Checkup` in a temporary folder of the recipe's cache, whose disk has room for a checkpoint."""
        cache = load_recipe(original, overrides).cache.folder
        for name in _SHARED:
            (cache / name).mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(PARTIAL_SUFFIX, ".check-", cache) as folder:
            Path(folder, "cache").mkdir()
            for name in _SHARED:
                _share(cache / name, Path(folder, "cache", name))
            if (cache / "choices").is_dir():  # a copy, so that checking on one machine does not choose for another
                shutil.copytree(cache / "choices", Path(folder, "cache", "choices"))
            yield cls(original, overrides, Path(folder))

    def run(self) -> Findings:
        findings, encoded = Findings(), ("vae", "encoders")
        findings.run("device", "other", lambda: check_device(self.device, self.dtype))
        findings.run("kernels", "other", lambda: check_kernels(self.device, self.dtype))
        findings.run("model", "loading", self._model)
        findings.run("data", "other", self._data, ["model"])
        findings.run("encoders", "cache", lambda: check_encoders(self.cache, self._requests(codec=False)), ["data"])
        findings.run("vae", "cache", lambda: check_encoders(self.cache, self._requests(codec=True)), ["data"])
        findings.run("round trip", "sample", lambda: check_round_trip(self.cache, self.cases), ["vae"])
        findings.run("network", "loading", self._network, ["model"])
        findings.run("prediction", "eval", lambda: self._judge(caption=False), ["network", *encoded])
        findings.run("caption", "eval", lambda: self._judge(caption=True), ["network", *encoded])
        self.network = None
        findings.run("step", "step", self._step, encoded)
        findings.run("sample", "sample", self._sample, ["step"])
        findings.run("export", "export", self._export, ["step"])
        return findings

    @cached_property
    def family(self) -> Family:
        return family_of(self.recipe)

    @cached_property
    def draws(self) -> Draws:
        return draws_of(self.recipe, self.family, Ranks())

    @cached_property
    def cases(self) -> list[Case]:
        return cases_of(self.draws, self.family.geometry)

    @cached_property
    def cache(self) -> Cache:
        return settled_cache(self.recipe, self.family, self.draws, None, Ranks())

    def _model(self) -> Verdict:
        return Verdict("passed", f"{self.family.settings.family}, for {', '.join(self.family.tasks)}")

    def _data(self) -> Verdict:
        clips = sum(int(source.used.sum()) for source in self.draws.sources)
        spec = self.cases[0].right.example.spec
        shape = f"{spec.size[0]}×{spec.size[1]}×{spec.frames}"
        return Verdict(
            "passed", f"{count(clips, 'clip')}; measuring on {count(len(self.cases), 'window')} like {shape}"
        )

    def _requests(self, *, codec: bool) -> list[EncodeRequest]:
        """The encode requests of the test cases and the step: the VAEs' if `codec`, or else the other encoders'."""
        draws = [each for case in self.cases for each in (case.right, *case.wrong)]
        draws += [self.draws.at(self.draws.first_step, slot) for slot in range(self.draws.settings.batch)]
        requests = {
            repr(request): request for draw in draws for request in example_requests(self.cache.family, draw.example)
        }
        return [request for request in requests.values() if (request.encoder in CODECS) == codec]

    def _network(self) -> Verdict:
        """Load the network, with the weights of the earlier run that the recipe starts from, if it names one."""
        self.family.check_weights()
        path, world = self.recipe.model.path, World(self.device, self.recipe.parallel)
        deltas = []
        if path and Run.holding(path):
            deltas = Trained.open(path).under(self.family, self.recipe.cache.path).deltas(world)
        self.network = for_inference(self.family, deltas, world, self.dtype, self.recipe.train, self.folder)
        return Verdict("passed", "every tensor is there, in its right shape")

    def _judge(self, *, caption: bool) -> Verdict:
        assert self.network is not None
        if not (self.family.usual_weights or self.recipe.model.path):
            return Verdict("skipped", "the model trains from scratch, so it has learnt nothing yet")
        objective = open_objective(self.recipe.train.objective)
        predictions = Predictions(self.network, objective, self.cache, self.cases, self.device, self.dtype)
        return predictions.check_caption() if caption else predictions.check_loss()

    def _step(self) -> Verdict:
        (entry,) = Run(train(self.original, *self.overrides)).metrics.read()
        if entry.get("skipped"):
            return Verdict("failed", 'the loss or its gradient is not finite; try train.precision = "float32".')
        figures = {name: entry[name] for name in ("loss", "grad_norm")}
        if not entry["grad_norm"]:
            return Verdict(
                "failed", "the gradient is zero, so nothing would be learnt; train more of the model.", figures
            )
        detail = f"{entry['task']} gave a loss of {entry['loss']:.4f} and a gradient of {entry['grad_norm']:.3g}"
        return Verdict("passed", detail, figures)

    def _sample(self) -> Verdict:
        """Generate a video with a training example's task, size and condition inputs."""
        run, spec = self.recipe.output, self.cases[0].whole.spec
        trained, one_view = Trained.open(run), len(spec.captions) == 1
        inputs = sample_arguments(spec, trained.shape_of(one_view=one_view), self.folder)
        (file,) = sample(
            run,
            out=self.folder / "sample.mp4",
            prompt=spec.captions[0],
            steps=_SAMPLING_STEPS,
            size=spec.size,
            frames=spec.frames,
            fps=float(spec.fps),
            one_view=one_view,
            **inputs,
        )
        frames = read_video(file)
        if frames.min() == frames.max():
            return Verdict("failed", 'the video is blank, as after values that are not finite; try "float32".')
        width, height = spec.size
        return Verdict("passed", f"{spec.task} of {width}×{height}×{len(frames)}, in {_SAMPLING_STEPS} steps")

    def _export(self) -> Verdict:
        if not (dialects := self.family.export_formats().dialects):
            return Verdict("skipped", f"the {self.family.name} family has no export formats")
        run, out, lora = self.recipe.output, self.folder / "export", self.recipe.lora
        is_lora, wanted = lora is not None, "comfyui" if lora and lora.method != "lora" else "native"
        format = next((name for name in dialects if name == wanted), next(iter(dialects)))
        if wanted == "comfyui" and format != wanted:
            return Verdict(
                "skipped", f"this lora.method is exported for ComfyUI, which does not run {self.family.name}"
            )
        result = export_weights(run, format=format, out=out, alone=is_lora, dtype="float32" if is_lora else "bfloat16")
        return Verdict("passed" if result["checked"] else "failed", " ".join([verdict(result), *result["warnings"]]))
