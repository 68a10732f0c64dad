"""diffusers imports torchao wherever it is installed, which then warns of parts that we do not use."""

import logging

_NOISE = {
    "torchao": "Failed to load",
    "torch.utils._pytree": "is an Enum subclass",
    "diffusers.quantizers.torchao.torchao_quantizer": "Unable to import `torchao` Tensor objects",
}


def silence_torchao() -> None:
    """Call before diffusers is imported. It loads nothing."""
    for name, phrase in _NOISE.items():
        logging.getLogger(name).addFilter(lambda record, phrase=phrase: phrase not in record.getMessage())  # type: ignore[misc]
