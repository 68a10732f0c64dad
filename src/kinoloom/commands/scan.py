"""`kinoloom scan`"""

from pathlib import Path
from typing import Any

from kinoloom.commands.common import is_recipe, open_corpus, team_of
from kinoloom.console import say
from kinoloom.data.accounts import accounts, summary
from kinoloom.data.sources.formats import is_musubi


def scan(source: str | Path, *overrides: str, deep: bool = False) -> dict[str, Any]:
    """Account for every clip, with no model.

    Args:
        source: A recipe, or a source of clips.
        overrides: Changes to the recipe, as key=value.
        deep: Decode every frame, to find damage in the middle of a file.
    """
    with team_of() as team:
        corpus = open_corpus(source, overrides, team, deep=deep)
    windows = is_recipe(source) or is_musubi(str(source))
    for each in corpus.sources:
        say(summary(each, windows=windows))
    return {"clips": [entry for each in corpus.sources for entry in accounts(each, windows=windows)]}
