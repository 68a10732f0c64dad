"""Long videos, made by networks that are always right: frame k of each is a flat grey that tells k."""

from dataclasses import replace
from fractions import Fraction
from itertools import islice

import numpy as np
import pytest
import torch

from kinoloom.engine.cache.encoding import Encoders
from kinoloom.engine.parallel.settings import ParallelSettings
from kinoloom.engine.parallel.world import World
from kinoloom.engine.sampling.chunks import Chunks
from kinoloom.engine.sampling.requests import example_of
from kinoloom.engine.sampling.sampler import Sampler
from kinoloom.engine.sampling.settings import SampleRequest, SamplingSettings
from kinoloom.engine.sampling.shape import Shape
from kinoloom.engine.sampling.videos import Generation, long_video, write_videos
from kinoloom.families.nano import Nano, NanoSettings
from kinoloom.families.nano.encoders import CosineCodec
from kinoloom.families.network import Network
from kinoloom.io.media import read_video, write_image, write_video

FAMILY, CODEC, CPU = Nano(NanoSettings(family="nano")), CosineCodec(), torch.device("cpu")
SHAPE, WORLD = Shape((16, 16), 9, Fraction(24)), World(CPU, ParallelSettings())
LEVELS = 8


def counting(first, count):
    levels = (np.arange(first, first + count) * LEVELS + LEVELS).astype(np.uint8)
    return np.broadcast_to(levels[:, None, None, None], (count, 16, 16, 3)).copy()


def numbers(frames):
    return [round(frame.mean() / LEVELS) - 1 for frame in frames]


class Oracle(Network):
    """Heads straight for the latents that `answer` gives for a context."""

    def __init__(self, answer):
        super().__init__()
        self.answer, self.conditionings, self.weight = answer, [], torch.nn.Parameter(torch.zeros(1))

    def forward(self, noisy, sigma, conditionings):
        self.conditionings += conditionings
        return (noisy - torch.stack([self.answer(each) for each in conditionings])) / sigma[0]

    def blocks(self):
        return []


def count_on(conditioning):
    (first, *_) = numbers(CODEC.decode(conditioning.conditions[0].latents[0]))
    return CODEC(None, [counting(first, 9)])["mean"][None]


def make(answer, request, length, overlap, tasks, path=None, shape=SHAPE):
    chunks = Chunks.plan(shape, length, overlap, FAMILY.geometry, tasks)
    order = Generation(example_of(request, shape, FAMILY, length).spec, 0, path, chunks=chunks)
    settings = SamplingSettings(steps=1, guidance=1.0)
    return Sampler(FAMILY, Oracle(answer), Encoders(FAMILY, CPU, torch.float32), settings), order


@pytest.mark.parametrize(("overlap", "length", "task"), [(1, 25, "i2v"), (1, 26, "i2v"), (5, 23, "extend")])
def test_an_image_runs_on_with_no_frame_repeated_or_dropped(tmp_path, overlap, length, task):
    write_image(tmp_path / "a.png", counting(0, 1)[0])
    request = SampleRequest(image=str(tmp_path / "a.png"))
    sampler, order = make(count_on, request, length, overlap, ["i2v", "extend"], tmp_path / "out.mp4")
    write_videos(sampler, [order], WORLD)
    assert numbers(read_video(order.path)) == list(range(length))
    assert {conditioning.task for conditioning in sampler.network.conditionings[1:]} == {task}


def test_a_clip_runs_on_from_its_last_frames(tmp_path):
    write_video(tmp_path / "a.mp4", counting(0, 8), 24)
    sampler, order = make(count_on, SampleRequest(extend=str(tmp_path / "a.mp4")), 20, None, ["extend"], tmp_path)
    assert numbers(long_video(sampler, order, WORLD)) == list(range(3, 23))


@pytest.mark.parametrize("overlap", [1, 5])
def test_each_views_control_follows_along_to_its_very_end(tmp_path, overlap):
    for view in (0, 1):
        write_video(tmp_path / f"{view}.mp4", counting(4 * view, 23), 24)
    request, shape = SampleRequest(controls={"depth": f"{tmp_path}/{{view}}.mp4"}), SHAPE.but(view_ids=(0, 1))
    sampler, order = make(lambda each: each.conditions[0].latents, request, 23, overlap, ["control"], tmp_path, shape)
    frames = np.stack(list(long_video(sampler, order, WORLD)))
    assert numbers(frames[:, :, :16]) == list(range(23))
    assert numbers(frames[:, :, 16:]) == list(range(4, 27))


def test_a_model_that_takes_no_opening_has_it_held_in_its_sample(tmp_path, seen):
    ramp = CODEC(None, [counting(0, 9)])["mean"][None]
    sampler, order = make(lambda conditioning: ramp, SampleRequest(), 13, 5, ["t2v"], tmp_path)
    list(long_video(sampler, order, WORLD))
    assert (seen[1].conditioning.task, seen[1].conditioning.conditions) == ("t2v", ())
    assert numbers(CODEC.decode(seen[1].latents[0]))[:5] == [4, 5, 6, 7, 8]
    assert not torch.equal(seen[0].noise, seen[1].noise)


def test_key_frames_go_to_the_chunks_that_they_fall_in(tmp_path):
    write_image(tmp_path / "a.png", counting(0, 1)[0])
    request = SampleRequest(key_frames=(str(tmp_path / "a.png"),) * 2, key_times=(0.0, 20 / 24))
    _, order = make(None, request, 25, 1, ["i2v"])
    opening = order.spec.conditions[0].slices
    specs = [order.chunks.spec(order.spec, start, opening if start else ()) for start in (0, 8, 16)]
    found = [[(condition.name, condition.at) for condition in spec.conditions] for spec in specs]
    assert found == [[("key_frame", 0)], [("first_frame", 0)], [("key_frame", 1)]]


def test_frames_come_as_their_chunks_are_made(tmp_path):
    sampler, order = make(
        lambda conditioning: torch.zeros(1, 48, 3, 2, 2), SampleRequest(), 10**9, 1, ["t2v"], tmp_path
    )
    assert len(list(islice(long_video(sampler, order, WORLD), 17))) == 17
    assert len(sampler.network.conditionings) == 2


@pytest.mark.parametrize("opens", [False, True])
def test_a_controlled_chunk_is_given_its_opening_if_training_gave_one(tmp_path, opens):
    write_video(tmp_path / "depth.mp4", counting(0, 13), 24)
    request = SampleRequest(controls={"depth": str(tmp_path / "depth.mp4")})
    sampler, order = make(count_on, request, 13, 5, ["control"], tmp_path / "out.mp4")
    chunks = Chunks.plan(SHAPE, 13, 5, FAMILY.geometry, ["control"], opens_controls=opens)
    assert numbers(long_video(sampler, replace(order, chunks=chunks), WORLD)) == list(range(13))
    first, second = ([each.name for each in seen.conditions] for seen in sampler.network.conditionings)
    assert (first, second) == (["depth"], ["depth", "opening"] if opens else ["depth"])
