"""Loading transformers' models and tokenizers, from a folder or from a lone file of weights."""

import html
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ftfy
import torch
from transformers import AutoTokenizer
from transformers.utils import logging

from kinoloom.errors import InputError
from kinoloom.families.hub import read_config
from kinoloom.families.names import SAME, Named
from kinoloom.families.weight_files import stored_tensors


@contextmanager
def loading(item: Path) -> Iterator[None]:
    """While transformers reads `item`, its failures are that item's fault.

    It is also kept quiet: we load parts of larger models, and it would list every tensor of the rest.
    """
    level = logging.get_verbosity()
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        yield
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{item} cannot be loaded ({cause}); download it again.") from error
    finally:
        logging.set_verbosity(level)


def load_model(
    model_type: Any,
    weights: Path,
    device: torch.device,
    dtype: torch.dtype,
    config: Path | None = None,
    rename: Callable[[Iterable[Named]], Iterable[Named]] = SAME.from_native,
    **changes: Any,
) -> Any:
    """A missing tensor is an error, where the library would fill it with noise.

    `config` is by default the one in the folder `weights`, and `changes` are made to it. `rename` gives the tensors
    names that transformers knows.
    """
    config = config or weights / "config.json"
    read_config(config)  # or transformers would take a missing file for a Hub id
    tensors = {name: tensor.to(dtype) for name, tensor in rename(stored_tensors(weights))}
    with loading(weights):
        model, report = model_type.from_pretrained(
            None,
            config=model_type.config_class.from_pretrained(config, **changes),
            state_dict=tensors,
            dtype=dtype,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    if faults := sorted([*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]):
        raise InputError(
            f"{weights} lacks {len(faults)} tensor(s) of the {model_type.__name__} in {config}, such as {faults[0]}; "
            "check that it is the right encoder, and that it is whole."
        )
    return model.to(device).eval()


def load_tokenizer(folder: Path) -> Any:
    if not any((folder / name).exists() for name in ("tokenizer.json", "vocab.json")):  # or it makes an empty one
        raise InputError(f"{folder} holds no tokenizer; download it again.")
    with loading(folder):
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def load_processor(processor_type: Any, folder: Path) -> Any:
    with loading(folder):
        return processor_type.from_pretrained(folder)


def tidy(prompt: str) -> str:
    """A prompt as Wan's and Kandinsky's pipelines encode it: characters mended, and white space collapsed."""
    return " ".join(html.unescape(html.unescape(ftfy.fix_text(prompt))).split())
