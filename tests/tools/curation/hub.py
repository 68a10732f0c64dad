"""Released models for the slow tests."""

import os
from pathlib import Path

import pytest

SMOLVLM = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"

_CACHE = Path(os.environ.get("HF_HOME", "~/.cache/huggingface")).expanduser() / "hub"


def downloaded(model):
    """A model's folder in the user's own cache. The test is skipped where it is neither there nor on offer."""
    from huggingface_hub import constants, errors, snapshot_download

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        try:
            return snapshot_download(model, cache_dir=_CACHE, allow_patterns=["*.json", "*.txt", "model.safetensors"])
        except errors.LocalEntryNotFoundError:
            pytest.skip(f"The Hub did not give {model}.")
