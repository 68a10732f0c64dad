"""What a captioner is asked, and which of its answers may be stored."""

import re
from typing import Literal, NamedTuple, Protocol

from kinoloom.core.errors import UnusableError
from kinoloom.data.index.captions import MAX_CAPTION_BYTES, tidy
from kinoloom.data.specs import Pixels

Length = Literal["short", "medium", "long"]

_VIDEO = (
    "These are frames of one video shot, in order. Describe the video: the subject, what it does, the setting, the "
    "light and how the camera moves. Say only what can be seen, and do not mention frames."
)
_STILL = "Describe this picture: the subject, the setting, the light and the framing. Say only what can be seen."
_LENGTHS: dict[Length, tuple[str, int]] = {
    "short": ("Answer in one short sentence.", 128),
    "medium": ("Answer in two or three sentences.", 320),
    "long": ("Answer in one detailed paragraph of about 150 words.", 768),
}
"""The request for each length, and a limit in tokens. It is several times the need, as a cut answer is lost."""

_THOUGHTS = re.compile(r"\A.*</think>", re.DOTALL)
_REFUSAL = re.compile(
    r"(sorry|unfortunately|as an ai|i apologi[sz]e|i(['’]m| am) (so |very |really )?(sorry|afraid|unable|not able)"
    r"|i (can['’]t|cannot|can not|won['’]t|will not|must decline|(do not|don['’]t) (see|have)))\b",
    re.IGNORECASE,
)


class Question(NamedTuple):
    text: str
    most_tokens: int


class Answer(NamedTuple):
    text: str
    ending: Literal["complete", "truncated", "refused"] = "complete"


class Captioner(Protocol):
    def __call__(self, frames: Pixels, question: Question) -> Answer: ...


def question_for(length: Length, instruction: str = "", *, still: bool = False) -> Question:
    request, most_tokens = _LENGTHS[length]
    return Question(f"{instruction or (_STILL if still else _VIDEO)} {request}", most_tokens)


def caption_in(answer: Answer) -> str:
    """An answer as one paragraph, without a reasoning model's thoughts. Raises `UnusableError` if it is no caption."""
    text = " ".join(tidy(_THOUGHTS.sub("", answer.text)).split())
    if answer.ending == "refused" or _REFUSAL.match(text):
        raise UnusableError("refused", f"the model refused ({text[:80]!r}); reword --instruction, or try another.")
    if answer.ending == "truncated" or "<think>" in text or len(text.encode()) > MAX_CAPTION_BYTES:
        raise UnusableError(
            "truncated", "the answer was cut off; ask for a longer --length, or use a model that does not think aloud."
        )
    if not any(map(str.isalnum, text)):
        raise UnusableError("empty", "the answer was empty; reword --instruction, or try another model.")
    return text
