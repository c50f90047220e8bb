"""The forms of Det and Svd for devices without their kernels, against LAPACK."""

import pytest
import torch
from torch.testing import assert_close

from mnn_torch.ops import matrices


@pytest.mark.parametrize("shape", [(1, 1), (2, 3, 3), (2, 3, 6, 6)])
def test_determinant_by_elimination(shape):
    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    results = matrices.determinant_by_elimination(x), torch.linalg.det(x)
    assert_close(*results)
    assert_close(*(torch.autograd.grad(y.sum(), x) for y in results))


def test_determinant_with_zeros_for_pivots():
    x = torch.tensor([[[0.0, 2], [3, 0]], [[0, 1], [0, 5]]])
    assert matrices.determinant_by_elimination(x).tolist() == [-6, 0]


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
@pytest.mark.parametrize("shape", [(1, 1), (2, 2), (5, 3), (4, 4), (17, 17)])
def test_svd_by_rotations(shape, scale):
    x = (torch.randn(shape) * scale).requires_grad_()
    (u, w, vt), (left, values, right) = matrices.svd_by_rotations(x), torch.linalg.svd(x, full_matrices=False)
    close = {"rtol": 0, "atol": 1e-4}
    assert_close(w / scale, values / scale, **close)
    assert_close(u @ vt, left @ right, **close)
    assert_close(u * w @ vt / scale, x / scale, **close)
    assert_close(*(torch.autograd.grad(y.sum(), x) for y in (w, values)), **close)


@pytest.mark.parametrize("x", [torch.zeros(3, 3), torch.ones(3, 3), torch.eye(3)])
def test_svd_with_repeated_values(x):
    u, w, vt = matrices.svd_by_rotations(x)
    assert_close(w, torch.linalg.svdvals(x))
    assert_close(u * w @ vt, x)


@pytest.mark.parametrize("shape", [(1, 4), (2, 3), (2, 5), (3, 8)])
def test_a_wide_svd_has_gradients(shape):
    x = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).requires_grad_()
    rows, columns = shape

    def unsigned(x):
        w, u, vt = matrices.svd(x)
        return w, u.square(), vt[:rows].square(), vt[rows:].T @ vt[rows:]

    w, u, vt = matrices.svd(x)
    assert_close(u * w @ vt, x)
    assert_close(vt @ vt.T, torch.eye(columns, dtype=x.dtype))
    assert torch.autograd.gradcheck(unsigned, x)
