"""musubi-tuner's own networks, LoRA and loss, from a checkout of it, with random weights. It was written for 0.3.4."""

import logging
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from benchmarks.musubi_script import attend_in_float32, importable, resized_hunyuan, theirs
from kinoloom.engine.forecast.workload import Workload
from kinoloom.engine.weights.loading import empty_network

_TRAINERS = {
    "hunyuan15": ("hv_1_5_train_network", "HunyuanVideo15NetworkTrainer", "lora_hv_1_5"),
    "wan": ("wan_train_network", "WanNetworkTrainer", "lora_wan"),
}


@cache
def use_checkout(checkout: Path) -> None:
    sys.path.insert(0, str(checkout / "src"))
    logging.disable(logging.INFO)
    with importable():
        for script, _, _ in _TRAINERS.values():
            theirs(script)


def stepper(
    workload: Workload,
    device: torch.device,
    *,
    checkpointing: str = "full",
    swap_blocks: int = 0,
    attention: str = "torch",
    compile: bool = False,
) -> Callable[[Workload], Callable[[], float]]:
    """Build its trainer for a workload's model. Returns a function that gives, for a shape, one that takes a step.

    Attention is split by sample, which spares it a mask. Swapped blocks stream one way, from pinned memory.
    """
    name, on_gpu = workload.family.settings.family, device.type == "cuda"
    script, kind, lora = _TRAINERS[name]
    trainer, dtype = getattr(theirs(script), kind)(), torch.bfloat16 if on_gpu else torch.float32
    trainer.blocks_to_swap, trainer.config = swap_blocks, Namespace(patch_size=(1, 2, 2), v2_2=False)
    trainer._i2v_training = trainer._control_training = trainer.high_low_training = False
    args = Namespace(gradient_checkpointing=checkpointing != "none", weighting_scheme="none")
    accelerator = Namespace(device=device, autocast=partial(torch.autocast, device.type, torch.bfloat16, on_gpu))
    with redirect_stdout(None):
        model = _network(workload, attention, dtype, "cpu" if swap_blocks else device)
        if swap_blocks:
            config = theirs("modules.custom_offloading_utils").BlockSwapConfig
            model.enable_block_swap(swap_blocks, config(device, True, use_pinned_memory=True, h2d_only=True))
        model.move_to_device_except_swap_blocks(device)
        rank = workload.lora.rank
        adapter = theirs(f"networks.{lora}").create_arch_network(1.0, rank, rank, None, None, model)
        adapter.apply_to(None, model, apply_text_encoder=False, apply_unet=True)
        if args.gradient_checkpointing:
            model.enable_gradient_checkpointing(checkpointing == "offload")
        model.prepare_block_swap_before_forward()
    if compile:
        options = dict.fromkeys(("compile_dynamic", "compile_cache_size_limit"))
        options |= {"compile_backend": "inductor", "compile_mode": "default", "compile_fullgraph": False}
        model = trainer.compile_transformer(Namespace(**options), model)
    model.train(args.gradient_checkpointing)
    adapter.to(device).prepare_grad_etc(model)
    optimizer = torch.optim.AdamW(adapter.parameters(), 1e-5)

    def step(latents: torch.Tensor, noise: torch.Tensor, text: torch.Tensor, glyph: torch.Tensor) -> float:
        latents, noise, timesteps = latents.to(device), noise.to(device), torch.full((1,), 500.0, device=device)
        batch = {"t5": [text.clone()], "vl_embed": [text.clone()], "byt5_embed": [glyph]}
        noisy = (latents + noise) / 2
        output = trainer.call_dit(args, accelerator, model, latents, batch, noise, noisy, timesteps, torch.float32)
        loss, _ = trainer.compute_loss(args, output, timesteps, None, dtype, torch.float32, 0)
        loss.backward()
        nn.utils.clip_grad_norm_(adapter.get_trainable_params(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    def on(video: Workload) -> Callable[[], float]:
        sample = video.sample(empty_network(video.family))
        return partial(
            step, sample.latents, sample.noise, sample.conditioning.embeddings[0]["text"], torch.zeros(0, 1472)
        )

    return on


def _network(workload: Workload, attention: str, dtype: torch.dtype, device: torch.device | str) -> Any:
    """Its network, frozen, at the width and depth of ours."""
    from accelerate import init_empty_weights

    config = empty_network(workload.family).transformer.config
    heads, blocks = config.num_attention_heads, config.num_layers
    width, options = heads * config.attention_head_dim, {"attn_mode": attention, "split_attn": True}
    with init_empty_weights():
        if workload.family.settings.family == "wan":
            wan = theirs("wan.modules.model")
            model = wan.WanModel(dim=width, ffn_dim=config.ffn_dim, num_heads=heads, num_layers=blocks, **options)
            if dtype == torch.float32:
                attend_in_float32(wan)
        else:
            released = theirs("hunyuan_video_1_5.hunyuan_video_1_5_models").HunyuanVideo_1_5_DiffusionTransformer
            model = resized_hunyuan(released, width, heads, blocks, **options)
    matrix = cache(lambda shape: (torch.randn(shape) / (2 * shape[1:].numel() ** 0.5)).to(dtype))
    weights = {
        name: (matrix(x.shape) if x.ndim > 1 else torch.full(x.shape, float("weight" in name))).to(
            device, dtype, copy=True
        )
        for name, x in model.state_dict().items()
    }
    model.load_state_dict(weights, assign=True)
    return model.requires_grad_(False)
