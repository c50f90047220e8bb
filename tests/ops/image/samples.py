"""Seeded images and matrices, and MNN's results for them."""

import numpy as np
import torch

from mnn_torch.ops.image import colour
from tests.ops.image import runtime
from tests.support import oracle

IDENTITY = np.eye(3)


def pixels(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).integers(0, 256, shape, np.uint8))


def image_in(image_format, height, width, seed=0):
    """One noise image; a camera frame is a flat buffer."""
    if image_format in colour.CAMERA_FORMATS:
        return pixels(height * width + 2 * ((height + 1) // 2) * ((width + 1) // 2), seed=seed)
    return pixels(height, width, colour.channels(image_format), seed=seed)


def random_matrix(rng, kind, source, size):
    """A matrix whose output covers the source, give or take, and partly leaves it."""
    scale = np.array(source[::-1]) / size[::-1]
    if kind == "stretch":
        return np.diag([*scale, 1])
    if kind == "round":  # Few digits put many samples on ties and many cuts on pixel centres.
        linear = np.diag(rng.choice([-1, 0.1, 0.3, 1 / 3, 0.5, 1, 1.2, 2], 2))[:: rng.choice([1, 1, -1])]
        return np.vstack([np.column_stack([linear, rng.integers(-5, min(source) + 1, 2)]), [0, 0, 1]])
    angle = {"upright": 0, "tilted": rng.uniform(-0.012, 0.012)}.get(kind, rng.uniform(-np.pi, np.pi))
    turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    linear = turn * scale * rng.uniform(0.6, 1.5, 2) * rng.choice([1, 1, -1])
    shift = np.array(source[::-1]) * rng.uniform(0.3, 0.7, 2) - linear @ size[::-1] / 2
    last = [*(rng.uniform(-0.3, 0.3, 2) / size[::-1]), 1] if kind == "perspective" else [0, 0, 1]
    return np.vstack([np.column_stack([linear, shift]), last])


def mnn(image, size, matrix, source_size=None, dtype=torch.float32, **options):
    """``MNN.CVImageProcess`` on one (H, W, C) image or flat frame, with ImageProcess's options."""
    source = tuple(source_size or image.shape[:2])
    arguments = (image.numpy(), source, size, np.asarray(matrix))
    return torch.from_numpy(oracle.call(runtime.convert, *arguments, uint8=dtype == torch.uint8, **options))


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
