"""Importing a whole file: choosing its outputs, probing it and finishing the graph."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ..format.errors import MNNError, printable
from ..format.interface import input_ops, output_names
from ..format.schema import Net
from ..graph.layers import Layer
from ..graph.specs import Shape, TensorSpec
from ..support import sizes
from . import limits, probe
from .activations import add_activation_layers
from .batching import Batching, BatchPlan, Reader, plan_batches
from .builder import Builder
from .layers import describe
from .lowerings.tensor_array import as_tensor
from .passes import PASSES
from .pieces import check_names, tensors_named
from .specs import attempts, first_channels, input_specs
from .values import Value
from .walk import LoweringError, Walk, needed_ops, unsupported_ops
from .widths import follow_widths
from .writer import Context, Parts


@dataclass(frozen=True)
class Imported:
    """A file as a graph, with what a model needs to describe itself."""

    parts: Parts
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    example_shapes: list[Shape]
    layers: list[Layer]
    batches: BatchPlan


def convert(
    net: Net,
    outputs: Sequence[str] | None = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    random_weights: bool = False,
    batching: Batching = "auto",
) -> Imported:
    """Import the part of ``net`` that computes ``outputs``."""
    names = list(output_names(net) if outputs is None else outputs)
    if not names:
        raise MNNError("the model has no outputs")
    wanted = tensors_named(net, names)
    names = [net.tensor_name[index] for index in wanted]
    if unsupported := unsupported_ops(net, needed_ops(net.oplists, wanted)):
        listed = (
            f"{kind} x{len(layers)} (e.g. '{printable(layers[0])}')" for kind, layers in unsupported.items()
        )
        raise MNNError(f"unsupported ops: {', '.join(listed)}")

    given = dict(input_shapes or {})
    specs = input_specs(net)
    check_names("input", given, [spec.name for spec in specs])
    specs = [spec._replace(shape=tuple(given[spec.name])) if spec.name in given else spec for spec in specs]
    failures = []
    for attempt in attempts(specs, given, first_channels(net)):
        walk = start_walk(net, attempt.specs, attempt.shapes, random_weights, attempt.exact)
        try:
            values = walk.run(wanted)
        except LoweringError as error:
            if not isinstance(error.__cause__, probe.ProbeError) and all(spec.shape for spec in specs):
                raise
            failures.append((str(error), ", ".join(str(list(shape)) for shape in attempt.shapes)))
        else:
            return _finish(walk, attempt.specs, attempt.shapes, values, names, batching)
    raise MNNError("{} (with input shapes {}; if those are wrong, pass input_shapes=)".format(*failures[0]))


def start_walk(
    net: Net, specs: Sequence[TensorSpec], shapes: Sequence[Shape], random_weights: bool, exact: bool = True
) -> Walk:
    """A walk over the main graph whose inputs are in place."""
    b = Builder(Context(net, np.random.default_rng(0) if random_weights else None))
    values = {}
    for op, spec, shape in zip(input_ops(net), specs, shapes, strict=True):
        if min(shape, default=0) < 0 or math.prod(shape) > limits.MAX_ELEMENTS:
            raise MNNError(f"input '{printable(spec.name)}' cannot have the shape {list(shape)}")
        values[op.output_indexes[0]] = b.placeholder(
            Value(probe.meta(shape, spec.dtype), spec.layout, exact=exact)
        )
    return Walk(b, net.oplists, net.tensor_name, values)


def _finish(
    walk: Walk,
    specs: list[TensorSpec],
    shapes: list[Shape],
    values: list[Value],
    names: list[str],
    batching: Batching,
) -> Imported:
    b = walk.b
    b.name = "output"
    values = [as_tensor(b, x) for x in values]
    results = [b.node(x) for x in values]
    nodes, views = [], _views_of_state(b.graph)
    for x, node in zip(values, results, strict=True):
        function = sizes.own_copy if node in views else sizes.contiguous
        nodes.append(b.emit("call_function", function, (node,), {}, probe.meta_like, x.meta))
    parts = b.finish(tuple(nodes), *PASSES, functools.partial(follow_widths, walk.ops))
    reader = Reader(parts.graph, parts.attributes, walk.ops, walk.tensors, all(x.exact for x in values))
    plan = plan_batches(reader, specs, shapes, batching)
    others = _shapes_at_other_sizes(parts, specs, shapes) or [x.meta.shape for x in values]
    add_activation_layers(walk, parts)
    outputs = []
    for name, x, other in zip(names, values, others, strict=True):
        fixed = x.exact and len(other) == x.meta.ndim
        shape = tuple(size if fixed and size == other[axis] else -1 for axis, size in enumerate(x.meta.shape))
        outputs.append(TensorSpec(name, shape, x.dtype, x.layout))
    return Imported(
        parts, specs, outputs, shapes, [describe(walk, position) for position in walk.lowered], plan
    )


def _views_of_state(graph: torch.fx.Graph) -> set[torch.fx.Node]:
    """The nodes that may be a view of a parameter or buffer, which the caller must not be handed."""
    views: set[torch.fx.Node] = set()
    for node in graph.nodes:
        if node.op == "get_attr" or (node.op == "call_function" and views & {*node.all_input_nodes[:1]}):
            views.add(node)
    return views


def _shapes_at_other_sizes(
    parts: Parts, specs: list[TensorSpec], shapes: list[Shape]
) -> list[torch.Size] | None:
    """The outputs' shapes with the free input dimensions doubled, the first too if the graph allows."""
    for start in (0, 1):
        if not any(-1 in spec.shape[start:] for spec in specs):
            break
        inputs = []
        for spec, shape in zip(specs, shapes, strict=True):
            free = [stored < 0 and axis >= start for axis, stored in enumerate(spec.shape)]
            if len(shape) == 4:
                free[spec.channel_axis] &= shape[spec.channel_axis] > 3
            inputs.append(
                probe.meta([size * (1 + f) for size, f in zip(shape, free, strict=True)], spec.dtype)
            )
        try:
            return [x.shape for x in probe.replay(parts.graph, inputs)[parts.graph.output_node()]]
        except probe.ProbeError:
            continue
    return None
