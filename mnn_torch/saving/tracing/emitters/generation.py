"""Tensors made from sizes and numbers, and numbers read from tensors."""

from typing import Any

import torch

from ....format.schema import OpType, RandomUniform
from ..builder import Builder
from ..registry import aten, emits, prims
from ..values import Value


@emits(aten.full.default, aten.full_like.default, aten.fill.Scalar, aten.fill.Tensor)
def full(g: Builder, like: Any, number: Any, *_: Any) -> Value:
    return g.expand(g.value(number, g.out.dtype), g.out.shape)


@emits(
    aten.empty.memory_format, aten.empty_strided.default, aten.empty_permuted.default, aten.empty_like.default
)
def empty(g: Builder, *_: Any) -> Value:
    return full(g, None, 0)


@emits(aten.scalar_tensor.default)
def scalar_tensor(g: Builder, number: Any, *_: Any) -> Value:
    return g.value(number, g.out.dtype)


@emits(aten.arange.start_step)
def arange(g: Builder, start: Any, stop: Any, step: Any, *_: Any) -> Value:
    counts = g.cast(g.arange(g.out.shape[0]), g.out.dtype)
    return g.binary("ADD", g.binary("MUL", counts, step), start)


@emits(prims.iota.default)
def iota(g: Builder, length: Any, start: Any, step: Any, *_: Any) -> Value:
    return arange(g, start, None, step)


@emits(aten._local_scalar_dense.default)
def item(g: Builder, x: Value) -> Any:
    return g.sizes.new(x)


@emits(aten.rand.default, aten.rand_like.default, aten.randn.default, aten.randn_like.default)
def random(g: Builder, *_: Any) -> Value:
    kind = OpType.RandomNormal if "randn" in g.job.place.op else OpType.RandomUniform
    return g.op(
        kind, RandomUniform(), g.sizes.vector([g.out.numel]), like=Value((g.out.numel,), torch.float32)
    )
