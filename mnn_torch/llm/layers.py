"""Linear and embedding layers over packed weights, which turn into the stock layers when unpacked."""

from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..support.internals import tree_map
from .matrices import PackedMatrix

_DESCRIPTIONS = frozenset(
    """shape dtype device layout ndim requires_grad grad grad_fn is_leaf is_meta is_cpu is_cuda is_sparse
    is_quantized size dim numel nelement element_size is_floating_point is_complex __len__""".split()  # noqa: SIM905
)


class PackedWeight(Tensor):
    """Stands for a packed layer's ``weight``. Anything that reads or writes its numbers unpacks the layer.

    So code that expects an ``nn.Linear``, such as peft's merging, changes the real weights and not a copy.
    """

    layer: "Packed"

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        owner = getattr(function, "__self__", function) if function.__name__ == "__get__" else function
        if getattr(owner, "__name__", "") in _DESCRIPTIONS:
            return super().__torch_function__(function, (), args, kwargs)
        args, kwargs = tree_map(lambda x: x.layer.unpack() if isinstance(x, cls) else x, (args, kwargs or {}))
        return function(*args, **kwargs)


class Packed(nn.Module):
    """A layer that has either a ``matrix`` or, once unpacked, a parameter ``weight``."""

    matrix: PackedMatrix | None
    weight: Any
    _anchor: Tensor

    def _hold(self, matrix: PackedMatrix) -> None:
        del self._parameters["weight"]
        self.matrix = matrix
        self.register_buffer("_anchor", torch.empty(0, dtype=torch.float32, device="cpu"), persistent=False)

    def __getattr__(self, name: str) -> Any:
        if name == "weight" and isinstance(matrix := self._modules.get("matrix"), PackedMatrix):
            shape = matrix.rows, matrix.encoding.columns
            weight = self._anchor.new_empty(()).expand(shape).as_subclass(PackedWeight)
            weight.layer = self
            return weight
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and "matrix" in self._modules:
            value = value.layer.unpack() if isinstance(value, PackedWeight) else value
            self.matrix = None
        super().__setattr__(name, value)

    def unpack(self) -> nn.Parameter:
        """The weights as a parameter, which is frozen if it is new."""
        if (matrix := self.matrix) is not None:
            with torch.inference_mode(False):
                weight = self._anchor.new_empty(matrix.rows, matrix.encoding.columns)
                for rows in matrix.chunks():
                    weight[rows] = matrix(rows)
                self.weight = nn.Parameter(weight, requires_grad=False)
        return self.weight

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        if requires_grad:
            self.unpack()
        return super().requires_grad_(requires_grad)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if f"{prefix}weight" in state_dict:
            self.unpack()
        super()._load_from_state_dict(state_dict, prefix, *args)


class PackedLinear(Packed, nn.Linear):
    def __init__(self, matrix: PackedMatrix) -> None:
        super().__init__(matrix.encoding.columns, matrix.rows, bias=False, device="meta")
        self._hold(matrix)

    def reset_parameters(self) -> None:
        if not self.weight.is_meta:
            super().reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        if (matrix := self.matrix) is None:
            return F.linear(input, self.weight, self.bias)
        y = matrix.product(input)
        return y if self.bias is None else y + self.bias.to(y.dtype)


class PackedEmbedding(Packed, nn.Embedding):
    def __init__(self, matrix: PackedMatrix) -> None:
        shape = matrix.rows, matrix.encoding.columns
        super().__init__(*shape, _weight=torch.empty(shape, device="meta"))
        self._hold(matrix)

    def forward(self, input: Tensor) -> Tensor:
        if (matrix := self.matrix) is None:
            return super().forward(input)
        if input.is_cpu and input.numel() and not 0 <= int(input.min()) <= int(input.max()) < matrix.rows:
            raise IndexError(f"token ids must be 0 to {matrix.rows - 1}, got {input.min()} to {input.max()}")
        return matrix(input.reshape(-1), self._anchor.dtype).unflatten(0, input.shape)
