"""Scale: a learnable factor and offset per channel."""

from typing import Self

import torch
from torch import Tensor, nn

from ..support.checks import check_choice, check_count
from ..support.devices import is_eager_on_cpu
from ..support.proxies import fx_leaf
from ..support.substitutes import substituted
from .layout import Layout

_LARGE = 2**16


@fx_leaf
def scale(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, layout: Layout = "NCHW") -> Tensor:
    """``x * weight[c] + bias[c]`` on (N, C, ...), or on (N, ..., C) for NHWC. Both vectors have shape (C,).

    MNN's kernel is right only for NC4HW4; here every layout scales its channel axis.
    See ``source/backend/cpu/CPUScale.cpp``.

    >>> scale(torch.ones(1, 2, 2), torch.tensor([2.0, 3.0]), torch.tensor([0.0, 1.0])).tolist()
    [[[2.0, 2.0], [4.0, 4.0]]]
    """
    check_choice("layout", layout, Layout)
    if weight.ndim != 1:
        raise ValueError(f"weight must have shape (C,), got {tuple(weight.shape)}")
    if bias is not None and bias.shape != weight.shape:
        raise ValueError(f"bias must have weight's shape {tuple(weight.shape)}, got {tuple(bias.shape)}")
    axis = x.ndim - 1 if layout == "NHWC" else 1
    if x.ndim < 2 or x.shape[axis] != weight.shape[0]:
        wanted = f"(N, ..., {weight.shape[0]})" if layout == "NHWC" else f"(N, {weight.shape[0]}, ...)"
        raise ValueError(f"Scale in {layout} needs shape {wanted}, got {tuple(x.shape)}")
    if (whole := substituted(scale, x, weight, bias, layout)) is not None:
        return whole
    if bias is not None and is_eager_on_cpu(x) and (y := _on_cpu(x, weight, bias, axis)) is not None:
        return y
    weight = _along(weight, x, axis)
    if bias is None:
        return x * weight
    if torch.compiler.is_compiling():
        return x * weight + _along(bias, x, axis)
    return torch.addcmul(_along(bias, x, axis), x, weight)


def _along(vector: Tensor, x: Tensor, axis: int) -> Tensor:
    return vector if axis == x.ndim - 1 else vector.view(-1, *[1] * (x.ndim - 2))


def _on_cpu(x: Tensor, weight: Tensor, bias: Tensor, axis: int) -> Tensor | None:
    """The same in a form that is quicker than ``addcmul`` there, if there is one."""
    if bias.dtype != weight.dtype:
        return None
    learns = weight.requires_grad and torch.is_grad_enabled()
    if learns and x.ndim == 4 and x.dtype == weight.dtype == torch.float32 and x.numel() >= _LARGE:
        # A batch norm that normalises nothing. Its backward pass makes no product the size of x.
        mean, variance = torch.zeros_like(weight), torch.ones_like(weight)
        y = torch.batch_norm(x.movedim(axis, 1), weight, bias, mean, variance, False, 0.0, 0.0, False)
        return y.movedim(1, axis)
    # addcmul is not vectorised when two operands are constant along the innermost axis.
    return (x * _along(weight, x, axis)).add_(_along(bias, x, axis)) if x.stride(axis) != 1 else None


class Scale(nn.Module):
    """Module form of :func:`scale`. ``weight`` starts as ones and ``bias`` as zeros."""

    bias: nn.Parameter | None

    def __init__(
        self,
        channels: int,
        bias: bool = True,
        *,
        layout: Layout = "NCHW",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_count("channels", channels)
        check_choice("layout", layout, Layout)
        self.channels, self.layout = channels, layout
        self.weight = nn.Parameter(torch.empty(channels, device=device, dtype=dtype))
        self.register_parameter("bias", None)
        if bias:  # Not empty_like, whose meta kernel imports sympy.
            self.bias = nn.Parameter(torch.empty(channels, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    @classmethod
    def from_batchnorm(
        cls,
        norm: nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm,
        *,
        layout: Layout = "NCHW",
    ) -> Self:
        """The Scale that equals ``norm`` in eval mode, which is what MNN's converter makes of it."""
        mean, variance = norm.running_mean, norm.running_var
        if mean is None or variance is None:
            raise ValueError("from_batchnorm needs running statistics, got track_running_stats=False")
        module = cls(norm.num_features, layout=layout, device=mean.device, dtype=mean.dtype)
        with torch.no_grad():
            deviation = (variance.to(torch.promote_types(variance.dtype, torch.float32)) + norm.eps).sqrt()
            weight = (1 if norm.weight is None else norm.weight) / deviation
            bias = (0 if norm.bias is None else norm.bias) - mean * weight
        module.load_state_dict({"weight": weight, "bias": bias})
        return module

    def forward(self, x: Tensor) -> Tensor:
        return scale(x, self.weight, self.bias, layout=self.layout)

    def extra_repr(self) -> str:
        return f"{self.channels}, bias={self.bias is not None}, layout={self.layout!r}"
