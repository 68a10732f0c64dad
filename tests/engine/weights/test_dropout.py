"""A LoRA's dropout is a function of the seed, the step and the slot."""

import pytest
import torch

import kinoloom
from kinoloom.app.recipe import load_recipe
from kinoloom.engine.checkpoint.run import Run
from kinoloom.engine.weights.dropout import SampleDropout, draw_dropout
from kinoloom.families import FAMILIES
from tests.engine.memory.networks import LORA, trainer_of, workload_of
from tests.engine.parallel.test_gradients import ROUNDING, prepare
from tests.support import metrics, write_clips, write_recipe


def test_each_sample_layer_and_step_has_a_mask_of_its_own():
    layers = torch.nn.ModuleList(SampleDropout(0.25, 4000, by_sample=True) for _ in range(2))

    def dropped(step, slots, layer=0):
        draw_dropout(layers, 7, step, slots, torch.device("cpu"))
        return layers[layer](torch.ones(len(slots), 3, 4000))

    both = dropped(1, [4, 9])
    assert both.unique().tolist() == pytest.approx([0, 4 / 3])
    assert both.mean().item() == pytest.approx(1, abs=0.03)
    assert both[1:].equal(dropped(1, [9]))
    assert not any(both[:1].equal(other) for other in (both[1:], dropped(2, [4]), dropped(1, [4], layer=1)))
    assert layers[0].eval()(both).equal(both)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(FAMILIES.names()))
def test_micro_batches_change_no_familys_dropout(tmp_path, name):
    recipe, lora = prepare(tmp_path, name), ['lora={rank=2, targets="all"}', "train.steps=2"]
    apart, together, undropped = (
        metrics(kinoloom.train(recipe, *lora, f"output=runs/{number}", *more), "grad_norm")
        for number, more in enumerate([["lora.dropout=0.4", "train.micro_batch=1"], ["lora.dropout=0.4"], []])
    )
    for ours, theirs, plain in zip(apart, together, undropped, strict=True):
        assert ours == pytest.approx(theirs, rel=10 * ROUNDING.get(name, 1e-5))
        assert ours != pytest.approx(plain, rel=1e-3)


def test_a_run_that_began_with_a_mask_for_each_token_keeps_it(tmp_path):
    recipe = write_recipe(tmp_path, write_clips(tmp_path / "clips", 1), lora={"dropout": 0.1})
    assert load_recipe(recipe).lora.dropout_per == "sample"
    run = Run(tmp_path / "runs/recipe")
    run.write_record({"id": "old", "model": {"family": "nano"}})
    run.report.touch()
    assert load_recipe(recipe).lora.dropout_per == "token"


@pytest.mark.parametrize(("key", "gain", "whole"), [("rank_dropout", 4 / 3, False), ("module_dropout", 1, True)])
def test_ranks_are_dropped_singly_and_made_good_and_modules_whole(key, gain, whole):
    network = trainer_of(workload_of(lora=LORA.replace(**{key: 0.25}))).network
    down, tokens = network.blocks()[0].attn.to_q.lora_A["default"], torch.ones(400, 3, 64)
    draw_dropout(network, 0, 1, range(400), torch.device("cpu"))
    with torch.no_grad():
        gains = down.train()(tokens) / down.eval()(tokens)
    kept = gains != 0
    torch.testing.assert_close(gains, kept * float(gain))
    assert kept.float().mean() == pytest.approx(0.75, abs=0.06)
    assert kept.equal(kept[:, :1].expand_as(kept))
    assert kept.equal(kept[..., :1].expand_as(kept)) == whole
