"""`kinoloom scan`"""

from pathlib import Path
from typing import cast

from kinoloom.app.commands.common import family_of, is_recipe, open_corpus, ranks_of, scan_recipe
from kinoloom.app.recipe import Recipe, RecipeLike, load_recipe
from kinoloom.app.results import ScannedClip, ScannedCuts, ScanResult
from kinoloom.core.errors import InputError
from kinoloom.data.corpus.accounts import accounts, orphan_captions, remarked, summary
from kinoloom.data.corpus.corpus import Corpus
from kinoloom.data.formats.registry import is_config
from kinoloom.data.index.remarks import NOT_UNICODE, PASSED_OVER
from kinoloom.data.plan.draws import Draws
from kinoloom.data.plan.mix import describe_mix
from kinoloom.families.base import Family
from kinoloom.io.console import count as counted
from kinoloom.io.console import say, warn
from kinoloom.io.storage import redact
from kinoloom.tools.report.page import check_page
from kinoloom.tools.report.preview_files import PreviewFiles, check_folder
from kinoloom.tools.report.previews import choose
from kinoloom.tools.report.scan import write_scan_report
from kinoloom.tools.report.terminal import show_previews

_PREVIEWS = 24
_PREVIEWS_IN_TERMINAL = 4
_MAX_WIDTH = 4096


def scan(
    source: RecipeLike,
    *overrides: str,
    deep: bool = False,
    cuts: bool = False,
    report: str | Path | None = None,
    previews: str | Path | None = None,
    stills: bool = False,
    show: bool = False,
    width: int | None = None,
    count: int | None = None,
    full: bool = True,
) -> ScanResult:
    """List each clip as used or rejected, with the reason, without loading a model.

    Args:
        source: A recipe, or a source of clips.
        overrides: Changes to the recipe, as key=value.
        deep: Decode every frame, to find damage in the middle of a file.
        cuts: Decode every video, and warn of the windows that cross a cut, a dissolve or a fade.
        report: Write an HTML report here, with previews, charts, rejections and a search box.
        previews: Write previews into this folder, as videos.
        stills: With --previews, write strips of frames as images instead.
        show: Draw previews in the terminal.
        width: A preview's width, in pixels or in the terminal's characters.
        count: How many previews. By default 24, or 4 in the terminal.
        full: List every clip in the result, beside the summary. The command line does so with --json.
    """
    if width is not None and not 1 <= width <= _MAX_WIDTH:
        raise InputError(f"--width is {width}; give 1 to {_MAX_WIDTH}.")
    if count is not None and count < 0:
        raise InputError(f"--count is {count}; give 0 or more.")
    if stills and not previews:
        raise InputError("--stills says how previews are written; add --previews DIR.")
    if report:
        check_page(Path(report))
    recipe = load_recipe(source, overrides) if is_recipe(source) else None
    with ranks_of(recipe) as ranks:
        if recipe:
            family = family_of(recipe)
            corpus = scan_recipe(recipe, family, ranks, deep=deep, listens="local")
            if not all(table.audio for table in recipe.data):
                scan_recipe(recipe, family, ranks, notes=False)  # training's own index, from what was just found
            mix = _mix(recipe, family, corpus)
        else:
            corpus, mix = open_corpus(source, overrides, ranks, deep=deep), []
        first = ranks.rank == 0
    windows = is_recipe(source) or is_config(str(source))

    if first and (previews or report):
        chosen = choose(corpus, _PREVIEWS if count is None else count, windows=windows)
        if previews:
            check_folder(Path(previews), [each.settings.source for each in corpus.sources])
            PreviewFiles(Path(previews), width, stills=stills).write(chosen)
            say(f"Wrote previews to {previews}")
        if report:
            write_scan_report(corpus, chosen, Path(report), windows=windows, width=width)
            say(f"Wrote {report}")
    if first and show:
        show_previews(choose(corpus, _PREVIEWS_IN_TERMINAL if count is None else count, windows=windows), width)
    crossings = _crossings(corpus, windows=windows) if cuts and first else []
    corpus.check_tasks()
    for each in corpus.sources:
        if windows and not each.used.any():
            warn(f"No clip of {each.settings.source} can be used, so `kinoloom train` will refuse it.")
    summaries = "\n".join([*(summary(each, windows=windows) for each in corpus.sources), *mix])
    if not full:
        return {"summary": summaries}
    result: ScanResult = {
        "clips": [cast(ScannedClip, entry) for each in corpus.sources for entry in accounts(each, windows=windows)],
        "captions_without_clip": [path for each in corpus.sources for path in orphan_captions(each)],
        "passed_over": {path: why for each in corpus.sources for path, why in remarked(each, PASSED_OVER).items()},
        "not_unicode": {path: text for each in corpus.sources for path, text in remarked(each, NOT_UNICODE).items()},
        "summary": summaries,
    }
    return result | {"cuts": crossings} if cuts else result


def _crossings(corpus: Corpus, *, windows: bool) -> list[ScannedCuts]:
    """Find the clips that hold cuts, and warn of them. What is measured is kept beside the index."""
    from kinoloom.tools.curation.crossings import find_crossings
    from kinoloom.tools.curation.store import Store

    found: list[ScannedCuts] = []
    for source in corpus.sources:
        crossings = list(find_crossings(source, Store(source.index.path.parent / "cuts"), windows=windows))
        found += crossings
        name = redact(source.settings.source)
        if crossing := [each for each in crossings if each["windows"] or not windows]:
            where = counted(len(crossing), "clip")
            where = f"{counted(sum(each['windows'] for each in crossing), 'window')} of {where}" if windows else where
            warn(
                f"A cut, dissolve or fade lies in {where} of {name}, such as {crossing[0]['id']} at "
                f"{crossing[0]['seconds'][0]:g} s. That teaches a model to jump; cut them with `kinoloom curate`."
            )
        else:
            say(f"No {'window' if windows else 'clip'} of {name} crosses a cut.")
    return found


def _mix(recipe: Recipe, family: Family, corpus: Corpus) -> list[str]:
    """The lines on the mix of steps. There are none while some source has nothing to train one of its tasks on."""
    if not all((serves & ~each.held_out).any() for each in corpus.sources for serves in each.serves.values()):
        return []
    recipe.train.check_sigmas(family.experts)
    return list(describe_mix(Draws(corpus, recipe.train, recipe.seed, family.experts)))


def show(result: ScanResult) -> str:
    return result["summary"]
