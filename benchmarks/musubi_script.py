"""Run a script of musubi-tuner's: `python musubi_script.py [--reduced] MODULE ARGUMENT...`.

Its sizes are in its source, so `--reduced` overrides them with those below, and has it compute in float32. This file
runs in musubi-tuner's own environment, so it imports nothing of ours, and nothing heavy that the script would not.
"""

import builtins
import inspect
import runpy
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest.mock import MagicMock, patch

import torch

WIDTH, HEADS, BLOCKS, FEED_FORWARD = 256, 2, 2, 688
"""Of the reduced transformers and text encoders alike."""
WAN_VAE_WIDTH, HUNYUAN_VAE_WIDTHS = 8, (4, 8, 16, 32, 64)
QWEN_TEXT = {
    "vocab_size": 512,  # it runs Qwen's head, which then takes the share of the work that it does at released size
    "hidden_size": WIDTH,
    "intermediate_size": FEED_FORWARD,
    "num_hidden_layers": BLOCKS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": 1,
}
QWEN_VISION = {"depth": 1, "hidden_size": 80, "intermediate_size": 80, "num_heads": 1, "out_hidden_size": WIDTH}


@contextmanager
def importable() -> Iterator[None]:
    """Let its modules be imported with no GPU, and with no torchvision, which caching and training never call."""
    usual = builtins.__import__

    def lenient(name: str, globals: Any = None, *more: Any, **named: Any) -> Any:
        unused = name.startswith("torchvision") and "musubi_tuner" in (globals or {}).get("__file__", "")
        return MagicMock() if unused else usual(name, globals, *more, **named)

    with ExitStack() as stack:
        if not find_spec("torchvision"):
            stack.enter_context(patch("builtins.__import__", lenient))
        if not torch.cuda.is_available():
            stack.enter_context(patch("torch.cuda.current_device", lambda: "cpu"))
        yield


def theirs(module: str) -> Any:
    return import_module(f"musubi_tuner.{module}")


def resized_hunyuan(released: type, width: int, heads: int, blocks: int, **options: Any) -> Any:
    """Its HunyuanVideo-1.5. The constructor assigns its sizes, which these properties overrule."""
    sizes = {"hidden_size": width, "heads_num": heads}
    fixed = {key: property(lambda _, size=size: size, lambda *_: None) for key, size in sizes.items()}
    model = type("Resized", (released,), fixed)(**options)
    model.double_blocks, model.num_double_blocks = model.double_blocks[:blocks], blocks
    return model


def attend_in_float32(wan: Any) -> None:
    """Keep its Wan from rounding attention's inputs to bfloat16, in which most CPUs are far slower."""
    attention = theirs("wan.modules.attention")
    attention.torch = Namespace(**vars(torch) | {"bfloat16": torch.float32})
    wan.flash_attention = partial(attention.flash_attention, dtype=torch.float32)


def _force(module: Any, name: str, **values: Any) -> None:
    """Have a module's function or class take these arguments, whatever its callers pass."""
    original = getattr(module, name)
    order = list(inspect.signature(original).parameters)
    setattr(module, name, lambda *given, **named: original(**dict(zip(order, given, strict=False)) | named | values))


def _reduce_wan_text() -> None:
    sizes = {"dim": WIDTH, "dim_attn": WIDTH, "dim_ffn": FEED_FORWARD, "num_heads": HEADS, "encoder_layers": BLOCKS}
    _force(theirs("wan.modules.t5"), "umt5_xxl", **sizes)
    theirs("wan.configs.wan_t2v_14B").t2v_14B.t5_dtype = torch.float32


def _reduce_wan() -> None:
    wan = theirs("wan.modules.model")
    _force(wan, "WanModel", dim=WIDTH, text_dim=WIDTH, ffn_dim=FEED_FORWARD, num_heads=HEADS, num_layers=BLOCKS)
    attend_in_float32(wan)


def _reduce_hunyuan_text() -> None:
    qwen, glyphs = theirs("qwen_image.qwen_image_utils"), theirs("hunyuan_video_1_5.hunyuan_video_1_5_text_encoder")
    text = QWEN_TEXT | {"rope_scaling": {"rope_type": "default", "mrope_section": [16, 24, 24]}}
    qwen.Qwen2_5_VLConfig = lambda kind=qwen.Qwen2_5_VLConfig, **_: kind(text_config=text, vision_config=QWEN_VISION)
    _force(qwen, "load_qwen2_5_vl", dtype=torch.float32)
    _force(glyphs, "T5Config", num_layers=1)
    _force(glyphs, "load_byt5", dtype=torch.float32)


def _reduce_hunyuan() -> None:
    models = theirs("hunyuan_video_1_5.hunyuan_video_1_5_models")
    _force(models, "SingleTokenRefiner", in_channels=WIDTH)
    released = models.HunyuanVideo_1_5_DiffusionTransformer
    models.HunyuanVideo_1_5_DiffusionTransformer = partial(resized_hunyuan, released, WIDTH, HEADS, BLOCKS)


_REDUCTIONS: dict[str, Callable[[], None]] = {
    "wan_cache_latents": lambda: _force(theirs("wan.modules.vae"), "_video_vae", dim=WAN_VAE_WIDTH),
    "wan_cache_text_encoder_outputs": _reduce_wan_text,
    "wan_train_network": _reduce_wan,
    "hv_1_5_cache_latents": lambda: _force(
        theirs("hunyuan_video_1_5.hunyuan_video_1_5_vae"), "AutoencoderKLConv3D", block_out_channels=HUNYUAN_VAE_WIDTHS
    ),
    "hv_1_5_cache_text_encoder_outputs": _reduce_hunyuan_text,
    "hv_1_5_train_network": _reduce_hunyuan,
}


def main() -> None:
    reduced = sys.argv[1] == "--reduced"
    del sys.argv[: 1 + reduced]
    with importable():
        if reduced and (reduce := _REDUCTIONS.get(sys.argv[0])):
            reduce()
        runpy.run_module(f"musubi_tuner.{sys.argv[0]}", run_name="__main__")


if __name__ == "__main__":
    main()
