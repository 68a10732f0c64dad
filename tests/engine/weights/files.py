"""A small Wan transformer, written as other programs quantize it."""

import json

import gguf
import numpy as np
import torch
from safetensors.torch import save_file

from kinoloom.families.wan.names import TRANSFORMER
from tests.miniatures import wan


def model(folder):
    """Returns the `[model]` table, and its transformer under Wan's own names. Its rows are whole blocks of 64."""
    table = wan.make(folder, "2.1-t2v")
    torch.manual_seed(0)
    transformer = wan.transformer(attention_head_dim=16, ffn_dim=128, num_layers=3)
    transformer.save_pretrained(folder / "transformer")
    return table, dict(TRANSFORMER.to_native(transformer.state_dict().items()))


def is_large(name, tensor):
    return name.startswith("blocks.") and tensor.ndim == 2


def note(**values):
    return torch.tensor(list(json.dumps(values).encode()), dtype=torch.uint8)


def write_scaled(file, tensors, dtype, *, per_row=False, as_bytes=False, noted="beside"):
    """Returns the values that the file stands for."""
    stored, values, layers = dict(tensors), dict(tensors), {}
    top = torch.finfo(dtype).max if dtype.is_floating_point else 127
    name_of_format = str(dtype).removeprefix("torch.") if dtype.is_floating_point else "int8_tensorwise"
    for name, tensor in tensors.items():
        if is_large(name, tensor):
            scale = (tensor.abs().amax(1, keepdim=True) if per_row else tensor.abs().max()) / top
            codes = (tensor / scale if dtype.is_floating_point else (tensor / scale).round()).to(dtype)
            layer, values[name] = name.removesuffix(".weight"), codes.float() * scale
            stored |= {name: codes.view(torch.uint8) if as_bytes else codes, f"{layer}.weight_scale": scale}
            layers[layer] = {"format": name_of_format}
    if noted == "beside":
        stored |= {f"{layer}.comfy_quant": note(**each) for layer, each in layers.items()}
    save_file(stored, file, {"_quantization_metadata": json.dumps({"layers": layers})} if noted == "header" else None)
    return values


def write_gguf(file, tensors, kind, architecture="wan", quantized=is_large, metadata=()):
    """Returns the values that the file stands for, as llama.cpp's own Python package decodes them."""
    writer, values, kind = gguf.GGUFWriter(file, architecture), dict(tensors), gguf.GGMLQuantizationType[kind]
    for key, values_of_key in dict(metadata).items():
        writer.add_array(key, values_of_key)
    for name, tensor in tensors.items():
        if quantized(name, tensor):
            codes = gguf.quantize(tensor.numpy(), kind)
            writer.add_tensor(name, codes, raw_dtype=kind)
            values[name] = torch.from_numpy(gguf.dequantize(codes, kind))
        elif tensor.ndim > 4:
            writer.add_array(f"comfy.gguf.orig_shape.{name}", list(tensor.shape))
            writer.add_tensor(name, tensor.flatten(1).numpy())
        else:
            writer.add_tensor(name, np.ascontiguousarray(tensor.numpy()))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return values
