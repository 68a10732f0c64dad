"""A captioner behind an OpenAI-compatible server, such as vLLM, llama.cpp or Ollama."""

import base64
import os
from io import BytesIO
from typing import Any
from urllib.parse import urlsplit

import requests
from PIL import Image
from requests.adapters import HTTPAdapter
from urllib3 import Retry

from kinoloom.core.errors import InputError, OutageError, UnusableError
from kinoloom.data.specs import Pixels
from kinoloom.io.storage import redact
from kinoloom.tools.curation.captioning.questions import Answer, Question

KEY_VARIABLE = "OPENAI_API_KEY"

_BUSY = (408, 429, 500, 502, 503, 504)
_RETRY = Retry(total=5, backoff_factor=0.5, status_forcelist=_BUSY, allowed_methods=None, raise_on_status=False)
"""Fifteen seconds of waits in all, or as long as the server's Retry-After says."""
_TIMEOUT_SECONDS = 10, 600
"""To connect, and to answer."""


class ServerCaptioner:
    """A client for chat completions, which threads may share. Frames go as images, which every server takes."""

    def __init__(self, url: str, model: str | None = None) -> None:
        """`url` is the API's root, which is `/v1` if it has no path. With no `model`, the server must have just one."""
        parts = urlsplit(url)
        self._root = parts._replace(path=parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1")
        self._label = redact(self._root.geturl())
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{KEY_VARIABLE} holds a character that no key has; copy the key again.")
        self.name = model or self._only_model()

    def __call__(self, frames: Pixels, question: Question) -> Answer:
        images = [{"type": "image_url", "image_url": {"url": _data_url(frame)}} for frame in frames]
        message = {"role": "user", "content": [*images, {"type": "text", "text": question.text}]}
        body = {"model": self.name, "messages": [message], "max_tokens": question.most_tokens, "temperature": 0}
        response = self._request("POST", "chat/completions", body)
        if not response.ok:
            raise UnusableError(
                "server error",
                f"{self._label} answered {self._status(response)}; see the server's log, and check that it takes "
                f"{len(frames)} images at once (--caption-frames).",
            )
        try:
            choice = response.json()["choices"][0]
            text, refusal = choice["message"].get("content") or "", choice["message"].get("refusal")
            if isinstance(text, list):
                text = "".join(part.get("text", "") for part in text)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise UnusableError("server error", f"{self._label} gave no chat completion; check the URL.") from None
        if refusal or choice.get("finish_reason") == "content_filter":
            return Answer(str(refusal or text), "refused")
        return Answer(str(text), "truncated" if choice.get("finish_reason") == "length" else "complete")

    def _only_model(self) -> str:
        response = self._request("GET", "models")
        try:
            names = [str(model["id"]) for model in response.json()["data"]]
        except (ValueError, LookupError, TypeError):
            names = []
        if len(names) != 1:
            listed = f"serves {', '.join(names[:10])}" if names else "lists no model"
            raise InputError(f"{self._label} {listed}; name the one to use with --served-model.")
        return names[0]

    def _request(self, method: str, path: str, body: Any = None) -> requests.Response:
        """The server's last answer. One that the next clip would get too is raised, and so ends the stage."""
        url = self._root._replace(path=f"{self._root.path}/{path}").geturl()
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        try:
            with requests.Session() as session:
                session.mount(f"{self._root.scheme}://", HTTPAdapter(max_retries=_RETRY))
                response = session.request(method, url, json=body, headers=headers, timeout=_TIMEOUT_SECONDS)
        except requests.RequestException as error:
            raise OutageError(
                f"{self._label} did not answer ({type(error).__name__}); check the URL and that the server is up, "
                "then run the same command to carry on."
            ) from None
        if response.status_code in (401, 403):
            raise InputError(f"{self._label} answered {self._status(response)}; put its key in {KEY_VARIABLE}.")
        if response.status_code in (404, 405):
            raise InputError(f"{self._label} answered {self._status(response)}; check the URL and --served-model.")
        if response.status_code in _BUSY and response.status_code != 500:  # one clip can cause a 500
            raise OutageError(
                f"{self._label} kept answering {self._status(response)}; lower --concurrency or wait, then run the "
                "same command to carry on."
            )
        return response

    def _status(self, response: requests.Response) -> str:
        """The status and the start of the body, which may quote the key."""
        body = response.text.replace(self._key, "…") if self._key else response.text
        return f"HTTP {response.status_code} {' '.join(body.split())[:200]}".strip()


def _data_url(frame: Pixels) -> str:
    file = BytesIO()
    Image.fromarray(frame).save(file, "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
