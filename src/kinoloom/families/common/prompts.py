"""Preparing a prompt's text. Nothing here loads torch, as cache keys may depend on it."""

import html


def tidy(prompt: str) -> str:
    """A prompt as Wan's and Kandinsky's pipelines encode it: characters mended, and white space collapsed."""
    import ftfy

    return " ".join(html.unescape(html.unescape(ftfy.fix_text(prompt))).split())
