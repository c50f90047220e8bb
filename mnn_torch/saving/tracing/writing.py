"""From a captured program to a net."""

from collections.abc import Sequence
from typing import Any

from torch.export.graph_signature import InputKind, OutputKind

from ...checking.signature import Flattened
from ...format.errors import MNNError
from ...format.schema import Net, OpType
from ..report import SavedWeight
from ..storage import Storages
from .assemble import assemble
from .builder import Builder
from .capture import Capture
from .conditions import Condition, tested
from .encodings import Encodings
from .graph import Job
from .imports import imported_models
from .values import BYTES, Value, Wire, constant
from .walk import Walk, describe


def write_net(
    module: Flattened,
    captured: Capture,
    output_names: Sequence[str],
    conditions: Sequence[Condition] = (),
    storage: Storages = None,
) -> tuple[Net, list[SavedWeight]]:
    """The net, which fails unless its sizes meet ``conditions``, and the weights that ``storage`` rounds."""
    program, signature = captured.program, captured.program.graph_signature
    g = Builder(Job(Encodings(model.source.net for model in imported_models(module).values()), storage))
    stored, names = {**program.state_dict, **program.constants}, iter(module.input_names)
    arguments: list[Any] = []
    inputs = {}
    for spec, node in zip(signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True):
        if spec.kind != InputKind.USER_INPUT:
            arguments.append(constant(stored[spec.target].detach()) if spec.target in stored else None)
            continue
        like = describe(g, node.meta["val"])
        if like.dtype.is_complex:
            raise MNNError("an input is complex, and MNN has no such type; take torch.view_as_real of it")
        inputs[next(names)] = wire = g.input(like.shape, like.dtype)
        arguments.append(x := Value(like.shape, like.dtype, wire))
        g.sizes.learn(x)
    arguments[-len(inputs) :] = [tested(g, x, conditions) for x in arguments[-len(inputs) :]]
    leaves = {name for name, part in module.module.named_modules() if not any(True for _ in part.children())}
    results = Walk(captured.calls, leaves).run(g, program.graph_module, arguments)
    kinds = (spec.kind for spec in signature.output_specs)
    values = [x for x, kind in zip(results, kinds, strict=True) if kind == OutputKind.USER_OUTPUT]
    return assemble(g, inputs, {name: _port(g, x) for name, x in zip(output_names, values, strict=True)})


def _port(g: Builder, x: Value) -> Wire:
    if x.is_packed and x.wire.step.op.type == OpType.DetectionOutput:
        return x.wire  # It only shortens its result once it has run, which a later op would not see.
    if x.is_packed and x.is_float and x.wire in g.job.tagged_results:
        return x.wire
    if x.dtype.is_complex:
        raise MNNError("an output is complex, and MNN has no such type; return torch.view_as_real of it")
    wire = g.exposed(x)
    return g.converted(wire, x.dtype) if x.dtype in BYTES else wire
