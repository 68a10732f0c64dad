"""The error of each way to quantize, on a trained transformer's weights: `python -m benchmarks.quantization`."""

import gguf
import torch
from torch import Tensor, nn
from transformers import AutoTokenizer, T5EncoderModel

from kinoloom.io.tensors.quantized import Gguf, Nf4, Quantized, Scaled

MODEL = "google/flan-t5-base"
PROMPT = "A red kite climbs over a harbour at dusk, while gulls circle the masts and the camera slowly pans left."


def one_scale(weight: Tensor) -> Quantized:
    """fp8 with one scale for the whole matrix, as ComfyUI's scaled fp8 files have it."""
    scale = weight.abs().max() / 448
    return Quantized(Scaled(), (weight / scale).to(torch.float8_e4m3fn), scale.expand(len(weight), 1), weight.shape[1])


def int8(weight: Tensor) -> Quantized:
    scale = weight.abs().amax(1, keepdim=True) / 127
    return Quantized(Scaled(torch.int8), (weight / scale).round().to(torch.int8), scale, weight.shape[1])


def blocks(kind: str, weight: Tensor) -> Quantized:
    codes = gguf.quantize(weight.numpy(), gguf.GGMLQuantizationType[kind])
    return Quantized(Gguf(kind), torch.from_numpy(codes), None, weight.shape[1])


WAYS = {
    "train.fp8": lambda weight: Scaled().encode(weight, torch.bfloat16),
    "train.nf4": lambda weight: Nf4().encode(weight, torch.bfloat16),
    "scaled fp8": one_scale,
    "int8": int8,
    **{kind: lambda weight, kind=kind: blocks(kind, weight) for kind in ("Q8_0", "Q5_1", "Q4_1", "Q4_0")},
}


@torch.no_grad()
def main() -> None:
    model, tokens = (
        T5EncoderModel.from_pretrained(MODEL),
        AutoTokenizer.from_pretrained(MODEL)(PROMPT, return_tensors="pt"),
    )
    weights = {layer: layer.weight.clone() for layer in model.modules() if isinstance(layer, nn.Linear)}
    expected, count = model(**tokens)[0], sum(weight.numel() for weight in weights.values())
    print("| Way | Bits | Weights | Output |")
    for name, encode in WAYS.items():
        size, errors = 0, []
        for layer, weight in weights.items():
            matrix = encode(weight)
            layer.weight.copy_(matrix.decode())
            size += matrix.codes.nbytes
            errors.append((layer.weight - weight).norm() / weight.norm())
        output = (model(**tokens)[0] - expected).norm() / expected.norm()
        print(f"| {name} | {8 * size / count:g} | {torch.stack(errors).mean():.1%} | {output:.1%} |")


if __name__ == "__main__":
    main()
