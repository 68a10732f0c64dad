"""OmniWeaving's six tasks on a miniature checkpoint with the real encoder classes."""

import shutil
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import Qwen2VLImageProcessorPil

from kinoloom.core.errors import InputError
from kinoloom.data.decode import decode
from kinoloom.data.index.clip import Stream
from kinoloom.data.index.streams import loose_stream
from kinoloom.data.specs import ConditionInput, FrameSlice, VideoSpec
from kinoloom.engine.cache.encoding import Encoders, assemble
from kinoloom.engine.sampling.sampler import Sampler
from kinoloom.engine.sampling.settings import SamplingSettings
from kinoloom.families.base import TEXT, EncodeRequest
from kinoloom.families.omniweaving import OmniWeaving
from kinoloom.families.omniweaving.prompts import text_request
from kinoloom.families.omniweaving.templates import MODES, UPSTREAM_FILE
from kinoloom.io.media import write_image, write_video
from tests.families.support import load_network
from tests.miniatures import omniweaving, qwen

CPU = torch.device("cpu")
SIZE, FPS = (32, 32), Fraction(24)
CAPTION = 'It says "hi".'


def open_model(table, **changes):
    return OmniWeaving(OmniWeaving.settings_type.parse(table | changes))


def encoders_of(table, **changes):
    return Encoders(open_model(table, **changes), CPU, torch.float32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("omniweaving")


@pytest.fixture(scope="module")
def table(folder):
    return omniweaving.make(folder)


@pytest.fixture(scope="module")
def encoders(table):
    return encoders_of(table)


@pytest.fixture(scope="module")
def network(encoders):
    return load_network(encoders.family)


@pytest.fixture(scope="module")
def specs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    frames = np.random.default_rng(0).integers(0, 256, (9, 32, 32, 3), np.uint8)
    write_video(folder / "source.mp4", frames, FPS)
    source = ConditionInput(
        "aligned", "source", (FrameSlice(loose_stream(folder / "source.mp4", "source"), SIZE, range(9), FPS),)
    )
    images = []
    for index in range(2):
        write_image(folder / f"{index}.png", frames[index])
        images.append((FrameSlice(loose_stream(folder / f"{index}.png", "reference"), SIZE),))
    references = tuple(ConditionInput("reference", "reference", slices, at) for at, slices in enumerate(images))
    conditions = {
        "t2v": (),
        "i2v": (ConditionInput("frames", "first_frame", images[0]),),
        "key_frames_to_v": (
            ConditionInput("frames", "key_frame", images[0]),
            ConditionInput("frames", "key_frame", images[1], 2),
        ),
        "multi_imgs_to_v": references,
        "v2v": (source,),
        "tiv2v": (source, *references),
    }
    return {task: VideoSpec(task, SIZE, 9, FPS, (CAPTION,), each) for task, each in conditions.items()}


@pytest.fixture(scope="module")
def tuned(folder, table):
    model = qwen.model()
    model.load_state_dict(load_file(folder / "text_encoder/ckpt/text_encoder_model.safetensors"), strict=False)
    return model


def conversation(templates, mode, text, images, frames):
    """The model's inputs by way of the tokenizer's chat template. Each picture is 4 by 4 patches, or 4 tokens."""
    parts = [{"type": "image"}] * len(images) + [{"type": "video"}] * bool(frames)
    if mode == "tiv2v":
        labels = [{"type": "text", "text": label} for label in (templates.image_label, templates.video_label)]
        parts = [labels[0], *parts[:-1], labels[1], parts[-1]]
    user = {"role": "user", "content": [*parts, {"type": "text", "text": text}]}
    turns, tokenizer = [{"role": "system", "content": getattr(templates, mode)}, user], qwen.tokenizer()
    chat = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    chat = chat.replace("<|image_pad|>", "<|image_pad|>" * 4).replace("<|video_pad|>", "<|video_pad|>" * 8)
    kinds = [{"<|image_pad|>": 1, "<|video_pad|>": 2}.get(token, 0) for token in tokenizer.tokenize(chat)]
    inputs = {**tokenizer(chat, return_tensors="pt"), "mm_token_type_ids": torch.tensor([kinds])}
    if images:
        inputs |= Qwen2VLImageProcessorPil()(images, return_tensors="pt")
    if frames:
        each = Qwen2VLImageProcessorPil()(frames, return_tensors="pt")["pixel_values"].view(4, 16, 3, 2, 14, 14)
        each[0::2, :, :, 1] = each[1::2, :, :, 1]
        inputs |= {"pixel_values_videos": each[0::2].reshape(32, -1), "video_grid_thw": torch.tensor([[2, 4, 4]])}
    return inputs


@pytest.mark.parametrize("task", MODES)
def test_every_task_trains_and_samples(encoders, network, specs, task):
    sampler = Sampler(encoders.family, network, encoders, SamplingSettings(steps=2))
    prepared = sampler.prepare(specs[task], seed=0)
    assert sampler.decode(sampler.denoise([prepared])[0])[0].shape == (9, 32, 32, 3)

    network.zero_grad()
    network(prepared.noise[None], torch.tensor([0.5]), [prepared.conditioning]).square().mean().backward()
    idle = {weight for module in network.frozen_modules([task]) for weight in module.parameters()}
    assert [name for name, weight in network.named_parameters() if weight not in idle and not weight.grad.any()] == []


def test_conditions_and_masks_lie_where_upstream_puts_them(encoders, network, specs):
    masks = {"t2v": [0, 0, 0], "i2v": [1, 0, 0], "key_frames_to_v": [1, 0, 1], "multi_imgs_to_v": [0, 1, 1]}
    masks |= {"v2v": [1, 1, 1], "tiv2v": [1, 2, 2]}
    conditionings = [assemble(encoders.family, specs[task], encoders.encode) for task in masks]
    channels = network.condition_channels(torch.zeros(6, 1, 4, 3, 2, 2), conditionings)
    assert channels[:, 0, 4, :, 0, 0].tolist() == list(masks.values())
    torch.testing.assert_close(channels[5], channels[3] + channels[4])

    first, _, references, source, both = (conditioning.embeddings[0]["vision"] for conditioning in conditionings[1:])
    second = replace(specs["multi_imgs_to_v"], conditions=specs["multi_imgs_to_v"].conditions[1:])
    second = assemble(encoders.family, second, encoders.encode).embeddings[0]["vision"]
    torch.testing.assert_close(references, (first + second) / 2)
    torch.testing.assert_close(both, (source + references) / 2)


@pytest.mark.parametrize("setclip", [True, False])
@torch.no_grad()
def test_prompt_states_of_each_mode(table, tuned, specs, setclip):
    encoders = encoders_of(table, setclip=setclip)
    templates = encoders.family.templates
    for mode, spec in specs.items():
        request = text_request(spec, 0)
        pixels = decode(request.slices)
        images = [each[0] for each in pixels if len(each) == 1]
        inputs = conversation(templates, mode, CAPTION, images, list(pixels[-1]) if "v2v" in mode else [])
        hidden = tuned.model(**inputs, output_hidden_states=True).hidden_states
        # A token is a byte, or a marker, which `<` and `>` stand for.
        opening, closing = f"<system\n{getattr(templates, mode)}>\n<user\n", f"{CAPTION}>\n<assistant\n"
        start = -len(closing) if setclip and images else len(opening)

        states = encoders.encode(request)
        torch.testing.assert_close(states["text"], hidden[-3][0, start:])
        torch.testing.assert_close(states["deepstack"], torch.cat([hidden[1], hidden[3]])[:, start:])
        assert states["glyph"].shape == (len('Text "hi". ') + 1, omniweaving.GLYPH_WIDTH)


def test_reference_deepstack_keeps_only_the_rows_that_have_an_effect(table, encoders, specs):
    reference = encoders_of(table, deepstack="reference")
    assert "deepstack" not in reference.encode(text_request(specs["i2v"], 0))
    for task, tokens, rows in ("t2v", 1000, 15), ("i2v", 1394, 1138):
        request = text_request(replace(specs[task], captions=("long " * 400,)), 0)
        whole = encoders.encode(request)["deepstack"]
        assert whole.shape[1] == tokens
        assert torch.equal(reference.encode(request)["deepstack"], whole[:, :rows])


def test_dropout_leaves_the_prompt_of_a_simpler_task(encoders, specs):
    source, *references = specs["tiv2v"].conditions
    for conditions, task in ((source,), "v2v"), (tuple(references), "multi_imgs_to_v"), ((), "t2v"):
        requests = encoders.family.prompt_requests(replace(specs["tiv2v"], conditions=conditions), 0)
        assert requests == encoders.family.prompt_requests(specs[task], 0)


def test_captions_may_be_empty_or_look_like_control_tokens(encoders, specs):
    request = text_request(specs["tiv2v"], 0)
    empty, space, odd = (encoders.encode(replace(request, text=text))["text"] for text in ("", " ", "<|image_pad|>"))
    assert torch.equal(empty, space)
    assert len(odd) > len(space) + 10


@pytest.mark.parametrize(
    ("length", "shown"), [(1, [0, 0, 0, 0]), (49, [0, 16, 32, 48]), (73, [0, 14, 28, 43, 57, 72]), (97, None)]
)
def test_the_language_model_sees_the_trained_window_at_a_small_size(length, shown):
    frame_slice = FrameSlice(Stream("a.mp4"), (848, 480), range(200, 200 + length), FPS, start=Fraction(3))
    conditions = (
        ConditionInput("aligned", "source", (frame_slice,)),
        ConditionInput("reference", "reference", (FrameSlice(Stream("b.png"), frame_slice.size),)),
    )
    spec = VideoSpec("tiv2v", frame_slice.size, length, FPS, ("",), conditions)
    assert text_request(spec, 0).slices[1].frames == text_request(spec, 0, whole=False).slices[1].frames
    image, video = text_request(spec, 0, whole=False).slices
    assert [frame - 200 for frame in video.frames] == (shown or np.linspace(0, 96, 8).astype(int).tolist())
    assert (image.size, video.size, video.start) == ((560, 317), (744, 421), 3)


@pytest.mark.parametrize(
    ("name", "frames", "own", "shown"),
    [
        ("reference", 1, (600, 900), (600, 900)),
        ("key_frame", 1, (600, 900), (600, 900)),
        ("key_frame", 9, (600, 900), SIZE),
        ("first_frame", 1, (600, 900), SIZE),
        ("reference", 1, (4000, 10), SIZE),
    ],
)
def test_the_language_model_sees_references_and_key_frames_uncropped(name, frames, own, shown):
    image = FrameSlice(Stream("a", width=own[0], height=own[1], frames=frames), SIZE)
    condition = ConditionInput("reference" if name == "reference" else "frames", name, (image,))
    assert text_request(VideoSpec("i2v", SIZE, 9, FPS, ("",), (condition,)), 0).slices[0].size == shown


def test_references_that_do_not_fit_are_refused(encoders, specs):
    with pytest.raises(InputError, match=r"no room for 2 reference.*at least 9 frames"):
        encoders.family.condition_requests(replace(specs["multi_imgs_to_v"], frames=5))


@pytest.mark.parametrize("task", ["t2v", "i2v", "key_frames_to_v"])
def test_thinking_appends_the_greedy_reply(encoders, tuned, specs, task):
    family, spec = encoders.family, specs[task]
    images = [decode(condition.slices)[0][0] for condition in spec.conditions]
    inputs = conversation(family.templates, task, CAPTION.join(family.templates.thinking[task]), images, [])
    tokens = tuned.generate(**inputs, max_new_tokens=8, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    reply = qwen.tokenizer().decode(tokens, skip_special_tokens=True).strip()
    assert reply
    assert family.think(spec, lambda frame_slice: decode([frame_slice])[0], encoders[TEXT]) == f"{CAPTION} {reply}"


def test_thinking_is_refused_for_editing(encoders, specs):
    with pytest.raises(InputError, match="not v2v"):
        encoders.family.think(specs["v2v"], lambda frame_slice: decode([frame_slice])[0], encoders[TEXT])


def test_released_weights_need_templates_and_others_do_not(folder, table, encoders, tmp_path):
    with pytest.raises(InputError, match=r"set model\.templates to the clone"):
        open_model(table, templates=None).encoder(TEXT)

    shutil.copytree(folder / "text_encoder", tmp_path / "text_encoder", ignore=shutil.ignore_patterns("ckpt"))
    base, request = encoders_of(table, path=str(tmp_path), templates=None), EncodeRequest(TEXT, options={"mode": "t2v"})
    assert base.family.templates == encoders.family.templates
    assert not torch.allclose(base.encode(request)["text"], encoders.encode(request)["text"])


def test_upstreams_templates_are_read_and_never_run(table, tmp_path):
    file = tmp_path / UPSTREAM_FILE
    file.parent.mkdir(parents=True)
    turns = [f"system_prompt_{n} = {{'content': [{{'type': 'text', 'text': 'mode {n}'}}]}}" for n in range(1, 9)]
    labels = "def prepare_input(txt): return [{'text': 'one'}, {'type': 'image'}, {'text': 'two'}, {'text': txt}]"
    file.write_text("\n".join(["raise SystemExit", *turns, labels]))
    (tmp_path / "hyvideo/pipelines").mkdir()
    thinking = [f"expand_prefix = 'before {n}'\nexpand_postfix = 'after {n}'" for n in range(3)]
    (tmp_path / "hyvideo/pipelines/hunyuan_video_pipeline.py").write_text("\n".join(thinking))

    templates = open_model(table, templates=str(tmp_path)).templates
    assert templates == open_model(table, templates=str(file)).templates
    assert (templates.key_frames_to_v, templates.image_label, templates.video_label) == ("mode 4", "one", "two")
    assert templates.thinking["t2v"] == ("before 2", "after 2")

    file.write_text("\n".join([*turns[:5], labels]))
    with pytest.raises(InputError, match="does not hold system_prompt_1 to system_prompt_6"):
        open_model(table, templates=str(file)).encoder(TEXT)


def test_the_cache_key_covers_all_that_shapes_the_states(table, tmp_path):
    file = tmp_path / "mine.toml"
    file.write_text('v2v = "Edit it."')
    changes = [{}, {"templates": str(file)}, {"setclip": False}, {"deepstack": "off"}, {"deepstack_layers": [2]}]
    assert len({str(open_model(table, **change).encoder(TEXT).identity) for change in changes}) == len(changes)
    files = {file.name for file in open_model(table).encoder(TEXT).files}
    assert files >= {"text_encoder_model.safetensors", "byt5_model.pt", "tokenizer.json", "preprocessor_config.json"}

    file.write_text('v3v = "Edit it."')
    with pytest.raises(InputError, match="v3v is not a known key; did you mean v2v"):
        open_model(table, templates=str(file)).encoder(TEXT)


def test_a_layer_that_the_language_model_lacks_is_refused(table):
    with pytest.raises(InputError, match="asks for layer 8"):
        encoders_of(table, deepstack_layers=[8])[TEXT]
