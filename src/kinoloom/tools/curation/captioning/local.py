"""A captioner that runs in this process, through transformers."""

from typing import Any

import torch
from PIL import Image
from transformers import PROCESSOR_MAPPING, AutoModelForImageTextToText, Idefics3Processor

from kinoloom.data.specs import Pixels
from kinoloom.tools.curation.captioning.questions import Answer, Question
from kinoloom.tools.curation.pretrained import load_pretrained, loading_as

_ROLE = "a vision-language model"


class LocalCaptioner:
    """Any chat model that takes several images. It decodes greedily, so the same clip gets the same caption."""

    def __init__(self, location: str) -> None:
        self._model = load_pretrained(AutoModelForImageTextToText, location, _ROLE, dtype="auto")
        with loading_as(_ROLE, location):
            self._processor = _processor_type(self._model.config).from_pretrained(location, trust_remote_code=False)
            self._template = self._processor.chat_template or self._processor.tokenizer.chat_template
            if not self._template:
                raise ValueError("it has no chat template, so it takes no instruction")
        if isinstance(self._processor, Idefics3Processor):
            self._processor.image_processor.do_image_splitting = False  # or each frame would be up to 17 tiles

    @torch.no_grad()
    def __call__(self, frames: Pixels, question: Question) -> Answer:
        model, processor = self._model, self._processor
        content = [*({"type": "image"} for _ in frames), {"type": "text", "text": question.text}]
        prompt = processor.apply_chat_template(
            [{"role": "user", "content": content}], self._template, add_generation_prompt=True
        )
        opened = prompt.startswith(processor.tokenizer.bos_token or "\0")
        images = [[Image.fromarray(frame) for frame in frames]]
        inputs = processor(text=[prompt], images=images, add_special_tokens=not opened, return_tensors="pt")
        inputs = inputs.to(model.device, model.dtype)
        output = model.generate(**inputs, max_new_tokens=question.most_tokens, do_sample=False)
        tokens = output[0, inputs["input_ids"].shape[1] :]
        text = processor.tokenizer.decode(tokens, skip_special_tokens=True)
        return Answer(text, "truncated" if len(tokens) >= question.most_tokens else "complete")


def _processor_type(config: Any) -> Any:
    """A model's processor, without its part for videos: frames go in as images, and that part needs torchvision."""
    if config.model_type == "smolvlm":
        return Idefics3Processor  # SmolVLM's own is this one with that part added, and cannot do without it
    whole = PROCESSOR_MAPPING[type(config)]
    parts = [name for name in whole.get_attributes() if name != "video_processor"]
    return type(whole.__name__, (whole,), {"get_attributes": classmethod(lambda _: parts)})
