"""Loading transformers' models and tokenizers, from a folder or from a lone file of weights."""

import copy
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.utils import logging

from kinoloom.core.errors import InputError
from kinoloom.families.common.files import read_config, read_weights
from kinoloom.families.common.names import SAME, Named, some
from kinoloom.families.common.streaming import Placeholders
from kinoloom.io.console import warn

_SPARE = re.compile(
    r"(model\.)?(visual|vision_model|text_model|textual|decoder|module)\."  # the other half of a larger model
    r"|lm_head\.|(text|visual)_projection|logit_(scale|bias)|log_scale"  # its outputs
    r"|final_layer_norm\."  # OmniWeaving's second name for Qwen's norm
)
"""The name prefixes of tensors that an encoder's file is known to hold beside the part that we run."""


@contextmanager
def loading(item: Path) -> Iterator[None]:
    """A context in which transformers reads `item`, and its failures are reported as that item's fault.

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
    config: Path | dict[str, Any] | None = None,
    rename: Callable[[Iterable[Named]], Iterable[Named]] = SAME.from_native,
    **changes: Any,
) -> Any:
    """Load a model of transformers'. A missing tensor is an error, where the library would fill it with noise.

    `config` is by default the one in the folder `weights`, and `changes` are made to it. `rename` gives the tensors
    names that transformers knows.
    """
    config = config or weights / "config.json"
    described, read = f"the {model_type.__name__}", model_type.config_class.from_dict
    if isinstance(config, Path):
        read_config(config)  # or transformers would take a missing file for a Hub id
        described, read = f"{described} in {config}", model_type.config_class.from_pretrained
    always_float32 = (model_type._keep_in_fp32_modules or ()) if dtype == torch.float16 else ()
    tensors = Placeholders(rename(read_weights(weights)), dtype, always_float32)
    with loading(weights):
        parsed = read(copy.deepcopy(config), **changes)
        # A flat config names the whole model, whose renaming of tensors does not suit a part.
        parsed.model_type = model_type.config_class.model_type
        model, report = model_type.from_pretrained(
            None,
            config=parsed,
            state_dict=tensors.state,
            dtype=dtype,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    if faults := sorted([*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]):
        raise InputError(
            f"{weights} lacks {len(faults)} tensor(s) of {described}, such as {faults[0]}; "
            "check that it is the right encoder, and that it is whole."
        )
    _check_unused(model, sorted(report["unexpected_keys"]), weights, described)
    return tensors.fill(model, device).eval()


def _check_unused(model: Any, unused: list[str], weights: Path, described: str) -> None:
    """Refuse a file with more layers than its config has. Other unknown tensors may only be another program's notes."""

    def kind(name: str) -> str:
        return re.sub(r"\.\d+\.", ".#.", name.removeprefix(f"{model.base_model_prefix}."))

    kinds = set(map(kind, model.state_dict()))
    if deeper := [name for name in unused if kind(name) in kinds]:
        raise InputError(
            f"{weights} has more layers than {described}, such as {deeper[0]}; check that it is the right encoder."
        )
    if unknown := [name for name in unused if not _SPARE.match(name)]:
        warn(
            f"{weights} holds {some(unknown)}, which {type(model).__name__} does not use; check that it is that model."
        )


def load_tokenizer(folder: Path) -> Any:
    if not any((folder / name).exists() for name in ("tokenizer.json", "vocab.json")):  # or it makes an empty one
        raise InputError(f"{folder} holds no tokenizer; download it again.")
    with loading(folder):
        try:
            return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except (ImportError, ValueError):  # SigLIP's own class needs sentencepiece's model, and tokenizer.json does not
            return PreTrainedTokenizerFast.from_pretrained(folder)


def load_processor(processor_type: Any, folder: Path) -> Any:
    with loading(folder):
        return processor_type.from_pretrained(folder)
