"""Turning the importer's working notes on each node into the annotation that the model keeps."""

from torch import fx, nn

from ..format.schema import Net
from ..graph.annotations import Annotation, annotate, with_result
from ..graph.program import Program


def settle_annotations(model: nn.Module, net: Net) -> None:
    """Annotate the nodes of a model and of its subgraphs, and drop the probes, which cannot be pickled."""
    ops = {graph.name: graph.nodes for graph in reversed(net.subgraphs)} | {"": net.oplists}
    for program in model.modules():
        for node in program.graph.nodes if isinstance(program, Program) else ():
            notes, op, position = node.meta, "", None
            if _is_from_an_op(node, notes):
                op, position = ops[notes["graph"]][notes["op"]].type.name, notes["op"]
            elif node.op == "placeholder" and program is model:
                op = "Input"
            note = Annotation(op, position, notes.get("tensors", ()), notes.get("layout", "NCHW"))
            note = with_result(note, notes.get("example"))
            notes.clear()
            annotate(node, note)


def _is_from_an_op(node: fx.Node, notes: dict[str, object]) -> bool:
    return notes.get("graph") is not None and node.op not in ("placeholder", "output")
