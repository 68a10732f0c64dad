"""Telling the user how many captions are longer than the model reads."""

import numpy as np
import pyarrow.compute as pc

from kinoloom.data.corpus.corpus import Corpus
from kinoloom.data.corpus.source import Source
from kinoloom.data.index.captions import with_trigger
from kinoloom.families.base import Family, PromptLimit
from kinoloom.io.console import count, warn
from kinoloom.io.storage import redact

_MOST_COUNTED = 2000
"""Of more long captions than this, an even sample is counted, as tokenizing millions would delay every start."""


def warn_of_cut_captions(corpus: Corpus, family: Family) -> None:
    """Warn once for each source that has such captions. A tokenizer is loaded only if some caption is long."""
    if limit := family.prompt_limit():
        for note in filter(None, (_note(source, limit) for source in corpus.sources)):
            warn(note)


def _note(source: Source, limit: PromptLimit) -> str | None:
    settings, (rows, captions) = source.settings, source.captions()
    # A token is a byte or more, and a template takes less than half of the limit.
    sizes = pc.binary_length(captions["text"]).to_numpy() + len(settings.trigger.encode())
    long = np.flatnonzero(sizes > limit.tokens // 2)
    counted = long[:: len(long) // _MOST_COUNTED + 1].tolist()
    prefixes = [settings.prefix(camera) for camera in settings.selected]
    prefix = max(filter(None, prefixes), key=len, default="")
    tokens = [
        limit.count(f"{prefix} {with_trigger(captions['text'][place].as_py(), settings)}".lstrip()) for place in counted
    ]
    if not (cut := sum(each > limit.tokens for each in tokens)):
        return None
    about = "about " if len(counted) < len(long) else ""
    number = count(round(cut * len(long) / len(counted)), "caption")
    longest = source.index[int(rows[counted[tokens.index(max(tokens))]])].id
    return (
        f"The model reads {limit.tokens} tokens of a prompt, which cuts {about}{number} of {len(rows):,} in "
        f"{redact(settings.source)}, such as that of {longest}, with {max(tokens):,}. "
        "Shorten them, or put first what matters most."
    )
