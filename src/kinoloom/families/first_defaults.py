"""Each family's defaults in the first release, whose runs did not store theirs. No value here may ever change.

A key that is added to `[model]` joins its family's table, with the value that earlier runs had in effect.
"""

from typing import Any

_PARTS = dict.fromkeys(("path", "transformer", "vae", "text_encoder", "tokenizer", "vae_tile"))
_ADAMW = {"optimizer": "adamw", "warmup_steps": 100}
_HUNYUAN: dict[str, dict[str, Any]] = {
    "model": _PARTS | dict.fromkeys(("text_encoder_2", "image_encoder", "variant")),
    "train": {"warmup_steps": 500},
    "lora_train": {"learning_rate": 1e-4, "warmup_steps": 100},
    "validation": {"shift": 5.0},
}

FIRST_DEFAULTS: dict[str, dict[str, dict[str, Any]]] = {
    "cosmos": {
        "model": _PARTS
        | {"controlnet": None, "controlnets": {}, "fresh_controlnet": False, "trains": "auto", "camera_count": 0},
        "train": _ADAMW | {"learning_rate": 4e-5, "weight_decay": 0.001, "shift": 5.0},
        "lora_train": {"learning_rate": 1e-4},
    },
    "hunyuan15": _HUNYUAN,
    "kandinsky5": {
        "model": {
            **_PARTS,
            **dict.fromkeys(("text_encoder_2", "tokenizer_2", "attention", "nabla_keep")),
            "nabla_sides": "bucket",
        },
        "train": _ADAMW | {"shift": 5.0},
        "lora_train": {"learning_rate": 1e-4},
    },
    "nano": {
        "model": {"path": None, "blocks": 3, "heads": 4},
        "train": {
            "steps": 800,
            "batch": 16,
            "micro_batch": 16,
            "learning_rate": 4e-3,
            "timesteps": "uniform",
            "shift": 4.0,
            "warmup_steps": 20,
            "checkpointing": "none",
        },
    },
    "omniweaving": {
        **_HUNYUAN,
        "model": {
            **_HUNYUAN["model"],
            "templates": None,
            "setclip": True,
            "deepstack": "reference",
            "deepstack_layers": [8, 16, 24],
            "thinking_tokens": 1000,
        },
    },
    "wan": {
        "model": {
            **_PARTS,
            "transformer_2": None,
            "image_encoder": None,
            "trains": "both",
            "load_other_expert": True,
            "expert_boundary": None,
        },
        "train": _ADAMW | {"timesteps": "uniform"},
        "lora_train": {"learning_rate": 1e-4},
    },
}
"""By family, in the shape of `Family.defaults`. For `[sampling]`, a family tells by the run's `Sources`."""
