"""`kinoloom check`"""

import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import cast

import tomli_w

from kinoloom.app.recipe import RecipeLike, load_recipe
from kinoloom.app.results import CheckOutcome, CheckResult
from kinoloom.core.errors import InputError
from kinoloom.core.settings.marks import Mark
from kinoloom.core.workers import world_size
from kinoloom.io.console import byte_size, count

_SHOWN_TABLES = ("model", "lora", "train", "cache")


def check(recipe: RecipeLike, *overrides: str) -> CheckResult:
    """Test a recipe on your own weights and machine, and print a report that can be pasted into a bug report.

    It checks that every part of the model loads, the VAE reconstructs a clip, the loss is low and depends on the
    caption, the kernels agree with plain attention, and one step, one sample and one export run. The run folder is
    not touched.

    Args:
        recipe: A TOML file.
        overrides: Changes to the recipe, as key=value.
    """
    settings = load_recipe(recipe, overrides)
    if world_size() > 1:
        raise InputError("A check takes one process, however the recipe trains; start it without torchrun.")

    from kinoloom.app.commands.checkup import Checkup
    from kinoloom.tools.checks.environment import hardware, versions
    from kinoloom.tools.export.metadata import public

    with Checkup.open(recipe, overrides) as checkup:
        findings = checkup.run()
    checks = [
        cast(CheckOutcome, {"name": name, **asdict(each), **asdict(findings.usages[name])})
        for name, each in findings.verdicts.items()
    ]
    tables = {name: public(table, table.explicit()) for name in _SHOWN_TABLES if (table := getattr(settings, name))}
    paths = settings.model.marked(Mark.LOCATION).items()
    files = {key: Path(value).name for key, value in paths if Path(str(value)).is_absolute()}
    return {
        "passed": all(each["status"] != "failed" for each in checks),
        "checks": checks,
        "versions": versions(),
        "machine": hardware(checkup.device),
        "recipe": tables | {"model": tables["model"] | files},
    }


def show(result: CheckResult) -> str:
    """Format the report as a Markdown code block, so that it keeps its columns where it is pasted."""
    lines = [", ".join(f"{name} {number}" for name, number in result["versions"].items()), result["machine"]]
    for table, values in result["recipe"].items():
        lines.append(f"[{table}] {', '.join(tomli_w.dumps({key: value}).strip() for key, value in values.items())}")
    lines += ["", f"{'check':<12}{'result':<8}{'time':>9}{'host':>10}{'GPU':>10}"]
    for each in result["checks"]:
        gpu = byte_size(each["gpu_bytes"]) if each["gpu_bytes"] else "-"
        status = "FAILED" if each["status"] == "failed" else each["status"]
        lines.append(
            f"{each['name']:<12}{status:<8}{each['seconds']:>7.1f} s{byte_size(each['host_bytes']):>10}{gpu:>10}"
        )
        lines += [part for line in each["detail"].splitlines() for part in _wrapped(line)]
    statuses = [each["status"] for each in result["checks"]]
    summary = ", ".join(f"{statuses.count(status)} {status}" for status in ("passed", "failed", "skipped"))
    return "\n".join(["```", *map(str.rstrip, lines), "", summary, "```"])


def failure(result: CheckResult) -> str | None:
    """The error that the command exits with, or None if no check failed."""
    failed = [each["name"] for each in result["checks"] if each["status"] == "failed"]
    return f"{count(len(failed), 'check')} failed: {', '.join(failed)}. The report says why." if failed else None


def _wrapped(line: str) -> list[str]:
    return textwrap.wrap(
        line, 110, initial_indent="  ", subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
