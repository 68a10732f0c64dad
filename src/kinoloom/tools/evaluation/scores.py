"""Scores of single frames, each uint8 RGB, [H, W, 3]."""

import math

import cv2
import numpy as np

from kinoloom.data.specs import Pixels

MOST_DECIBELS = 100.0
"""The PSNR of equal frames, which is otherwise infinite."""

_WINDOW, _WINDOW_SIGMA = 11, 1.5
_C1, _C2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2


def squared_error(frame: Pixels, target: Pixels) -> float:
    """The mean squared error, on levels from 0 to 255."""
    return float(np.square(frame.astype(np.float32) - target).mean(dtype=np.float64))


def psnr(mean_squared_error: float) -> float:
    """10·log₁₀(255² / MSE), in decibels."""
    return min(10 * math.log10(255**2 / mean_squared_error), MOST_DECIBELS) if mean_squared_error else MOST_DECIBELS


def ssim(frame: Pixels, target: Pixels) -> float:
    """Wang et al.'s structural similarity, averaged over the channels and every place where its window fits."""

    def mean(values: np.ndarray) -> np.ndarray:
        border = _WINDOW // 2
        return cv2.GaussianBlur(values, (_WINDOW, _WINDOW), _WINDOW_SIGMA)[border:-border, border:-border]

    x, y = frame.astype(np.float64), target.astype(np.float64)
    mean_x, mean_y = mean(x), mean(y)
    product, squares = mean_x * mean_y, mean_x**2 + mean_y**2
    covariance, variances = mean(x * y) - product, mean(x * x + y * y) - squares
    return float(((2 * product + _C1) * (2 * covariance + _C2) / ((squares + _C1) * (variances + _C2))).mean())


def edge_f1(found: Pixels, wanted: Pixels) -> float:
    """The F1 of two maps of white edges. An edge pixel counts as matched if the other map has one within a pixel."""
    maps = [each[..., 0] > 127 for each in (found, wanted)]
    if not all(each.any() for each in maps):
        return float(not any(each.any() for each in maps))
    near_found, near_wanted = (cv2.dilate(each.astype(np.uint8), np.ones((3, 3), np.uint8)) for each in maps)
    precision, recall = near_wanted[maps[0]].mean(), near_found[maps[1]].mean()
    return float(2 * precision * recall / (precision + recall)) if precision else 0.0


def motion_and_flicker(before: Pixels, after: Pixels) -> tuple[float, float]:
    """The mean length of Farnebäck's optical flow in pixels, and the mean change of level that it cannot explain."""
    new, old = (cv2.cvtColor(np.ascontiguousarray(each), cv2.COLOR_RGB2GRAY) for each in (after, before))
    height, width = new.shape
    flow = cv2.calcOpticalFlowFarneback(
        new, old, None, pyr_scale=0.5, levels=4, winsize=15, iterations=3, poly_n=5, poly_sigma=1.2, flags=0
    )
    origins = flow + np.dstack(np.meshgrid(np.arange(width), np.arange(height))).astype(np.float32)
    moved = cv2.remap(before.astype(np.float32), origins, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    # What has just come into the picture could not be explained by any flow.
    seen = ((origins > -0.5) & (origins < (width - 0.5, height - 0.5))).all(axis=2)
    change = np.abs(moved - after)
    return float(np.linalg.norm(flow, axis=2).mean()), float((change[seen] if seen.any() else change).mean())
