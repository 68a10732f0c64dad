"""The checkpoint that a report would keep."""

from statistics import fmean

import pytest

from kinoloom.tools.report.verdict import judge

CLIPS = 0.1, 0.5, 0.3, 0.9, 0.7
"""Each clip's own level. They differ far more than the checkpoints do."""
NOISE = 0.01, -0.01, 0.012, -0.008, 0.0


def entry(step, level, drift=None, noise=(0,) * 5, clips=CLIPS, fingerprint="a"):
    by_clip = {f"{place}.mp4": clip + level + noise[place] for place, clip in enumerate(clips)}
    loss = fmean(by_clip.values())
    return {"step": step, "loss": loss, "by_clip": by_clip, "drift": drift, "fingerprint": fingerprint}


def test_the_lowest_loss_is_kept_when_each_clip_agrees():
    verdict = judge([entry(1, 0.05, 0.001), entry(2, 0, 0.002), entry(3, 0.02, 0.003)], {1, 2, 3})
    assert verdict.headline == "Keep step 2"
    assert "it beats 2 of the other 2" in verdict.reasons[1]
    assert verdict.reasons[2].endswith("without the trigger is 0.002.")


def test_the_least_drift_decides_among_losses_within_chance():
    verdict = judge([entry(1, 0.05, 0.001), entry(2, 0, 0.002, NOISE), entry(3, 0, 0.009)], {1, 2, 3})
    assert (verdict.step, verdict.reasons[-1].endswith("0.002 against 0.009.")) == (2, True)
    assert verdict.candidates[1].margin == pytest.approx(0.01249, abs=1e-5)  # t(4) = 2.776, s = 0.01006, n = 5


def test_a_better_step_that_is_gone_and_a_loss_that_still_falls_are_named():
    gone = judge([entry(1, 0), entry(2, 0.01), entry(3, 0.02)], {2, 3})
    assert (gone.step, "Step 1 had 0.5, but was not kept" in gone.reasons[0]) == (2, True)
    assert "still falling" in judge([entry(1, 0.1), entry(2, 0)], {1, 2}).reasons[-1]


@pytest.mark.parametrize(
    ("log", "reason"),
    [
        ([], "No held-out loss"),
        ([entry(2, 0)], "Fewer than two"),
        ([entry(1, 0.1, fingerprint="b"), entry(2, 0)], "Fewer than two"),
        ([entry(1, 0.1, clips=CLIPS[:2]), entry(2, 0, clips=CLIPS[:2])], "rests on 2 clips"),
        ([entry(1, 0, noise=NOISE), entry(2, 0)], "no checkpoint differs"),
        ([{"step": 1, "loss": 0.2}, {"step": 2, "loss": 0.1}], "lacks each clip's loss"),
    ],
)
def test_thin_evidence_chooses_nothing_and_says_why(log, reason):
    verdict = judge(log, {1, 2})
    assert (verdict.step, "too thin" in verdict.headline) == (None, True)
    assert reason in " ".join(verdict.reasons)
