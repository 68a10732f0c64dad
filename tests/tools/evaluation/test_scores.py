import cv2
import numpy as np
import pytest
import torch
from scipy import stats
from skimage import metrics

from kinoloom import InputError, evaluate
from kinoloom.data.controls import edges
from kinoloom.engine.sampling.requests import example_of
from kinoloom.engine.sampling.settings import SampleRequest
from kinoloom.io.media import read_video, write_video
from kinoloom.tools.evaluation import scores
from kinoloom.tools.evaluation.results import interval, write_results
from kinoloom.tools.evaluation.scoring import score_video
from tests.engine.sampling.test_long import FAMILY, SHAPE
from tests.support import frames_of


def texture(seed, height=48, width=96):
    noise = cv2.GaussianBlur(np.random.default_rng(seed).normal(size=(height, width, 3)), (0, 0), 2)
    return (128 + 30 * noise / noise.std()).clip(20, 235).astype(np.uint8)


def reference_ssim(frame, target):
    options = {"gaussian_weights": True, "use_sample_covariance": False, "data_range": 255, "channel_axis": -1}
    return metrics.structural_similarity(frame, target, **options)


@pytest.mark.parametrize("other", [texture(1), texture(0) // 2, np.roll(texture(0), 1, 1)])
def test_psnr_and_ssim_are_scikit_images(other):
    frame = texture(0)
    assert scores.psnr(scores.squared_error(frame, other)) == pytest.approx(
        metrics.peak_signal_noise_ratio(frame, other)
    )
    assert scores.ssim(frame, other) == pytest.approx(reference_ssim(frame, other), abs=1e-9)


def test_equal_frames_score_the_most():
    assert scores.psnr(scores.squared_error(texture(0), texture(0))) == 100
    assert scores.ssim(texture(0), texture(0)) == pytest.approx(1)


@pytest.mark.parametrize(
    ("found", "wanted", "f1"),
    [
        ([4], [4], 1),
        ([5], [4], 1),
        ([6], [4], 0),
        ([4], [4, 12], 2 / 3),
        ([4, 8, 12], [4], 1 / 2),
        ([], [4], 0),
        ([], [], 1),
    ],
)
def test_edge_f1_of_lines(found, wanted, f1):
    maps = np.zeros((2, 16, 16, 3), np.uint8)
    maps[0, :, found], maps[1, :, wanted] = 255, 255
    assert scores.edge_f1(*maps) == pytest.approx(f1)


def test_a_pan_is_motion_and_a_change_of_light_is_flicker():
    spec = texture(0)
    motion, flicker = scores.motion_and_flicker(spec[:, :80], spec[:, 3:83])
    assert motion == pytest.approx(3, rel=0.05)
    assert flicker < 1
    motion, flicker = scores.motion_and_flicker(spec, spec + 10)
    assert motion < 0.1
    assert flicker == pytest.approx(10, rel=0.02)


@pytest.mark.parametrize("count", [2, 3, 8, 500])
def test_intervals_are_students(count):
    values = np.random.default_rng(0).normal(size=count)
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    assert interval(values.tolist()) == pytest.approx(
        {"mean": values.mean(), "low": low, "high": high, "count": count}, 1e-4
    )


@pytest.mark.parametrize("passed", [0, 3, 64])
def test_the_interval_of_a_share_is_wilsons(passed):
    found = interval([1.0] * passed + [0.0] * (64 - passed))
    assert (found["low"], found["high"]) == pytest.approx(stats.binomtest(passed, 64).proportion_ci(method="wilson"))


def test_an_items_seeds_count_once_and_one_item_has_no_interval(tmp_path):
    rows = [("a", 1, 0, 1.0), ("a", 1, 1, 3.0), ("b", 1, 0, 6.0), ("a", 2, 0, 9.0)]
    cells = [
        {"item": item, "settings": {"step": step, "seed": seed}, "scores": {"x": x}} for item, step, seed, x in rows
    ]
    first, second = write_results(tmp_path, "A title", cells)["groups"]
    assert first == {"settings": {"step": 1}, "scores": {"x": interval([2.0, 6.0])}}
    assert second["scores"]["x"] == {"mean": 9.0, "low": None, "high": None, "count": 1}


def scored(made, length=None, shape=SHAPE, **request):
    return score_video(
        made, example_of(SampleRequest(**request), shape.but(size=(32, 32)), FAMILY, length), FAMILY.geometry
    )


def test_a_long_video_is_scored_over_all_its_frames_and_views(tmp_path):
    for view in (0, 1):
        write_video(tmp_path / f"{view}.mp4", frames_of(view, 40), 24)
    write_video(tmp_path / "made.mp4", np.concatenate([frames_of(0, 41)[1:], frames_of(5, 40)], axis=2), 24)
    made, target = read_video(tmp_path / "made.mp4"), [read_video(tmp_path / f"{view}.mp4") for view in (0, 1)]
    found = scored(tmp_path / "made.mp4", 40, SHAPE.but(view_ids=(0, 1)), video=f"{tmp_path}/{{view}}.mp4", task="i2v")
    made, target = np.concatenate(np.split(made, 2, axis=2)), np.concatenate(target)
    assert found["psnr"] == pytest.approx(metrics.peak_signal_noise_ratio(target, made))
    assert found["ssim"] == pytest.approx(np.mean(list(map(reference_ssim, made, target))))
    assert found["given_psnr"] == pytest.approx(metrics.peak_signal_noise_ratio(target[::40], made[::40]))


def test_a_video_follows_its_own_controls_and_anothers_less(tmp_path):
    own, other = tmp_path / "own.mp4", tmp_path / "other.mp4"
    write_video(own, [np.roll(texture(0, 32, 32), time, 1) for time in range(9)], 24)
    write_video(other, frames_of(2), 24)
    assert edges(read_video(own), "low").any()
    best, worse = (scored(made, video=str(own), computed=("edge:low", "blur:low")) for made in (own, other))
    assert (best["edge_f1"], best["blur_ssim"]) == pytest.approx((1, 1))
    assert worse["edge_f1"] < 0.6
    assert worse["blur_ssim"] < 0.9


def test_prompt_agreement_is_siglips_own_cosine(run, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast, SiglipConfig, SiglipImageProcessorPil, SiglipModel

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = sizes | {"vocab_size": 4, "max_position_embeddings": 6, "bos_token_id": None, "eos_token_id": None}
    model = SiglipModel(
        SiglipConfig(text_config=text, vision_config=sizes | {"image_size": 24, "patch_size": 8})
    ).eval()
    words = Tokenizer(models.WordLevel({"<unk>": 0, "<pad>": 1, "red": 2, "square": 3}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>").save_pretrained(tmp_path / "siglip")
    model.save_pretrained(tmp_path / "siglip")
    released = '{"tokenizer_class": "SiglipTokenizer", "pad_token": "<pad>"}'  # a class that needs sentencepiece
    (tmp_path / "siglip/tokenizer_config.json").write_text(released)
    (tmp_path / "prompts.txt").write_text("Red square")

    (cell,) = evaluate(run, items=tmp_path / "prompts.txt", frames=5, siglip=tmp_path / "siglip", name="siglip")[
        "cells"
    ]
    frames = list(read_video(run / "eval" / "siglip" / cell["file"]))
    pixels = SiglipImageProcessorPil(size={"height": 24, "width": 24})(frames, return_tensors="pt")
    logits = model(input_ids=torch.tensor([[2, 3, 1, 1, 1, 1]]), **pixels).logits_per_image
    cosine = ((logits - model.logit_bias) / model.logit_scale.exp()).mean().item()
    assert cell["scores"]["prompt_agreement"] == pytest.approx(cosine, abs=1e-5)
    with pytest.raises(InputError, match=r"none/config\.json cannot be read"):
        evaluate(run, items=tmp_path / "prompts.txt", siglip=tmp_path / "none")
