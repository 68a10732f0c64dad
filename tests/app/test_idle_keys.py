import pytest

import kinoloom
from kinoloom.app.commands.common import open_corpus
from tests.miniatures import wan
from tests.support import write_clips, write_recipe


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("idle")
    return write_recipe(folder, write_clips(folder / "clips", 2))


@pytest.mark.parametrize(
    ("override", "warning"),
    [
        ("data.key_frame_indices=[0,1]", "data[0].key_frame_indices has no effect without the task key_frames_to_v"),
        ("data.shard_keys=['video']", "is in the folder format, which does not read it"),
        ("data.caption_styles={lnog=1}", "data[0].caption_styles.lnog has no effect, as no caption has that style"),
        ("data.context_frames=5", "data[0].context_frames has no effect without the task extend"),
        ("data.window_stride=4", 'data[0].window_stride has no effect with windows = "chunk"'),
        ("data.control.edge=low", "data[0].control has no effect without the task control"),
        ("data.max_skew_seconds=1", "data[0].max_skew_seconds has no effect without a `rig`"),
        ("data.weight=2", "data[0].weight has no effect, as there is one source"),
        ("data.anonymous=true", "data[0].anonymous has no effect, as no file of the source is at a URL"),
        ("data.columns={caption='story'}", "`columns` has no effect"),
        ("train.decay_steps=9", 'train.decay_steps has no effect with schedule = "constant"'),
        ("train={warmup_steps=0,warmup_from_zero=true}", "train.warmup_from_zero has no effect without"),
        ("train.condition_dropout={reference=0.5}", "train.condition_dropout.reference has no effect"),
        ("train.profile=9", "train.profile has no effect, as the run ends at step 4"),
        ("parallel.head_groups=2", "parallel.head_groups has no effect without parallel.sequence"),
        ("validation.every=2", "validation.every has no effect without validation.prompts"),
        ("eval.keep_best=true", "eval.keep_best has no effect, as no source sets `held_out`"),
    ],
)
def test_a_key_that_cannot_apply_gets_one_warning(recipe, override, warning, capsys):
    assert open_corpus(recipe, [override]).sources[0].used.all()
    told = capsys.readouterr().err
    assert warning in told
    assert told.count("no effect") == 1


def test_keys_that_apply_get_none_and_nor_does_a_runs_own_recipe(recipe, capsys):
    applying = ["train.schedule=cosine", "train.decay_steps=9", "data.windows=slide", "data.window_stride=4"]
    open_corpus(recipe, applying)
    open_corpus(kinoloom.train(recipe, "train.steps=1") / "recipe.toml")
    assert "no effect" not in capsys.readouterr().err


def test_a_misspelt_style_is_told_the_nearest(tmp_path, capsys):
    (write_clips(tmp_path / "clips", 1) / "0.txt").unlink()
    (tmp_path / "clips/0.json").write_text('{"captioner": {"long": "a long one", "short": "short"}}')
    open_corpus(write_recipe(tmp_path, "clips", data={"caption_styles": {"lnog": 7, "short": 1}}))
    [told] = capsys.readouterr().err.splitlines()
    assert "caption_styles.lnog has no effect" in told
    assert "long" in told


def test_a_family_names_its_own(recipe, tmp_path, capsys):
    model = wan.make(tmp_path / "wan", "2.1-t2v") | {"load_other_expert": False}
    open_corpus(write_recipe(tmp_path, recipe.parent / "clips", model=model))
    assert "model.load_other_expert has no effect, as this model has one expert" in capsys.readouterr().err
