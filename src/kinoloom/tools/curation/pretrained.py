"""Loading the models of curation's optional stages, whatever their architecture."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers.utils import logging

from kinoloom.core.errors import InputError
from kinoloom.engine.parallel.world import default_device
from kinoloom.io.console import say


@contextmanager
def loading_as(role: str, location: str) -> Iterator[None]:
    """A context in which transformers reads a model, quietly, and a failure names the model and its `role`."""
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    except (OSError, ValueError, KeyError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{location} cannot be loaded as {role} ({cause}); give the folder or Hub id of one, and for a gated "
            "model run `hf auth login`."
        ) from error
    finally:
        logging.set_verbosity(level)


def load_pretrained(model_type: Any, location: str, role: str, dtype: str = "float32") -> Any:
    """A model from a folder or the Hub, on the GPU if there is one. No code or pickle that comes with it is run."""
    device = default_device()
    say(f"Loading {location} on {device}.")
    logging.disable_progress_bar()
    with loading_as(role, location):
        model, report = model_type.from_pretrained(
            location,
            dtype=dtype,
            device_map=device,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        if missing := sorted(report["missing_keys"]):  # the library has filled them with noise
            raise ValueError(f"it lacks {len(missing)} tensor(s), such as {missing[0]}")
    return model.eval()
