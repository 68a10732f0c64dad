"""Silencing the warnings of torchao. We do not use it, but diffusers imports it wherever it is installed."""

import logging

_NOISE = {
    "torchao": "Failed to load",
    "torch.utils._pytree": "is an Enum subclass",
    "diffusers.quantizers.torchao.torchao_quantizer": "Unable to import `torchao` Tensor objects",
}


def silence_torchao() -> None:
    """Filter those warnings out of the logs. Call this before diffusers is imported; it imports nothing itself."""
    for name, phrase in _NOISE.items():
        logging.getLogger(name).addFilter(lambda record, phrase=phrase: phrase not in record.getMessage())  # type: ignore[misc]
