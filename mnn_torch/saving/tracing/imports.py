"""Imported models inside a module. One whose graph is unchanged is copied op for op from its file."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ...format.schema import DataFormat, IfParam, Op, OpType, Usage, WhileParam
from ...importer.batching import BatchPlan
from ...model.inputs import prepare
from ...model.module import Model
from ...support.tracing import known
from ..edits import EditError, check_edits, hooked_layers
from ..records import updated_net
from ..storage import Storages, storage_for
from .builder import Builder
from .graph import NCHW
from .opaque import whole
from .values import BYTES, Value, Wire, stored_type


def imported_models(module: nn.Module) -> dict[str, Model]:
    return {name: part for name, part in module.named_modules() if isinstance(part, Model)}


def copyable(module: nn.Module) -> dict[str, Model]:
    """The imported models that their files' graphs still describe."""
    found = {}
    for name, model in imported_models(module).items():
        net = model.source.net
        # A static model's shapes and an expert's name only hold in their own file.
        if net.usage == Usage.INFERENCE_STATIC or any(op.type == OpType.MoE for op in net.oplists):
            continue
        with contextlib.suppress(EditError):
            check_edits(model)
            if not set(hooked_layers(model)) - {"the model itself"}:
                found[name] = model
    return found


@contextlib.contextmanager
def copying(models: Mapping[str, Model]) -> Iterator[None]:
    """In the block, a call of one of these models is traced as one op."""
    try:
        for name, model in models.items():
            vars(model)["_forward"] = functools.partial(_traced, name, model)
        yield
    finally:
        for model in models.values():
            vars(model).pop("_forward", None)


def _traced(name: str, model: Model, *given: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        inputs = prepare(model.input_specs, given, torch.float32)
        pairs = zip(inputs, model._example_shapes, strict=True)
        as_it_stands = model.batching == BatchPlan() or all(
            not x.ndim or known(x.shape[0] == s[0]) for x, s in pairs
        )
        if as_it_stands and (results := whole(_copy, _shapes, name, model, inputs)) is not None:
            return results
    return Model._forward(model, *given)


def _shapes(name: str, model: Model, inputs: list[Tensor]) -> Any:
    """The model's results on fake inputs. Sizes that tracing cannot follow are taken to depend on data."""
    specs = zip(inputs, model.input_specs, strict=True)
    as_stored = all(known(n == m) for x, spec in specs for n, m in zip(x.shape, spec.shape, strict=True))
    if not as_stored or any(-1 in spec.shape for spec in model.output_specs):
        with contextlib.suppress(RuntimeError):
            return Model._forward(model, *inputs)
    unknown = torch.library.get_ctx().new_dynamic_size
    return [
        inputs[0].new_empty([n if as_stored and n >= 0 else unknown() for n in spec.shape], dtype=spec.dtype)
        for spec in model.output_specs
    ]


def _copy(g: Builder, name: str, model: Model, inputs: list[Value]) -> list[Value]:
    net = updated_net(model, check_edits(model), _inside(g.job.storage, name))
    renamed = {
        graph.name: f"{graph.name}_{len(g.job.subgraphs)}" for graph in net.subgraphs if g.job.subgraphs
    }
    g.job.subgraphs += [
        replace(
            graph,
            name=renamed.get(graph.name, graph.name),
            nodes=[_calling(op, renamed) for op in graph.nodes],
        )
        for graph in net.subgraphs
    ]
    grids = {item.index: item.quant_info for item in net.extra_tensor_describe if item.quant_info}
    ids = {tensor: index for index, tensor in enumerate(net.tensor_name)}
    wires: dict[int, Wire] = {}
    for spec, x in zip(model.input_specs, inputs, strict=True):
        if spec.layout == "NHWC" or (spec.layout == "NC4HW4" and x.is_float):
            g.declare(x, DataFormat[spec.layout])
        wire = g.exposed(x) if spec.layout != "NC4HW4" else g.packed(x)
        wire = g.tagged(g.converted(wire, x.dtype) if x.dtype in BYTES else wire, DataFormat[spec.layout])
        if (index := ids[spec.name]) in grids:
            wire = g.copied(wire)
            wire.grid = grids[index]
        wires[index] = wire
    given = set(wires)
    for op in net.oplists:
        if (
            op.type == OpType.Input
            or not wires.keys() >= set(op.input_indexes)
            or given & set(op.output_indexes) - set(op.input_indexes)
        ):
            continue
        own = replace(_calling(op, renamed), name=op.name or op.type.name)
        step = g.step(
            own, [wires[i] for i in op.input_indexes], [((), torch.float32, NCHW)] * len(op.output_indexes)
        )
        for index, wire in zip(op.output_indexes, step.outputs, strict=True):
            wire.name, wire.grid, wires[index] = net.tensor_name[index], grids.get(index), wire
    results = []
    for spec, like in zip(model.output_specs, g.out, strict=True):
        wire = wires[ids[spec.name]]
        wire.shape, wire.layout = like.shape, DataFormat[spec.layout]
        wire.dtype = like.dtype if like.dtype in BYTES else stored_type(like.dtype)
        g.job.tagged_results.add(wire)
        result = Value(like.shape, like.dtype, wire)
        if wire.is_packed and not wire.dtype.is_floating_point:
            result = replace(result, source=g.tagged(wire, NCHW))
        g.sizes.learn(Value(like.shape, like.dtype, wire))
        results.append(result)
    return results


def _inside(storages: Storages, name: str) -> Storages:
    """The storages of a submodule, by its own names."""
    if not isinstance(storages, Mapping) or not name:
        return storages
    own = {key.removeprefix(f"{name}."): item for key, item in storages.items() if key.startswith(f"{name}.")}
    return own | {"": storage_for(storages, name)}


def _calling(op: Op, names: Mapping[str, str]) -> Op:
    """``op`` with the new names of its subgraphs."""
    if not isinstance(op.main, IfParam | WhileParam):
        return op
    fields: dict[str, Any] = {
        key: names.get(item, item) for key, item in vars(op.main).items() if key.endswith("_graph")
    }
    return replace(op, main=replace(op.main, **fields))
