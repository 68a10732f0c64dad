import subprocess
import sys
from collections import Counter
from functools import partial
from itertools import islice

import pytest
import torch

from kinoloom.core.errors import InputError
from kinoloom.engine.training.settings import TrainSettings
from kinoloom.loaders import Replay, video_loader
from kinoloom.loaders.options import Options
from tests.data.formats.cosmos.sets import encoded, png, video, write
from tests.io.media.clips import flat

WIDE = [f"{number}.mp4" for number in range(8)]


@pytest.fixture(scope="module")
def loader(tmp_path_factory):
    """Eight wide videos and one tall one, and three files that a video loader leaves out."""
    files = {name: video(12, 100 * number) for number, name in enumerate(WIDE)}
    files |= {"tall.mp4": encoded([flat((9, 9, 9), 16, 64)] * 4), "slow.mp4": video(12, fps=5)}
    folder = write(tmp_path_factory.mktemp("clips"), files | {"still.png": png(flat((0, 0, 0))), "junk.mp4": b"junk"})
    keys = {"resolution": (48, 32), "frames": 2, "default_caption": "a clip"}
    return partial(video_loader, folder, index_folder=tmp_path_factory.mktemp("index"), **keys)


def seen(loader, steps=None):
    """Each batch as the clips, windows and pixels that it holds."""
    return [
        list(
            zip(batch["__key__"], batch["frame_start"].tolist(), batch["video"].flatten(1).sum(1).tolist(), strict=True)
        )
        for batch in islice(loader, steps)
    ]


def names(batches):
    return [sample[0] for batch in batches for sample in batch]


def test_batches_depend_on_the_seed_and_step_alone(loader):
    state = torch.get_rng_state()
    alone = seen(loader(batch_size=4), 6)
    assert seen(loader(batch_size=4, workers=2, prefetch=3), 6) == alone
    assert seen(loader(batch_size=4, start_step=4), 2) == alone[4:]
    first, second = (seen(loader(batch_size=2, rank=rank, world_size=2), 6) for rank in range(2))
    assert [a + b for a, b in zip(first, second, strict=True)] == alone
    assert seen(loader(batch_size=4, seed=1), 6) != alone
    assert torch.get_rng_state().equal(state)


def test_a_rare_shape_is_not_lost_and_every_batch_stacks(loader):
    made = loader(batch_size=2)
    assert Counter(names(seen(made, 9))) == dict.fromkeys([*WIDE, "tall.mp4"], 2)
    assert made.rejected == {"frame rate out of limits": 1, "not a video": 1, "unreadable": 1}


def not_these(sample):
    return None if sample["__key__"] in ("3.mp4", "tall.mp4") else sample | {"mine": torch.ones(1)}


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dropped_sample_is_counted_and_no_other_moves(loader, workers):
    made = loader(batch_size=2, transforms=[not_these], workers=workers)
    pairs = list(zip(names(seen(loader(batch_size=2), 9)), names(seen(made, 9)), strict=True))
    assert {before for before, after in pairs if before != after} == {"3.mp4", "tall.mp4"}
    assert not {"3.mp4", "tall.mp4"} & {after for _, after in pairs}
    assert list(made.dropped) == ["dropped by not_these"] and made.dropped.total() >= 4


def test_dropping_everything_is_an_error_and_not_a_hang(loader):
    with pytest.raises(InputError, match="returned None"):
        seen(loader(transforms=[lambda sample: None], workers=1), 1)


def with_damage(tmp_path, damaged, **keys):
    """A loader of 20 clips, of which some are overwritten after the scan."""
    folder = write(tmp_path / "clips", {f"{number}.mp4": video(2, number) for number in range(20)})
    made = video_loader(folder, frames=2, size=(16, 16), default_caption="a", index_folder=tmp_path / "index", **keys)
    for number in range(damaged):
        (folder / f"{number}.mp4").write_bytes(b"junk")
    return made


@pytest.mark.parametrize("keys", [{}, {"workers": 1}, {"replay": Replay()}, {"validation": True}])
def test_the_one_intact_clip_is_not_served_for_ever(tmp_path, keys):
    with pytest.raises(InputError, match=r"more than damage_limit=0.05 allows. The latest: .*\.mp4 has changed"):
        seen(with_damage(tmp_path, 19, **keys), 20)
    assert Options.damage_limit == TrainSettings.model_fields["damage_limit"].default


def test_damage_within_the_limit_is_named_once_and_loading_goes_on(tmp_path, capsys):
    made = with_damage(tmp_path, 1)
    assert len(set(names(seen(made, 60)))) == 19 and made.dropped["changed"] >= 3
    assert capsys.readouterr().err.count("draws another clip") == 1


def test_the_damage_limit_can_be_lifted(tmp_path):
    assert set(names(seen(with_damage(tmp_path, 19, damage_limit=1), 30))) == {"19.mp4"}


def test_what_transforms_drop_is_not_damage(loader):
    assert len(seen(loader(transforms=[not_these], damage_limit=0), 9)) == 9


@pytest.mark.parametrize(("ranks", "transforms"), [(1, []), (3, []), (12, []), (2, [not_these])])
def test_validation_shows_each_sample_once_in_order_with_equal_batches_on_all_ranks(loader, ranks, transforms):
    loaders = [
        loader(validation=True, batch_size=2, rank=r, world_size=ranks, transforms=transforms) for r in range(ranks)
    ]
    steps = list(zip(*loaders, strict=True))
    assert len(steps) == len(loaders[0]) and all(not batch["frame_start"].any() for step in steps for batch in step)
    pairs = [pair for step in steps for b in step for pair in zip(b["__key__"], b["__filler__"], strict=True)]
    real = [name for name, filler in pairs if not filler]
    assert [name for name in real if name in WIDE] == [name for name in WIDE if not transforms or name != "3.mp4"]
    assert real.count("tall.mp4") == (not transforms)
    assert sum(each.dropped.total() for each in loaders) == 2 * len(transforms)


def test_held_out_clips_go_to_validation_alone(loader):
    held, trained = (set(names(seen(loader(held_out=0.5, validation=flag), 18))) for flag in (True, False))
    assert held and trained and sorted([*held, *trained]) == [*WIDE, "tall.mp4"]


def test_replay_decodes_once_for_all_copies_and_resumes_anywhere(loader):
    decoded = []

    def noted(sample):
        decoded.append(sample["__key__"])
        return sample

    def brighten(sample, chance):
        sample["video"][0, 0, 0, 0] += 1  # in place, which must not reach the other copies
        return sample | {"frame_start": int(chance.integers(10**6))}

    keys = {"batch_size": 4, "replay": Replay(copies=3, pool=12, join=2, vary=brighten)}
    batches = seen(loader(transforms=[noted], **keys), 12)
    assert len(decoded) == 16 and Counter(names(batches)) == Counter(decoded * 3)
    samples = [sample for batch in batches for sample in batch]
    assert len({start for _, start, _ in samples}) == 48
    assert all(count % 3 == 0 for count in Counter(total for _, _, total in samples).values())
    assert seen(loader(start_step=4, workers=2, **keys), 8) == batches[4:]


@pytest.mark.parametrize(
    ("keys", "remedy"),
    [
        ({"rank": 2, "world_size": 2}, "count from 0"),
        ({"batch_size": 0}, "1 or more"),
        ({"damage_limit": 5}, "share from 0 to 1"),
        ({"batchsize": 2}, "batchsize"),
        ({"rig": "robot"}, "multiview_loader"),
        ({"frames": 99}, "no usable sample .*9 too short"),
        ({"replay": Replay(join=2)}, "does not divide"),
        ({"replay": Replay(), "validation": True}, "cannot replay"),
    ],
)
def test_bad_options_are_refused_at_once(loader, keys, remedy):
    with pytest.raises(InputError, match=remedy):
        loader(**keys)


def test_no_model_code_is_imported():
    script = (
        "import sys, kinoloom.loaders; print({'diffusers', 'transformers', 'kinoloom.families'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
