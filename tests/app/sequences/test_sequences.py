"""After any sequence of training, killing, copying, moving, branching, editing and outages, a command gives what an
undisturbed run would have, or a refusal for which there is a reason, and no run loses its newest checkpoint."""

import itertools
import shutil
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

import kinoloom
from kinoloom.core.workers import Ranks
from kinoloom.engine.checkpoint.run import Run
from tests.app.sequences.faults import Failure, Kill, Killed, injected
from tests.app.sequences.project import FILES, LAST_STEP, History, Origin, Projects
from tests.io.storage.fixtures import moto_server, s3, short_waits_and_no_stores  # noqa: F401
from tests.support import metrics

PICKS = st.integers(0, 7)
FAILURES = st.builds(Failure, st.integers(0, 60), st.sampled_from([1, 3, 1_000_000]), st.booleans())
FAULTS = st.none() | st.builds(Kill, st.integers(0, 50)) | FAILURES
NAMES = itertools.count()


@dataclass
class Folder:
    """What the test knows of one run folder."""

    path: Path
    history: History
    store: str | None
    """Its `train.checkpoints`."""
    start: "tuple[Folder, int, bool] | None" = None
    """The folder and step that it starts from, and whether as a branch."""
    overrides: tuple[str, ...] = ()
    saved: int = 0
    borrows: bool = False
    """Whether it is a copy whose checkpoints are still its original's, which cannot know of it, and prunes them."""

    @property
    def checkpoints(self):
        return self.store or str(self.path / "checkpoints")


class Sequences(RuleBasedStateMachine):
    def __init__(self, projects, bucket, seen):
        super().__init__()
        self.projects, self.bucket, self.seen = projects, bucket, seen
        self.project, self.edited, self.folders = projects.new(), frozenset(), []

    def teardown(self):
        shutil.rmtree(self.project)

    @initialize(place=st.sampled_from(["inside", "disk", "bucket"]))
    def begin(self, place):
        self.start(seed=0, place=place, pick=0, fault=None)

    @rule(
        seed=st.integers(0, 1), place=st.sampled_from(["inside", "disk", "bucket", "taken"]), pick=PICKS, fault=FAULTS
    )
    def start(self, seed, place, pick, fault):
        store = self._pick(pick).checkpoints if place == "taken" and self._pick(pick).store else self._new_store(place)
        self.folders.append(Folder(self._new_path(), History(seed), store))
        self._train(self.folders[-1], 2, fault)

    @rule(pick=PICKS, is_branch=st.booleans(), place=st.sampled_from(["inside", "disk"]), fault=FAULTS)
    def branch(self, pick, is_branch, place, fault):
        trunk = self._pick(pick)
        if not trunk.saved or trunk.saved == LAST_STEP:
            return
        origin = Origin(trunk.history, trunk.saved, is_branch)
        location = f"{trunk.checkpoints}/step-{trunk.saved:08d}" if is_branch or not trunk.store else trunk.path
        start = (trunk, trunk.saved, is_branch)
        history, overrides = History(trunk.history.seed, origin=origin), (origin.override(location),)
        self.folders.append(Folder(self._new_path(), history, self._new_store(place), start, overrides))
        self._train(self.folders[-1], trunk.saved + 1 if is_branch else 2, fault)

    @rule(pick=PICKS, more=st.integers(1, 2), fault=FAULTS, own_recipe=st.booleans())
    def train(self, pick, more, fault, own_recipe):
        folder = self._pick(pick)
        first = folder.start[1] if folder.start and folder.start[2] else 0
        self._train(folder, min(max(folder.saved, first) + more, LAST_STEP), fault, own_recipe)

    @rule(pick=PICKS)
    def copy(self, pick):
        folder = self._pick(pick)
        if folder.path.exists():
            path = shutil.copytree(folder.path, self._new_path())
            self.folders.append(replace(folder, path=path, borrows=bool(folder.store)))

    @rule(pick=PICKS)
    def move(self, pick):
        folder = self._pick(pick)
        if folder.path.exists():
            folder.path = folder.path.rename(self._new_path())

    @rule(name=st.sampled_from(list(FILES)), in_place=st.booleans(), pick=PICKS)
    def edit(self, name, in_place, pick):
        """Change a file and try a run on it. Every other time the file is then put back, so that runs go on."""
        self._swap(name, in_place)
        self.train(pick, 1, None, own_recipe=False)
        if pick % 2 == 0:
            self.export(pick, None)
            self._swap(name, in_place)

    @rule(pick=PICKS, part=st.sampled_from(["checkpoints", "inherited"]))
    def unmount(self, pick, part):
        folder = self._pick(pick)
        gone = Path(folder.checkpoints if part == "checkpoints" else folder.path / part)
        if not folder.saved or not gone.is_dir() or not any(gone.iterdir()):
            return
        with _hidden(gone), pytest.raises(kinoloom.InputError):
            kinoloom.train(folder.path / "recipe.toml", f"train.steps={LAST_STEP + 1}")
        with _hidden(gone), pytest.raises(kinoloom.InputError):
            self.projects.export(folder.path)
        self.seen["unmounted"] += 1

    @rule(pick=PICKS, fault=st.none() | FAILURES)
    def export(self, pick, fault):
        folder = self._pick(pick)
        wrong_base = ("base" in self.edited) != ("base" in folder.history.edited)
        excused = wrong_base or not folder.saved or folder.borrows
        if found := self._attempt(lambda: self.projects.export(folder.path), folder, fault, excused):
            step, weights = found
            assert not wrong_base
            assert step == folder.saved or (folder.borrows and step < folder.saved)
            assert weights == self.projects.weights(folder.history, step)
            self.seen["exported"] += 1

    @invariant()
    def no_checkpoint_is_lost_and_every_log_is_right(self):
        for folder in (each for each in self.folders if each.saved):
            if not folder.borrows:
                assert Run(folder.path).checkpoint(None, Ranks()).step == folder.saved
            logged, right = self._losses(folder), self.projects.losses(folder.history)
            assert logged[-1][0] >= folder.saved
            assert logged == right[logged[0][0] - right[0][0] :][: len(logged)]

    def _losses(self, folder):
        """A branch has its trunk's lines too if their checkpoint lay in the trunk's folder. Those are left out."""
        first = folder.start[1] if folder.start and folder.start[2] else 0
        return [line for line in metrics(folder.path, "step", "samples", "loss") if line[0] > first]

    def _train(self, folder, steps, fault, own_recipe=False):
        if not folder.saved and folder.start and folder.overrides == (f"model.path={folder.start[0].path}",):
            newest = replace(folder.history.origin, step=folder.start[0].saved)  # the earlier run may have gone on
            folder.history = replace(folder.history, origin=newest)
        changed = bool(folder.saved) and folder.history.edited != self.edited
        shared = any(each is not folder and each.store == folder.store for each in self.folders if each.store)
        excused = changed or shared or (not folder.saved and self._start_may_fail(folder))
        if own_recipe and (folder.path / "recipe.toml").exists():
            command = [folder.path / "recipe.toml"]
        else:
            command = [self.project / "recipe.toml", f"output={folder.path}", *folder.history.overrides]
            command += [*folder.overrides, *([f"train.checkpoints={folder.store}"] if folder.store else [])]
        done = self._attempt(lambda: kinoloom.train(*command, f"train.steps={steps}"), folder, fault, excused)

        newest = max(Run(folder.path).checkpoints.steps(), default=0) if Run(folder.path).record else 0
        if done:
            assert (done, newest) == (folder.path, steps)
            assert not changed
        if newest > folder.saved:
            assert not changed
            folder.history = replace(folder.history, edited=self.edited)
            folder.saved, folder.borrows = newest, False
            self.seen["trained"] += 1

    def _start_may_fail(self, folder):
        """Whether the checkpoint that a run starts from has gone, or needs what the run does not have."""
        if not folder.start:
            return False
        trunk, step, _ = folder.start
        moved = str(trunk.path) not in folder.overrides[0] and trunk.checkpoints not in folder.overrides[0]
        other_model = bool({"base", "vae"} & (trunk.history.edited ^ self.edited))
        return moved or other_model or trunk.saved != step or trunk.borrows or bool(trunk.store and trunk.start)

    def _attempt(self, command, folder, fault, excused):
        """A command's result. None if it was killed, or refused for a reason."""
        with injected(fault, self.project / "runs", folder.checkpoints) as raised:
            try:
                return command()
            except Killed:
                self.seen["killed"] += 1
            except (kinoloom.KinoloomError, OSError) as error:
                if not raised and not (excused and isinstance(error, kinoloom.KinoloomError)):
                    raise
                self.seen["failed" if raised else "refused"] += 1
        return None

    def _swap(self, name, in_place):
        self.edited ^= {name}
        path = self.project / FILES[name]
        if not in_place:
            path.unlink()
        path.write_bytes(self.projects.versions[name][name in self.edited])

    def _pick(self, number):
        return self.folders[-1 - number % len(self.folders)]

    def _new_path(self):
        return self.project / "runs" / f"run-{next(NAMES):05d}"

    def _new_store(self, place):
        around = self.bucket if place == "bucket" and self.bucket else self.project
        return None if place == "inside" else f"{around}/store-{next(NAMES):05d}"


@contextmanager
def _hidden(folder):
    aside = folder.rename(folder.with_name("hidden"))
    try:
        yield
    finally:
        aside.rename(folder)


def explore(folder, bucket, sequences, length):
    """Run the same sequences every time, and count how their commands ended. Shrinking one would take hours."""
    projects, seen = Projects(folder), Counter()
    chosen = settings(
        max_examples=sequences, stateful_step_count=length, phases=[Phase.generate], suppress_health_check=HealthCheck
    )
    run_state_machine_as_test(lambda: Sequences(projects, bucket, seen), settings=chosen)
    print(dict(seen))
    return seen


def test_a_few_short_sequences(tmp_path):
    assert explore(tmp_path, None, sequences=2, length=8)["trained"] >= 2


@pytest.mark.slow
def test_many_long_sequences(tmp_path, s3):  # noqa: F811
    seen = explore(tmp_path, s3.url, sequences=30, length=20)
    assert set(seen) == {"trained", "exported", "killed", "failed", "refused", "unmounted"}
