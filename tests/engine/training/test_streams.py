"""Training and sampling with sound, as a second latent stream."""

import json
import wave
from dataclasses import replace

import numpy as np
import pytest
import torch

import kinoloom
from kinoloom.app.commands.common import draws_of, family_of
from kinoloom.app.recipe import load_recipe
from kinoloom.core import flow
from kinoloom.core.errors import UnusableError
from kinoloom.core.workers import Ranks
from kinoloom.engine.cache.cache import Cache, collate
from kinoloom.engine.cache.fetch import fetch
from kinoloom.engine.sampling.sampler import Sampler
from kinoloom.engine.training.objectives.base import Objective
from kinoloom.engine.training.objectives.flow_matching import FlowMatching
from kinoloom.families.nano.network import NanoNetwork
from kinoloom.io.media import write_video
from tests.families.support import load_network
from tests.support import frames_of, metrics, tone, write_clip, write_recipe

TABLES = {"model": {"blocks": 1, "heads": 1}, "train": {"optimizer": "adamw", "batch": 3, "micro_batch": 3}}
DATA = {"audio": True, "fps": 8, "default_caption": "a square"}


def project(folder, **data):
    """Two clips with a tone, and `2.mp4` with no track."""
    for number, hertz in enumerate((400, 900, None)):
        write_clip(folder / f"clips/{number}.mp4", number, fps=8, hertz=hertz)
    return write_recipe(folder, "clips", data=DATA | data, **TABLES)


def step_of(recipe, *overrides):
    """The family, and the samples of the first step by clip."""
    settings = load_recipe(recipe, overrides)
    family = family_of(settings)
    draws, cache = draws_of(settings, family, Ranks()), Cache(family, settings.cache, torch.device("cpu"))
    drawn = [draws.at(1, slot) for slot in range(3)]
    return family, {draw.example.clip: cache.sample(draw, fetch(draw, cache.keys, None)) for draw in drawn}


def pitch(path, seconds=1):
    (samples,) = kinoloom.read_audio(path, rate=8000, channels=1, seconds=seconds)
    return np.abs(np.fft.rfft(samples)).argmax() / seconds


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    return project(tmp_path_factory.mktemp("streams"))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    recipe = project(tmp_path_factory.mktemp("streams"), tasks={"t2v": 1, "v2a": 1, "a2v": 1})
    return kinoloom.train(recipe, "train.steps=3", 'validation={prompts=["a"], at_start=false}')


@pytest.fixture
def calls(monkeypatch):
    """The noisy latents and noise levels of each call of the network."""
    found, forward = [], NanoNetwork.forward_streams

    def spy(self, noisy, sigma, conditionings):
        found.append((noisy, sigma))
        return forward(self, noisy, sigma, conditionings)

    monkeypatch.setattr(NanoNetwork, "forward_streams", spy)
    return found


def test_sound_has_a_noise_level_of_its_own_and_leaves_the_pictures_draws_alone(recipe):
    (_, heard), (_, silent) = step_of(recipe), step_of(recipe, "data.audio=false")
    for clip, sample in heard.items():
        assert (sample.sigma, silent[clip].others) == (silent[clip].sigma, {})
        assert sample.latents.equal(silent[clip].latents) and sample.noise.equal(silent[clip].noise)
    assert heard["0.mp4"].others["audio"].sigma.item() != pytest.approx(heard["0.mp4"].sigma)


def test_each_stream_is_noised_to_its_own_level_and_has_its_own_loss(recipe, calls):
    family, samples = step_of(recipe)
    batch, network = collate([samples["0.mp4"], samples["1.mp4"]]), load_network(family)
    losses, audio = FlowMatching()(network, batch, torch.float32), batch.others["audio"]
    ((noisy, sigma),) = calls
    assert sigma["audio"].equal(audio.sigma) and sigma["video"].equal(batch.sigma)
    torch.testing.assert_close(noisy["audio"], torch.lerp(audio.latents, audio.noise, audio.sigma[:, None, None]))
    errors = network.velocities(noisy, sigma, batch.conditionings)["audio"] - (audio.noise - audio.latents)
    torch.testing.assert_close(losses["audio_velocity"], errors.square().mean((1, 2)))


def test_a_clip_with_no_track_trains_as_it_does_in_a_run_without_sound(recipe):
    (family, heard), (_, silent) = step_of(recipe), step_of(recipe, "data.audio=false")
    ours, theirs = (FlowMatching()(load_network(family), collate([x["2.mp4"]]), torch.float32) for x in (heard, silent))
    assert ours["audio_velocity"].tolist() == [0] and ours["velocity"].equal(theirs["velocity"])


@pytest.mark.parametrize(("task", "given", "made"), [("v2a", "video", "audio"), ("a2v", "audio", "video")])
def test_a_given_stream_is_clean_and_has_no_loss(recipe, calls, task, given, made):
    family, samples = step_of(recipe, f"data.tasks={{{task}=1}}")
    assert "2.mp4" not in samples
    batch = replace(collate([samples["0.mp4"]]), timestep_offset=1.0)
    losses = dict(zip(batch.streams, FlowMatching()(load_network(family), batch, torch.float32).values(), strict=True))
    ((noisy, sigma),) = calls
    assert noisy[given].equal(batch.streams[given].latents)
    assert sigma[given] == losses[given] == 0 and sigma[made] > 0 and losses[made] > 0


def test_a_window_has_the_sound_of_its_own_frames_and_no_loss_past_a_short_track(tmp_path):
    sound = np.concatenate([tone(400, 9 / 8), tone(3000, 4 / 8)], axis=1)
    write_video(tmp_path / "clips/0.mp4", frames_of(0, 18), 8)
    with wave.open(str(tmp_path / "clips/0.wav"), "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes((sound * 32767).astype("<i2").tobytes())
    settings = load_recipe(write_recipe(tmp_path, "clips", data=DATA, **TABLES))
    family = family_of(settings)
    draws, cache = draws_of(settings, family, Ranks()), Cache(family, settings.cache, torch.device("cpu"))
    found = {}
    for draw in (draws.at(1, slot) for slot in range(2)):
        audio = cache.sample(draw, fetch(draw, cache.keys, None)).others["audio"]
        (start,) = cache.encoders.decode_sound(audio.latents[0])[:, :8000]
        found[round(audio.loss_mask.sum().item())] = 2 * np.abs(np.fft.rfft(start)).argmax()
    assert found == pytest.approx({18: 400, 8: 3000}, rel=0.05)  # the pitch, by the tokens that count


def test_an_objective_that_knows_only_the_video_is_refused_on_sound(recipe):
    class Pictures(Objective):
        name = "pictures"

        def losses(self, network, batch, dtype):
            errors = self.predict(network, batch.noise, batch, dtype) - flow.velocity(batch.latents, batch.noise)
            return {"flow": self.masked_mean(errors.square(), network, batch)}

    family, samples = step_of(recipe)
    with pytest.raises(kinoloom.InputError, match="pictures has no loss for the audio stream"):
        Pictures()(load_network(family), collate([samples["0.mp4"]]), torch.float32)


def test_sound_is_cached_once_and_again_when_it_changes(tmp_path):
    recipe = project(tmp_path)
    assert kinoloom.fill_cache(recipe, "data.audio=false")["encoded"]["latents"] == 3
    assert kinoloom.fill_cache(recipe)["encoded"]["latents"] == 2
    assert kinoloom.fill_cache(recipe, "data.resolution=[16,16]")["encoded"]["latents"] == 3
    entries = [each for each in kinoloom.list_cache(recipe)["entries"] if each["encoder"] == "audio_vae"]
    assert [(each["file"], each["seconds"]) for each in entries] == [("0.mp4", "0.00-1.12"), ("1.mp4", "0.00-1.12")]
    write_clip(tmp_path / "clips/0.mp4", 0, fps=8, hertz=500)
    assert kinoloom.fill_cache(recipe)["encoded"]["latents"] == 2


def test_an_entry_of_sound_decodes_to_a_sound_file(recipe, tmp_path):
    kinoloom.fill_cache(recipe)
    keys = {x["encoder"]: x["key"] for x in kinoloom.list_cache(recipe)["entries"] if x.get("file") == "1.mp4"}
    path = kinoloom.decode_entry(recipe, keys["audio_vae"], out=tmp_path / "back.wav")
    assert pitch(path) == pytest.approx(900, rel=0.05)
    assert kinoloom.read_audio(path, rate=8000).shape == (1, 9000)
    for encoder, name, remedy in (("audio_vae", "back.mp4", "with .wav"), ("vae", "back.wav", "with .mp4")):
        with pytest.raises(kinoloom.InputError, match=remedy):
            kinoloom.decode_entry(recipe, keys[encoder], out=tmp_path / name)


def test_the_log_and_the_report_show_each_streams_loss_and_previews_have_sound(run):
    lines = {task: rest for task, *rest in metrics(run, "task", "loss", "losses/velocity", "losses/audio_velocity")}
    assert {task: [each > 0 for each in losses[1:]] for task, losses in lines.items()} == {
        "t2v": [True, True],
        "v2a": [False, True],
        "a2v": [True, False],
    }
    assert lines["t2v"][0] == pytest.approx(sum(lines["t2v"][1:]))
    assert "Loss, audio_velocity" in (run / "report.html").read_text("utf-8")
    assert kinoloom.read_audio(run / "samples/step-00000003/0000.mp4", rate=8000).shape == (1, 9000)


@pytest.mark.slow
def test_a_run_with_sound_resumes_exactly_and_measures_each_stream_on_held_out_clips(tmp_path):
    for number in range(6):
        write_clip(tmp_path / f"clips/{number}.mp4", number, fps=8, hertz=300 + 100 * number)
    recipe = write_recipe(tmp_path, "clips", data=DATA | {"held_out": 0.5}, eval={"sigmas": [0.5]}, **TABLES)
    whole = kinoloom.train(recipe, "output=whole")
    kinoloom.train(recipe, "train.steps=2", "cache.mode=off")
    assert metrics(kinoloom.train(recipe), "loss", "grad_norm") == metrics(whole, "loss", "grad_norm")
    entry = json.loads((whole / "held_out.jsonl").read_text().splitlines()[-1])
    assert entry["loss"] == pytest.approx(entry["losses"]["velocity"] + entry["losses"]["audio_velocity"])


def test_each_stream_has_its_own_guidance(run):
    def made(*guidance):
        (path,) = kinoloom.sample(run, *guidance, prompt="a square", out=run / "guided.mp4", steps=1)
        return kinoloom.read_video(path), kinoloom.read_audio(path)

    plain, guided = made("sampling.guidance=1"), made("sampling.guidance=1", "sampling.audio_guidance=30")
    assert np.array_equal(plain[0], guided[0]) and not np.array_equal(plain[1], guided[1])


def test_a_given_stream_reaches_the_network_clean_and_the_file_as_it_was(run, calls, tmp_path):
    clip = write_clip(tmp_path / "given.mp4", 7, fps=8, hertz=700)
    (pictured,) = kinoloom.sample(run, prompt="a", audio=clip, out=tmp_path / "a2v.mp4", guidance=1)
    (dubbed,) = kinoloom.sample(run, prompt="a", sound_for=clip, out=tmp_path / "v2a.mp4", guidance=1)
    for name, (first, second) in {"audio": calls[:2], "video": calls[2:]}.items():
        assert first[0][name].equal(second[0][name]) and first[1][name] == second[1][name] == 0
    assert pitch(pictured) == 700 != pitch(dubbed)
    assert np.abs(kinoloom.read_video(dubbed) - kinoloom.read_video(clip).astype(int)).mean() < 2


@pytest.mark.parametrize("length", [None, 17])
def test_an_extension_opens_with_the_sound_of_the_frames_that_it_is_given(run, tmp_path, length):
    sound = np.concatenate([tone(3000, 1), tone(700, 1)], axis=1)
    write_video(tmp_path / "given.mp4", frames_of(0, 16), 8, audio=sound, audio_rate=16_000)
    write_video(tmp_path / "mute.mp4", frames_of(0, 16), 8)

    def opening_pitch(name):
        (path,) = kinoloom.sample(run, prompt="a", extend=tmp_path / name, length=length, out=tmp_path / "on.mp4")
        return pitch(path, seconds=0.5)

    assert opening_pitch("given.mp4") == pytest.approx(700, rel=0.05) != opening_pitch("mute.mp4")


def test_a_long_video_carries_its_sound_from_chunk_to_chunk(run, monkeypatch, tmp_path):
    made, denoise = [], Sampler.denoise_streams
    monkeypatch.setattr(Sampler, "denoise_streams", lambda *each: made.append(denoise(*each)) or made[-1])
    (path,) = kinoloom.sample(run, prompt="a", length=17, overlap=5, out=tmp_path / "long.mp4")
    assert made[1]["audio"][..., :10].equal(made[0]["audio"][..., 8:])  # 16 tokens a second, and 8 frames
    (samples,) = kinoloom.read_audio(path, rate=8000)
    assert (len(kinoloom.read_video(path)), len(samples)) == (17, 17_000) and samples[-1000:].std() > 0.01


def test_an_image_has_no_sound_and_nor_has_a_run_that_trained_on_none(recipe, run, tmp_path):
    assert kinoloom.sample(run, prompt="a", frames=1, out=tmp_path / "still.png")[0].exists()
    (path,) = kinoloom.sample(recipe, "data.audio=false", prompt="a", out=tmp_path / "silent.mp4")
    with pytest.raises(UnusableError, match="no sound"):
        kinoloom.read_audio(path)


def test_the_guidance_of_sound_is_said_to_be_idle_in_a_run_without_it(recipe, capsys):
    step_of(recipe, "data.audio=false", "sampling.audio_guidance=7")
    assert "sampling.audio_guidance has no effect, as the samples have no sound" in capsys.readouterr().err
