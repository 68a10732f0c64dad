"""LTX-2, against diffusers' own pipelines and `forward` on miniature checkpoints."""

import json
import math
from dataclasses import replace
from fractions import Fraction
from functools import cache
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from kinoloom.core.errors import InputError
from kinoloom.core.tasks import AUDIO, VIDEO
from kinoloom.data.decode import decode
from kinoloom.data.index.streams import loose_stream
from kinoloom.data.specs import ConditionInput, FrameSlice, VideoSpec
from kinoloom.engine.cache.encoding import Encoders
from kinoloom.engine.sampling.sampler import Sampler
from kinoloom.engine.sampling.settings import SamplingSettings
from kinoloom.families.base import AUDIO_CODEC, CODEC, TEXT, EncodeRequest
from kinoloom.families.batch import Condition, Conditioning
from kinoloom.families.ltx2.mel import log_mel
from kinoloom.families.ltx2.sampling import distilled_schedule, schedule
from kinoloom.io.media.write import compressed
from tests.families.support import load_network
from tests.miniatures import ltx2
from tests.real_size.releases import family_of
from tests.support import frames_of, write_clip

CPU = torch.device("cpu")
PROMPT, SIZE, FRAMES, FPS, SOUNDS = "  A cat, mewing.\n", (64, 32), 17, 25, 17
GRID = 3, 4, 8
SLOW = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Gives a version's `[model]` table, and its parts as diffusers' pipelines take them."""

    @cache
    def made(version):
        parts = ltx2.build(version)
        return ltx2.save(parts, tmp_path_factory.mktemp("ltx2")), parts

    return made


def noise(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def tokens_of(latents):
    return latents.flatten(2).mT


def sampled(family, conditions=(), task="t2v", **settings):
    """Our latents after three steps from fixed noise, and the arguments that ask diffusers for the same."""
    values = {**family.defaults["sampling"], **family.sampling_defaults(), "steps": 3, **settings}
    sampler = Sampler(family, load_network(family), Encoders(family, CPU, torch.float32), SamplingSettings(**values))
    spec = VideoSpec(task, SIZE, FRAMES, Fraction(FPS), (PROMPT,), tuple(conditions), audio=True)
    prepared = replace(sampler.prepare(spec, 0), noise=noise(1, 1, 4, *GRID), other_noise={AUDIO: noise(2, 8, SOUNDS)})
    guidance, audio_guidance = family.guidance, values.get("audio_guidance", values["guidance"])
    arguments = {
        "prompt": PROMPT,
        "negative_prompt": values.get("negative_prompt"),
        "width": SIZE[0],
        "height": SIZE[1],
        "num_frames": FRAMES,
        "frame_rate": FPS,
        "num_inference_steps": values["steps"],
        "guidance_scale": values["guidance"],
        "audio_guidance_scale": audio_guidance,
        "spatio_temporal_guidance_blocks": [1],
        "use_cross_timestep": family.version != "2.0",
        "output_type": "latent",
    }
    for stream in ("", "audio_"):
        arguments |= {f"{stream}stg_scale": guidance.stg, f"{stream}modality_scale": guidance.modality}
        arguments[f"{stream}guidance_rescale"] = guidance.rescale
    return sampler.denoise_streams([prepared]), arguments


def assert_pipeline_gives(ours, kind, parts, monkeypatch, **arguments):
    """Run a pipeline on the noise that `sampled` used. It draws the video's first, with any given tokens after it."""
    video, audio = noise(1, 1, 4, *GRID), noise(2, 8, SOUNDS)

    def fixed(shape, **_):
        if len(shape) == 5:
            return video
        if len(shape) == 4:
            return audio.view(1, 2, 4, SOUNDS).mT
        if shape[2] == 8:
            return audio.T[None]
        return torch.cat([tokens_of(video), torch.zeros(1, shape[1] - video[0, 0].numel(), 4)], dim=1)

    pipeline = getattr(diffusers, kind)(**parts)
    pipeline.set_progress_bar_config(disable=True)
    monkeypatch.setattr(f"{type(pipeline).__module__}.randn_tensor", fixed)
    theirs, vae, audio_vae = pipeline(**arguments), parts["vae"], parts["audio_vae"]
    pictures = (theirs.frames - vae.latents_mean.view(-1, 1, 1, 1)) / vae.latents_std.view(-1, 1, 1, 1)
    sounds = (theirs.audio.transpose(1, 2).flatten(2) - audio_vae.latents_mean) / audio_vae.latents_std
    torch.testing.assert_close((ours[VIDEO][:, 0], ours[AUDIO]), (pictures, sounds.mT), atol=1e-4, rtol=1e-4)


def image_condition(folder, at=0):
    image = Image.fromarray(np.random.default_rng(at).integers(0, 256, (*SIZE[::-1], 3), np.uint8))
    image.save(folder / f"{at}.png")
    return ConditionInput(
        "frames", "key_frame", (FrameSlice(loose_stream(folder / f"{at}.png", "key_frame"), SIZE),), at
    ), image


@pytest.mark.parametrize("version", [pytest.param("2.0", marks=SLOW), pytest.param("2.3", marks=SLOW), "2.5"])
def test_text_to_video_and_sound_equals_the_pipeline_under_all_its_guidance(model, monkeypatch, version):
    table, parts = model(version)
    family = family_of(table)
    ours, arguments = sampled(family)
    expected = (4, 4, 0, 1, 0) if version == "2.0" else (3, 7, 1, 3, 0.7)
    keys = "guidance_scale", "audio_guidance_scale", "stg_scale", "modality_scale", "guidance_rescale"
    assert (family.version, *map(arguments.get, keys)) == (version, *expected)
    assert_pipeline_gives(ours, "LTX2Pipeline", parts, monkeypatch, **arguments)


@SLOW
@pytest.mark.parametrize("version", ltx2.VERSIONS)
def test_image_to_video_equals_the_pipeline(model, monkeypatch, tmp_path, version):
    (table, parts), (condition, image) = model(version), image_condition(tmp_path)
    ours, arguments = sampled(family_of(table, image_crf=0), [condition], "i2v")
    assert_pipeline_gives(ours, "LTX2ImageToVideoPipeline", parts, monkeypatch, image=image, image_crf=0, **arguments)


@SLOW
def test_the_distilled_model_equals_the_pipeline(model, monkeypatch):
    from diffusers.pipelines.ltx2.utils import DISTILLED_SIGMA_VALUES

    table, parts = model("2.3")
    family = family_of(table, distilled=True)
    assert family.sampling_defaults() == {"steps": 8, "guidance": 1}
    ours, arguments = sampled(family, steps=8)
    parts = parts | {"scheduler": ltx2.scheduler(distilled=True)}
    assert_pipeline_gives(ours, "LTX2Pipeline", parts, monkeypatch, sigmas=DISTILLED_SIGMA_VALUES, **arguments)


@SLOW
@pytest.mark.parametrize("downscale", [1, 2])
def test_a_reference_video_equals_the_in_context_pipeline(model, monkeypatch, tmp_path, downscale):
    """That pipeline counts the reference in the spread that it rescales by, and in the tokens that set the shift."""
    from diffusers.pipelines.ltx2.pipeline_ltx2_ic_lora import LTX2ReferenceCondition

    table, parts = model("2.3")
    family = family_of(table, reference_downscale=downscale, guidance_rescale=0.0)
    stream = loose_stream(write_clip(tmp_path / "a.mp4", 0, frames=FRAMES, size=SIZE, fps=FPS), "source")
    condition = ConditionInput("aligned", "source", (FrameSlice(stream, SIZE, range(FRAMES), Fraction(FPS)),))
    ours, arguments = sampled(family, [condition], "v2v", shift=math.exp(1.1 / 3072 * 96 / downscale**2))
    [(_, [request])] = family.condition_requests(VideoSpec("v2v", SIZE, FRAMES, FPS, ("",), (condition,)))
    frames = list(map(Image.fromarray, decode(request.slices)[0]))
    assert frames[0].size == (SIZE[0] // downscale, SIZE[1] // downscale)
    arguments |= {"reference_conditions": [LTX2ReferenceCondition(frames)], "reference_downscale_factor": downscale}
    assert_pipeline_gives(ours, "LTX2InContextPipeline", parts, monkeypatch, **arguments)


def conditioning_of(family, seed=0, conditions=(), fps=FPS):
    widths = (8, 8) if family.version == "2.0" else (48, 16)
    embeddings = {f"{name}_text": noise(seed, 5, width) for name, width in zip((VIDEO, AUDIO), widths, strict=True)}
    return Conditioning("t2v", (embeddings,), tuple(conditions), fps=fps)


def their_forward(transformer, conditioning, video, audio, timestep, sigmas, **options):
    embeddings = conditioning.embeddings[0]
    return transformer(
        video,
        audio.mT,
        embeddings["video_text"][None],
        embeddings["audio_text"][None],
        timestep=1000 * timestep,
        audio_timestep=1000 * sigmas[AUDIO],
        sigma=1000 * sigmas[VIDEO],
        audio_sigma=1000 * sigmas[AUDIO],
        audio_num_frames=audio.shape[2],
        use_cross_timestep=transformer.config.cross_attn_mod,
        return_dict=False,
        **options,
    )


@pytest.mark.parametrize("levels", [(0.8, 0.3), (0.0, 0.6), (0.4, 0.0)], ids=["both", "v2a", "a2v"])
@pytest.mark.parametrize("version", ltx2.VERSIONS)
@torch.no_grad()
def test_two_noise_levels_an_opening_and_a_key_frame_equal_diffusers_forward(model, version, levels):
    table, parts = model(version)
    marked = version == "2.5"
    family, theirs = family_of(table, key_frame_marker=marked), parts["transformer"]
    opening, key_frame = noise(3, 1, 4, 2, *GRID[1:]), noise(4, 1, 4, 1, *GRID[1:])
    conditions = Condition("frames", "opening", opening), Condition("frames", "key_frame", key_frame, 2)
    conditioning, sigmas = (
        conditioning_of(family, 0, conditions, 30),
        dict(zip((VIDEO, AUDIO), torch.tensor(levels)[:, None], strict=True)),
    )
    noisy = {VIDEO: noise(1, 1, 1, 4, *GRID), AUDIO: noise(2, 1, 8, SOUNDS)}
    ours = load_network(family).velocities(noisy, sigmas, [conditioning])

    video = tokens_of(torch.cat([opening, noisy[VIDEO][0, :, :, 2:], key_frame], dim=2))
    frame = torch.arange(4).repeat_interleave(32)[None]
    pipeline = diffusers.LTX2ConditionPipeline(**parts)
    places = (
        theirs.rope.prepare_video_coords(1, *GRID, CPU, 30),
        pipeline._prepare_keyframe_coords(1, 4, 8, 16, 1, 30, CPU),
    )
    options = {"video_coords": torch.cat(places, dim=2), "video_keyframes_mask": (frame == 0)[..., None]}
    pictures, sounds = their_forward(
        theirs, conditioning, video, noisy[AUDIO], levels[0] * (frame == 2), sigmas, **options
    )
    torch.testing.assert_close(
        (tokens_of(ours[VIDEO][0]), ours[AUDIO].mT), (pictures[:, :96], sounds), atol=1e-5, rtol=1e-5
    )


@pytest.mark.parametrize("audio", [{}, {AUDIO: torch.zeros(1, 8, 0)}], ids=["no stream", "no track"])
def test_with_no_sound_the_picture_is_as_if_alone_and_the_audio_weights_learn_nothing(model, audio):
    table, parts = model("2.3")
    family = family_of(table)
    network, conditioning, video = load_network(family), conditioning_of(family), noise(1, 1, 1, 4, *GRID)
    sigmas = {VIDEO: torch.tensor([0.7]), AUDIO: torch.tensor([0.2])}
    ours = network.velocities({VIDEO: video, **audio}, sigmas, [conditioning])
    options = dict(zip(("num_frames", "height", "width"), GRID, strict=True), fps=FPS, isolate_modalities=True)
    with torch.no_grad():
        inputs = tokens_of(video[0]), noise(2, 1, 8, 3), sigmas[VIDEO], sigmas
        alone, _ = their_forward(parts["transformer"], conditioning, *inputs, **options)
    torch.testing.assert_close(tokens_of(ours[VIDEO][0]), alone, atol=1e-5, rtol=1e-5)
    assert {name: each.shape for name, each in ours.items() if name != VIDEO} == dict.fromkeys(audio, (1, 8, 0))
    ours[VIDEO].square().sum().backward()
    learning = {name for name, weight in network.named_parameters() if weight.grad.any()}
    assert learning == {
        name
        for name, _ in network.named_parameters()
        if "audio" not in name and "a2v" not in name and "av_" not in name
    }


def test_samples_with_other_conditions_and_frame_rates_share_a_batch_in_bfloat16_too(model):
    family = family_of(model("2.0")[0])
    frame, source = noise(3, 1, 4, 1, *GRID[1:]), Condition("aligned", "source", noise(4, 1, 4, *GRID))
    conditions = [(), (Condition("frames", "a", frame), source), (Condition("frames", "b", frame, 2),)]
    conditionings = [conditioning_of(family, seed, own, 20 + seed) for seed, own in enumerate(conditions)]
    noisy = {VIDEO: noise(1, 3, 1, 4, *GRID), AUDIO: noise(2, 3, 8, SOUNDS)}
    network, sigmas = load_network(family), {VIDEO: torch.tensor([0.2, 0.5, 0.9]), AUDIO: torch.tensor([0.7, 0.1, 0.4])}
    together = network.velocities(noisy, sigmas, conditionings)
    for place, conditioning in enumerate(conditionings):
        own = (
            {name: each[place : place + 1] for name, each in streams.items()} for streams in (noisy, sigmas, together)
        )
        torch.testing.assert_close(
            network.velocities(next(own), next(own), [conditioning]), next(own), atol=1e-5, rtol=1e-5
        )
    residuals = []
    network.blocks()[-1].register_forward_hook(lambda block, inputs, outputs: residuals.extend(outputs))
    with torch.autocast("cpu", torch.bfloat16):
        rounded = network.velocities(noisy, sigmas, conditionings)
    assert [each.dtype for each in residuals] == [torch.bfloat16] * 2
    torch.testing.assert_close(rounded, together, atol=0.1, rtol=0.1, check_dtype=False)


def test_the_mel_spectrogram_is_librosas():
    recorded = json.loads((Path(__file__).parents[1] / "vectors/librosa_mel.json").read_text())
    time = np.arange(4000) / 16000
    chirp, burst = np.sin(2 * np.pi * (100 + 15000 * time) * time) / 2, np.random.default_rng(0).uniform(-1, 1, 4000)
    ours = log_mel(torch.tensor(np.stack([chirp, burst * (time < 0.1)]), dtype=torch.float32), 16000, 160, 64)
    assert list(ours.shape) == recorded["shape"]
    expected = torch.tensor(recorded["log_mel"]).exp()
    torch.testing.assert_close(ours[:, recorded["frames"]].exp(), expected, atol=1e-6, rtol=1e-4)
    assert log_mel(torch.ones(2, 267), 16000, 160, 64).shape == (2, 2, 64)  # one frame's time at 60 fps


@pytest.mark.parametrize(("version", "rate"), [("2.0", 24_000), pytest.param("2.3", 48_000, marks=SLOW)])
@torch.no_grad()
def test_the_codecs_equal_the_pipelines_steps(model, version, rate):
    table, parts = model(version)
    family, pipeline, vae, audio_vae = family_of(table), diffusers.LTX2Pipeline, parts["vae"], parts["audio_vae"]
    encoders, waveform = Encoders(family, CPU, torch.float32), noise(0, 2, 6000) / 4
    latents = encoders[AUDIO_CODEC](EncodeRequest(AUDIO_CODEC), [waveform.numpy()])["mean"]
    z = audio_vae.encode(log_mel(waveform, 16000, 160, 16)[None]).latent_dist.mode()
    packed = pipeline._normalize_audio_latents(
        pipeline._pack_audio_latents(z), audio_vae.latents_mean, audio_vae.latents_std
    )
    torch.testing.assert_close(latents.T, packed[0])
    assert latents.shape[1] - family.geometry.audio.tokens(9, 24) in (0, 1)
    sound = encoders[AUDIO_CODEC].decode(latents)
    np.testing.assert_allclose(sound, parts["vocoder"](audio_vae.decode(z).sample)[0], atol=1e-4)
    assert (family.geometry.audio.decoded_rate, sound.shape) == (rate, (2, 37 * rate // 100))

    pixels = frames_of(0)
    encoded = encoders[CODEC](EncodeRequest(CODEC), [pixels])
    z = vae.encode(torch.tensor(pixels).permute(3, 0, 1, 2)[None] / 127.5 - 1).latent_dist.mode()
    torch.testing.assert_close(encoded["mean"], pipeline._normalize_latents(z, vae.latents_mean, vae.latents_std)[0])
    assert not encoded["std"].any()
    theirs = ((vae.decode(z).sample[0].permute(1, 2, 3, 0) + 1) * 127.5).clamp(0, 255)
    np.testing.assert_allclose(encoders.decode(encoded["mean"]), theirs, atol=0.51)


@pytest.mark.parametrize("version", ["2.0", "2.3"])
@torch.no_grad()
def test_a_prompt_is_what_the_pipelines_connectors_give(model, monkeypatch, version):
    monkeypatch.setattr("kinoloom.families.ltx2.encoders._PROJECTION_ROWS", 5)
    table, parts = model(version)
    encoders = Encoders(family_of(table), CPU, torch.float32, stream=True)
    for prompt in (PROMPT, ""):
        video, audio, _ = parts["connectors"](*diffusers.LTX2Pipeline(**parts)._get_gemma_prompt_embeds(prompt))
        ours = encoders.encode(EncodeRequest(TEXT, text=prompt))
        torch.testing.assert_close(ours, {"video_text": video[0], "audio_text": audio[0]}, atol=1e-4, rtol=1e-4)
    assert encoders[TEXT].gemma.embed_tokens.weight.stride() == (0, 0)  # it is read from its file


def test_the_schedule_is_diffusers_at_the_released_size_and_falls_from_any_start():
    theirs = ltx2.scheduler()
    theirs.set_timesteps(sigmas=np.linspace(1, 1 / 30, 30), mu=0.95 + 1.1 * (6120 - 1024) / 3072)
    assert schedule(6120, 30, 1.0, 1.0).sigmas == pytest.approx(theirs.sigmas[:-1].tolist(), abs=1e-5)
    for solver in (schedule(10**6, 5, 2.0, 0.6), distilled_schedule(5, 2.0, 0.6)):
        assert solver.sigmas[0] == pytest.approx(0.6)
        assert len(solver.sigmas) == 5
        assert all(np.diff([*solver.sigmas, 0]) < 0)
    assert schedule(6120, 1, 1.0, 1.0).sigmas == pytest.approx([1])


def test_a_given_image_is_compressed_as_diffusers_does_and_a_frame_of_video_is_not(model, tmp_path):
    from diffusers.pipelines.ltx2.utils import apply_image_conditioning_crf
    from skimage.data import astronaut

    photo = astronaut()[100:228, 150:278]
    for crf in (18, 33):
        ours, theirs = compressed(photo[None], crf)[0], apply_image_conditioning_crf(photo, crf)
        errors = [np.abs(each - photo.astype(float)).mean() for each in (ours, theirs)]
        assert errors[0] == pytest.approx(errors[1], rel=0.15)
        assert ours.mean() == pytest.approx(photo.mean(), abs=0.5)

    video = loose_stream(write_clip(tmp_path / "a.mp4", 0), "source")
    conditions = image_condition(tmp_path)[0], ConditionInput("frames", "key_frame", (FrameSlice(video, SIZE),), 1)
    spec = VideoSpec("key_frames_to_v", SIZE, FRAMES, FPS, ("",), conditions)
    for version, effect in (("2.3", "x264 crf 33"), ("2.5", "x264 crf 18")):
        image, frame = (request.slices[0] for _, [request] in family_of(model(version)[0]).condition_requests(spec))
        assert (image.effect.stored(), frame.effect) == (effect, None)
    assert not np.array_equal(decode([image]), decode(conditions[0].slices))


def test_what_it_cannot_honour_is_refused(model, tmp_path):
    table, _ = model("2.3")
    with pytest.raises(InputError, match="stg_blocks has 2, but the blocks are numbered from 0 to 1"):
        family_of(table, stg_blocks=[0, 2])
    weighted = replace(image_condition(tmp_path)[0], kind="aligned", name="depth", weight=0.5)
    with pytest.raises(InputError, match=r"depth has the weight 0\.5, but LTX-2 takes a control whole"):
        family_of(table).condition_requests(VideoSpec("control", SIZE, FRAMES, FPS, ("",), (weighted,)))
    assert set(family_of(table, stg=0.0).unread_keys()) == {"stg_blocks", "key_frame_marker"}
