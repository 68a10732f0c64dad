"""The charts of a run's page. One run has a curve for each task, and several have a curve for each run."""

from collections.abc import Iterator, Sequence

import numpy as np

from kinoloom.tools.report.charts import Chart, Curve, chart
from kinoloom.tools.report.choosing import keys_of
from kinoloom.tools.report.records import Records


def loss_charts(runs: Sequence[Records]) -> list[Chart]:
    tasks = keys_of([*(run.history.tasks for run in runs), *(run.held_out_by("tasks") for run in runs)])
    sigmas = sorted(keys_of(run.held_out_by("sigmas") for run in runs), key=float)
    experts = sorted(filter(None, keys_of(run.history.experts for run in runs)))
    if len(runs) == 1:
        (run,) = runs
        losses = [chart("Loss", [each for at, task in enumerate(tasks) for each in _loss(run, task, task, at)])]
        losses.append(chart("Loss by expert", [_expert_loss(run, each, each, at) for at, each in enumerate(experts)]))
        levels = [
            Curve.of(f"σ {sigma}", at, run.held_out_steps, run.held_out_by("sigmas")[sigma])
            for at, sigma in enumerate(sigmas)
        ]
        losses.append(chart("Held-out loss by noise level", levels))
    else:
        losses = [
            chart(f"Loss, {task}", [each for at, run in enumerate(runs) for each in _loss(run, task, run.name, at)])
            for task in tasks
        ]
        losses += [
            chart(f"Loss, {expert}", [_expert_loss(run, expert, run.name, at) for at, run in enumerate(runs)])
            for expert in experts
        ]
        overall = [Curve.of(run.name, at, run.held_out_steps, run.held_out_losses) for at, run in enumerate(runs)]
        losses.append(chart("Held-out loss", overall))
    drifts = [
        Curve.of(
            run.name if len(runs) > 1 else "",
            at,
            run.held_out_steps,
            np.array([x.get("drift") for x in run.held_out], float),
        )
        for at, run in enumerate(runs)
    ]
    losses.append(chart("Drift from the base", drifts, "without the trigger", from_zero=True))
    return [each for each in losses if each]


def health_charts(runs: Sequence[Records]) -> list[Chart]:
    def curves(column: str, scale: float = 1.0) -> list[Curve]:
        return [
            Curve.of(run.name if len(runs) > 1 else "", at, run.history["step"], run.history[column] * scale)
            for at, run in enumerate(runs)
        ]

    charts = [
        chart("Gradient norm", curves("grad_norm")),
        chart("Learning rate", curves("learning_rate"), from_zero=True),
        chart("Throughput", curves("tokens_per_second"), "tokens a second", from_zero=True),
        chart("Step time", curves("seconds"), "seconds", from_zero=True),
        chart("Data wait", curves("data_wait_seconds"), "seconds a step", from_zero=True),
        chart("Peak memory", curves("peak_memory_bytes", 1e-9), "GB", from_zero=True),
    ]
    return [each for each in charts if each]


def _expert_loss(run: Records, expert: str, name: str, colour: int) -> Curve:
    rows = run.history.experts.get(expert, np.arange(0))
    return Curve.of(name, colour, run.history["step"][rows], run.history["loss"][rows])


def _loss(run: Records, task: str, name: str, colour: int) -> Iterator[Curve]:
    rows = run.history.tasks.get(task, np.arange(0))
    yield Curve.of(name, colour, run.history["step"][rows], run.history["loss"][rows])
    if losses := run.held_out_by("tasks").get(task):
        yield Curve.of(f"{name} held out", colour, run.held_out_steps, losses, dashed=True)
