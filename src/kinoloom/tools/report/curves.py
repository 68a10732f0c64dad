"""The charts of a run's page. One run has a curve for each task, and several have a curve for each run."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from kinoloom.tools.report.charts import Change, Chart, Curve, chart
from kinoloom.tools.report.choosing import keys_of
from kinoloom.tools.report.records import Records


def loss_charts(runs: Sequence[Records]) -> list[Chart]:
    marked = partial(chart, changes=_changes(runs))
    tasks = keys_of([*(run.history.tasks for run in runs), *(run.held_out_by("tasks") for run in runs)])
    sigmas = sorted(keys_of(run.held_out_by("sigmas") for run in runs), key=float)
    experts = sorted(keys_of(run.history.experts for run in runs))
    if len(runs) == 1:
        (run,) = runs
        losses = [marked("Loss", [each for at, task in enumerate(tasks) for each in _loss(run, task, task, at)])]
        losses.append(marked("Loss by expert", [_expert_loss(run, each, each, at) for at, each in enumerate(experts)]))
        levels = [
            Curve.of(f"σ {sigma}", at, run.held_out_steps, run.held_out_by("sigmas")[sigma])
            for at, sigma in enumerate(sigmas)
        ]
        losses.append(marked("Held-out loss by noise level", levels))
    else:
        losses = [
            marked(f"Loss, {task}", [each for at, run in enumerate(runs) for each in _loss(run, task, run.name, at)])
            for task in tasks
        ]
        losses += [
            marked(f"Loss, {expert}", [_expert_loss(run, expert, run.name, at) for at, run in enumerate(runs)])
            for expert in experts
        ]
        overall = [Curve.of(run.name, at, run.held_out_steps, run.held_out_losses) for at, run in enumerate(runs)]
        losses.append(marked("Held-out loss", overall))
    for part in keys_of(run.history.named_losses for run in runs):
        curves = [each for at, run in enumerate(runs) for each in _part(run, part, run.name if runs[1:] else part, at)]
        losses.append(marked(f"Loss, {part}", curves))
    drifts = [
        Curve.of(
            run.name if len(runs) > 1 else "",
            at,
            run.held_out_steps,
            np.array([x.get("drift") for x in run.held_out], float),
        )
        for at, run in enumerate(runs)
    ]
    losses.append(marked("Drift from the base", drifts, "without the trigger", from_zero=True))
    return [each for each in losses if each]


def health_charts(runs: Sequence[Records]) -> list[Chart]:
    def curves(column: str, scale: float = 1.0) -> list[Curve]:
        return [
            Curve.over(run.name if len(runs) > 1 else "", at, run.history.column(column), scale)
            for at, run in enumerate(runs)
        ]

    marked = partial(chart, changes=_changes(runs))
    charts = [
        marked("Gradient norm", curves("grad_norm")),
        marked("Learning rate", curves("learning_rate"), from_zero=True),
        marked("Throughput", curves("tokens_per_second"), "tokens a second", from_zero=True),
        marked("Step time", curves("seconds"), "seconds", from_zero=True),
        marked("Data wait", curves("data_wait_seconds"), "seconds a step", from_zero=True),
        marked("Peak memory", curves("peak_memory_bytes", 1e-9), "GB", from_zero=True),
    ]
    return [each for each in charts if each]


def _changes(runs: Sequence[Records]) -> list[Change]:
    return [
        Change(
            stage.first_step,
            str(stage.number),
            "\n".join([f"Stage {stage.number} of {run.name}, from step {stage.first_step:,}", *stage.changes]),
            at if len(runs) > 1 else None,
        )
        for at, run in enumerate(runs)
        for stage in run.stages[1:]
    ]


def _expert_loss(run: Records, expert: str, name: str, colour: int) -> Curve:
    return Curve.over(name, colour, run.history.loss(expert=expert))


def _part(run: Records, part: str, name: str, colour: int) -> Iterator[Curve]:
    """The curves of one named loss, such as a stream's."""
    if part in run.history.named_losses:
        yield Curve.over(name, colour, run.history.named_losses[part])
    if losses := run.held_out_by("losses").get(part):
        yield Curve.of(f"{name} held out", colour, run.held_out_steps, losses, dashed=True)


def _loss(run: Records, task: str, name: str, colour: int) -> Iterator[Curve]:
    yield Curve.over(name, colour, run.history.loss(task=task))
    if losses := run.held_out_by("tasks").get(task):
        yield Curve.of(f"{name} held out", colour, run.held_out_steps, losses, dashed=True)
