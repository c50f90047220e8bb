"""The description of a model's inputs and outputs."""

from typing import NamedTuple

import torch

from ..ops.layout import Layout

Shape = tuple[int, ...]


class TensorSpec(NamedTuple):
    """An input or output, in the file's own axis order. A free dimension is -1."""

    name: str
    shape: Shape
    dtype: torch.dtype
    layout: Layout

    @property
    def channel_axis(self) -> int:
        return len(self.shape) - 1 if self.layout == "NHWC" else 1
