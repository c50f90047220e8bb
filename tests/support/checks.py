"""Assertions that many tests share."""

import numpy as np
import torch


def as_tuple(outputs):
    if isinstance(outputs, dict):
        return tuple(outputs.values())
    return tuple(outputs) if isinstance(outputs, tuple | list) else (outputs,)


def as_array(x):
    if isinstance(x, torch.Tensor):
        x = x.detach().cpu()
        return (x.float() if x.dtype == torch.bfloat16 else x).numpy()
    return np.asarray(x)


def assert_matches(actual, expected, tolerance):
    """Equal shapes, equal integers, and floats within ``tolerance`` of the largest expected magnitude."""
    actual, expected = as_tuple(actual), as_tuple(expected)
    assert len(actual) == len(expected)
    for got, wanted in zip(map(as_array, actual), map(as_array, expected), strict=True):
        assert got.shape == wanted.shape
        assert (got.dtype.kind == "f") == (wanted.dtype.kind == "f") or not wanted.size, (
            got.dtype,
            wanted.dtype,
        )
        if wanted.dtype.kind == "f":
            largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * float(largest))
        else:
            np.testing.assert_array_equal(got, wanted)
