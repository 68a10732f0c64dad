"""Tensor names in Kandinsky's own checkpoints, which musubi and ComfyUI keep. diffusers has the same ones."""

from kinoloom.families.names import Names

TRANSFORMER = Names({})
