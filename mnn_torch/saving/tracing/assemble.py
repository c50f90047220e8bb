"""From the steps that the outputs need to the records of a file."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ...format.builder import NetBuilder
from ...format.errors import MNNError, printable
from ...format.schema import ExtraInfo, Net, NetSource, OpType, SubGraphProto, TensorDescribe
from ...graph.traits import Trait, has
from ..report import SavedWeight
from ..storage import storage_for
from .encodings import stored_as
from .graph import Graph
from .values import Step, Unsupported, Wire

_MNN_VERSION = "3.6.1"
_PLUMBING = (OpType.Const, OpType.ConvertTensor, OpType.Reshape, OpType.Shape, OpType.Cast)


def assemble(g: Graph, inputs: dict[str, Wire], outputs: dict[str, Wire]) -> tuple[Net, list[SavedWeight]]:
    """The net with these ports, and the weights that its storage rounds."""
    b, described = _records(g, inputs, outputs)
    if gaps := g.job.gaps:
        lines = [
            f"\n  {what}"
            + (f" x{len(places)}" if len(places) > 1 else "")
            + (f" at {source}" if source else "")
            for (what, source), places in gaps.items()
        ]
        raise MNNError(f"it uses ops that MNN cannot run:{''.join(lines)}")
    net = b.net(
        output_name=list(outputs),
        extra_tensor_describe=described,
        subgraphs=g.job.subgraphs,
        biz_code="mnn_torch",
        source_type=NetSource.TORCH,
        extra_info=ExtraInfo(version=_MNN_VERSION),
    )
    return net, g.job.rounded


def subgraph(g: Graph, kind: str, inputs: Sequence[Wire], outputs: Sequence[Wire]) -> SubGraphProto:
    """Add the graph to the file's subgraphs."""
    name = f"{kind}_{len(g.job.subgraphs)}"
    ports = [
        {f"{name}/{side}{i}": x for i, x in enumerate(xs)} for side, xs in (("x", inputs), ("y", outputs))
    ]
    b, described = _records(g, *ports)
    ids = [tuple(map(b.tensors.index, side)) for side in ports]
    proto = SubGraphProto(name, ids[0], ids[1], b.tensors, b.ops, described)
    g.job.subgraphs.append(proto)
    return proto


def _records(
    g: Graph, inputs: dict[str, Wire], outputs: dict[str, Wire]
) -> tuple[NetBuilder, list[TensorDescribe]]:
    b = NetBuilder()
    ids = {wire: b.tensor(name) for name, wire in inputs.items()}
    for name, wire in outputs.items():
        if wire in ids or wire.step.op.type == OpType.Const:
            # Each output needs a tensor of its own, and an op that computes it.
            wire = g.copied(wire)
        ids[wire] = b.tensor(name)
    steps = _needed(g.steps, list(ids))
    ports = [wire.step for wire in inputs.values()]
    names = _names(steps) | dict(zip(ports, inputs, strict=True))
    for step in [*ports, *(step for step in steps if step.op.type != OpType.Input)]:
        if isinstance(step.note, Unsupported):
            place = step.place
            source = place.source or (place.layer and f"layer '{printable(place.layer)}'")
            g.job.gaps.setdefault((str(step.note), source), []).append(place)
        for wire in step.outputs:
            if wire not in ids:
                ids[wire] = b.tensor(wire.name or names[step])
        op = replace(step.op, name=names[step])
        if not step.op.name:  # Otherwise it comes from a file, and is stored as it should be.
            storage = storage_for(g.job.storage, step.place.layer)
            op, rounded = stored_as(
                g.job.encodings.restored(op) if storage in (None, "original") else op, storage
            )
            g.job.rounded += [rounded] if rounded else []
        reads, writes = (tuple(ids[wire] for wire in side) for side in (step.inputs, step.outputs))
        b.ops.append(replace(op, input_indexes=reads, output_indexes=writes))
    return b, [TensorDescribe(index=i, quant_info=wire.grid) for wire, i in ids.items() if wire.grid]


def _needed(steps: Sequence[Step], wires: Sequence[Wire]) -> list[Step]:
    live = {wire.step for wire in wires}
    for step in reversed(steps):
        if step in live:
            live.update(wire.step for wire in step.inputs)
    return [step for step in steps if step in live]


def _names(steps: Sequence[Step]) -> dict[Step, str]:
    """A layer's own name goes to its main op. The others are named after the layer and what they do."""
    names: dict[Step, str] = {}
    uses: dict[str, int] = defaultdict(int)

    def importance(step: Step) -> int:
        kind = step.op.type
        if step.op.name:
            return 0
        if has(kind, Trait.CONVOLVES) or kind in (OpType.LayerNorm, OpType.Scale, OpType.PReLU):
            return 1
        return 4 if kind in _PLUMBING else 3 if has(kind, Trait.MOVES) else 2

    for step in sorted(steps, key=importance):
        layer, op, is_leaf, _ = step.place
        rank = importance(step)
        if layer and not uses[layer] and (rank == 1 or (is_leaf and 0 < rank < 4)):
            name = layer
        else:
            name = step.op.name or f"{layer}/{step.op.type.name if rank == 4 else op}".lstrip("/")
        unique = name
        while uses[unique]:
            uses[name] += 1
            unique = f"{name}_{uses[name] - 1}"
        uses[unique] += 1
        names[step] = unique
    return names
