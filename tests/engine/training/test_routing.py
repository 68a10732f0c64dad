"""Token routing in a run. `tests/families/test_contract.py` checks what each family computes with it."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import kinoloom
from benchmarks.common import peak_bytes
from kinoloom.core.routing import Routing
from kinoloom.engine.cache.cache import collate
from kinoloom.engine.forecast.flops import FlopCounter
from kinoloom.engine.forecast.peak import Forecaster
from kinoloom.engine.forecast.trace import trace
from kinoloom.engine.parallel.settings import ParallelSettings
from kinoloom.engine.training.trainer import RankBatch
from kinoloom.families.nano.network import NanoNetwork
from tests.engine.memory.networks import LORA, errors, gradients, rank_batch_of, trainer_of, workload_of
from tests.engine.training.test_loop import weights
from tests.miniatures import kandinsky5
from tests.support import metrics, write_manifest, write_recipe


def test_each_step_routes_other_tokens_and_only_in_training():
    workload = workload_of()
    plain, routed = trainer_of(workload), trainer_of(workload, token_routing=0.5)
    batch = rank_batch_of(workload, plain)
    first, again, second = (routed.backward(step, batch)[1]["velocity"] for step in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, second)

    sample, outputs = batch.filler, []
    for trainer in (plain, routed):
        with trainer.evaluating(ema=False) as network, torch.no_grad():
            outputs.append(network(sample.noise[None], torch.tensor([0.5]), [sample.conditioning]))
    assert torch.equal(*outputs)


@pytest.mark.parametrize("level", ["attention", "full", "offload"])
def test_activation_checkpointing_recomputes_the_same_route(level):
    workload = workload_of()
    kept, recomputed = (trainer_of(workload, token_routing=0.5, checkpointing=each) for each in ("none", level))
    assert max(errors(gradients(workload, recomputed), gradients(workload, kept))) < 1e-5


@pytest.mark.slow
def test_compiled_blocks_recompute_offloaded_inputs_with_the_graph_of_their_forward_pass(monkeypatch):
    graphs = []

    def noting(graph, _):
        return lambda *inputs: graphs.append(graph) or graph.forward(*inputs)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=noting, fullgraph=True))
    workload = workload_of({"family": "nano", "blocks": 3, "heads": 2}, LORA)
    plain = trainer_of(workload, token_routing=0.5)
    lean = trainer_of(workload, token_routing=0.5, compile=True, swap_blocks=3, checkpointing="offload")
    assert max(errors(gradients(workload, lean), gradients(workload, plain))) < 1e-5
    assert len(graphs) == 6
    assert graphs == graphs[::-1]


def test_a_run_resumes_exactly(tmp_path):
    train = {"steps": 4, "batch": 2, "save_every": 2, "schedule": "constant", "token_routing": 0.5}
    recipe = write_recipe(tmp_path, write_manifest(tmp_path), model={"family": "nano", "blocks": 3}, train=train)
    whole = kinoloom.train(recipe)
    kinoloom.train(recipe, "output=parts", "train.steps=2")
    parts = kinoloom.train(recipe, "output=parts")
    torch.testing.assert_close(weights(parts, 4), weights(whole, 4), rtol=0, atol=0)
    plain = kinoloom.train(recipe, "output=plain", "train.token_routing=0", "train.steps=1")
    assert metrics(plain, "loss")[0] != metrics(whole, "loss")[0]


def test_the_forecast_counts_the_memory_that_routing_saves():
    workload = workload_of({"family": "nano", "blocks": 3, "heads": 2}, size=(128, 128))
    forecaster, forecast, measured = Forecaster(workload, torch.float32, 1), [], []
    for share in (0.0, 0.75):
        trainer = trainer_of(workload, batch=1, micro_batch=1, token_routing=share)
        sample = workload.sample(trainer.network)
        measured.append(peak_bytes(partial(trainer.backward, 1, RankBatch([sample], sample, 1))))
        forecast.append(forecaster.peak(trainer.settings, ParallelSettings()).activations)
    assert measured[1] < 0.85 * measured[0]
    assert forecast[1] / forecast[0] == pytest.approx(measured[1] / measured[0], abs=0.03)


def test_a_network_that_cannot_route_is_refused(monkeypatch):
    monkeypatch.setattr(NanoNetwork, "routes_tokens", False)
    workload = workload_of()
    with pytest.raises(kinoloom.InputError, match=r"cannot route tokens; leave out train\.token_routing"):
        gradients(workload, trainer_of(workload, token_routing=0.5))


def test_a_later_stage_with_no_block_to_skip_is_refused_before_caching(tmp_path, monkeypatch):
    monkeypatch.setattr("kinoloom.app.runs.training.fill", lambda *_, **__: pytest.fail("it began to cache"))
    stages = [{"from_step": 3, "set": ["train.token_routing=0.5", "train.unrouted_blocks=[1, 1]"]}]
    with pytest.raises(kinoloom.InputError, match="the first 1 and the last 1 of the model's 2 see every token"):
        kinoloom.train(write_recipe(tmp_path, write_manifest(tmp_path, 2), stages=stages))


@pytest.mark.slow
def test_the_flops_of_a_long_video_do_not_magnify_the_rounding_of_routed_squares(tmp_path):
    workload = workload_of(kandinsky5.make(tmp_path, "nabla"), size=(256, 128), frames=121)
    for routing in (Routing(0.3), Routing(0.4)):
        traced = trace(replace(workload, routing=routing), torch.float32, "none").flops
        assert FlopCounter(workload).of_shape(workload, routing) == pytest.approx(traced, rel=0.02)


@pytest.mark.slow
def test_the_flops_are_those_that_torch_counts_and_the_forecast_sees_fewer_tokens():
    workload, routing = workload_of({"family": "nano", "blocks": 9, "heads": 2}, size=(64, 64)), Routing(0.5)
    network, counted = trainer_of(workload).network.train(), []
    for each in (None, routing):
        network.use_routing(each)
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            workload.objective(network, collate([workload.sample(network)]), torch.float32)
        counted.append(counter.get_total_flops())
    ours = FlopCounter(workload)
    assert counted[1] / counted[0] < 0.85  # half of the tokens skip four blocks of nine
    assert ours.of_shape(workload, routing) / ours.of_shape(workload) == pytest.approx(
        counted[1] / counted[0], rel=0.02
    )

    plain, routed = (trace(replace(workload, routing=each), torch.float32, "none") for each in (None, routing))
    assert routed.block_inputs == [
        size // (2 if 2 <= block < 6 else 1) for block, size in enumerate(plain.block_inputs)
    ]
