"""A tiny Qwen2.5-VL with random weights, and a tokenizer that has a token for each byte."""

from tokenizers.pre_tokenizers import ByteLevel
from transformers import (
    Qwen2_5_VLConfig,
    Qwen2_5_VLForConditionalGeneration,
    Qwen2_5_VLTextConfig,
    Qwen2_5_VLTextModel,
    Qwen2Tokenizer,
)

WIDTH = 16
LAYERS = 4

_SPECIAL = ["endoftext", "im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad"]
_ID = {name: 256 + index for index, name in enumerate(_SPECIAL)}
_CHAT = (
    "{% for turn in messages %}{{ '<|im_start|>' + turn.role + '\n' }}"
    "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|' + part.type + '_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}{{ '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def tokenizer():
    special = [f"<|{name}|>" for name in _SPECIAL]
    vocab = {token: index for index, token in enumerate([*sorted(ByteLevel.alphabet()), *special])}
    return Qwen2Tokenizer(vocab, [], eos_token="<|im_end|>", extra_special_tokens=special, chat_template=_CHAT)


def text_config(layers=LAYERS):
    return Qwen2_5_VLTextConfig(
        vocab_size=256 + len(_SPECIAL),
        hidden_size=WIDTH,
        intermediate_size=32,
        num_hidden_layers=layers,
        num_attention_heads=2,
        num_key_value_heads=1,
        initializer_range=0.3,  # large enough for a token's state to depend on the tokens before it
        rope_parameters={"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]},
        bos_token_id=_ID["endoftext"],
        eos_token_id=_ID["im_end"],
        pad_token_id=_ID["endoftext"],
    )


def text_model(layers=LAYERS):
    """The language model alone. Seed torch first."""
    return Qwen2_5_VLTextModel(text_config(layers)).eval()


def model(layers=LAYERS):
    """The whole model, with its vision tower and output layer. Seed torch first."""
    vision = {
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 2,
        "out_hidden_size": WIDTH,
        "fullatt_block_indexes": [0],
        "tokens_per_second": 2,
    }
    config = Qwen2_5_VLConfig(
        text_config=text_config(layers).to_dict(),
        vision_config=vision,
        image_token_id=_ID["image_pad"],
        video_token_id=_ID["video_pad"],
        vision_start_token_id=_ID["vision_start"],
        vision_end_token_id=_ID["vision_end"],
    )
    return Qwen2_5_VLForConditionalGeneration(config).eval()
