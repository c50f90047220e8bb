"""The float model, as the quantiser reads it: its records, and a graph with a node for each tensor."""

import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from ..checking.metrics import relative_error
from ..format import MNNError, open_model
from ..format.builder import NetBuilder
from ..format.files import ModelFile
from ..format.interface import output_names
from ..format.schema import Convolution2D, LayerNorm, Net, Op, OpType, PRelu, Scale
from ..graph.program import Program
from ..importer.convert import start_walk
from ..importer.learning.marks import Mark, place, with_marks
from ..model.loading import import_file
from ..model.module import Model
from ..model.provenance import Options
from ..saving import save

_DIRECT = (OpType.Convolution, OpType.ConvolutionDepthwise)
_DECIDING = (OpType.DetectionOutput, OpType.DetectionPostProcess, OpType.ArgMax, OpType.ArgMin)


@dataclass(frozen=True, eq=False)
class Site:
    """A convolution or linear layer whose weights are fitted to data."""

    name: str
    position: int
    node: fx.Node
    module: nn.Conv2d | nn.Linear

    @property
    def groups(self) -> int:
        return getattr(self.module, "groups", 1)

    @property
    def matrix(self) -> Tensor:
        """A view of the weights as (groups, filters of a group, weights of a filter)."""
        return self.module.weight.detach().view(self.groups, len(self.module.weight) // self.groups, -1)

    @property
    def channel_axis(self) -> int:
        return -1 if isinstance(self.module, nn.Linear) else 1


def records_of(module: nn.Module, inputs: Sequence[Tensor] | None) -> Net:
    """What ``save`` writes for a module, with a bias in every layer and no tensor written twice."""
    with tempfile.TemporaryDirectory() as folder:
        save(module, path := Path(folder, "model.mnn"), *([tuple(inputs)] if inputs else []))
        net = open_model(path).net
    b, current = NetBuilder(net), dict[int, int]()
    writes = Counter(tensor for op in net.oplists for tensor in op.output_indexes)
    for position, op in enumerate(net.oplists):
        op = replace(op, input_indexes=tuple(current.get(tensor, tensor) for tensor in op.input_indexes))
        for tensor in op.output_indexes:  # The last write keeps the name, as an output needs; or the input.
            writes[tensor] -= 1
            kept = op.type == OpType.Input or not writes[tensor]
            current[tensor] = tensor if kept else b.tensor(net.tensor_name[tensor])
        op.output_indexes = tuple(current[tensor] for tensor in op.output_indexes)
        if _is_direct(op) and not len(op.main.bias):
            op.main = replace(op.main, bias=np.zeros(op.main.common.output_count, np.float32))
        b.ops[position] = op
    # Every layer needs a bias and weights of its own.
    layers = [place("", op) for op in b.ops if _is_direct(op)]
    marks: list[Mark] = ["unbiased", "shared"]
    return with_marks(b.net(), [], [(layer, mark) for layer in layers for mark in marks])


def imported(net: Net, name: str, options: Options, device: torch.device) -> Model:
    return import_file(ModelFile(net, name, 0, False), options).to(device)


class Network:
    """No pass has simplified this graph, so that each of the file's tensors can be watched."""

    def __init__(self, net: Net, model: Model) -> None:
        self.net = net
        walk = start_walk(net, model.input_specs, model._example_shapes, False)
        ids = {name: tensor for tensor, name in enumerate(net.tensor_name)}
        wanted = [ids[name] for name in output_names(net)]
        walk.run(wanted)
        self.positions = sorted(walk.lowered)
        """Of the ops that the outputs need."""
        # A choice has no useful gradient, so what it chooses from counts as a result too.
        deciding = [net.oplists[i] for i in self.positions if net.oplists[i].type in _DECIDING]
        wanted += [tensor for op in deciding for tensor in op.input_indexes]
        values = {tensor: x for tensor, x in walk.values.items() if getattr(x, "node", None) is not None}
        parts = walk.b.finish(tuple(values[tensor] for tensor in wanted if tensor in values))
        self.program = Program(parts.graph, parts.attributes, parts.origins)
        self.program.to(model._anchor.device).requires_grad_(False)
        for layer in self.program.children():
            untie(layer)
        alive = set(parts.graph.nodes)
        floats = {tensor: x for tensor, x in values.items() if x.dtype.is_floating_point}
        self.nodes = {tensor: x.node for tensor, x in floats.items() if x.node and x.node in alive}
        """The node of each float tensor that is computed."""
        self.shapes = {tensor: x.meta.shape for tensor, x in values.items()}
        self.packed = {tensor for tensor, x in floats.items() if x.layout == "NC4HW4" and x.meta.ndim == 4}
        """The float images in NC4HW4."""
        self.sites = list(self._sites())

    def op_of(self, node: fx.Node) -> Op:
        return self.net.oplists[node.meta["op"]] if "op" in node.meta else Op(type=OpType.Input)

    def module_of(self, node: fx.Node) -> nn.Module | None:
        return self.program.get_submodule(str(node.target)) if node.op == "call_module" else None

    def result_shape(self, site: Site) -> torch.Size:
        """In the file, for the model's example input."""
        return self.shapes[self.net.oplists[site.position].output_indexes[0]]

    def records(self) -> Net:
        """The records, with the float weights that the graph's layers have now."""
        ops = list(self.net.oplists)
        for site in self.sites:
            op, layer = ops[site.position], site.module
            fields = {"weight": flat(layer.weight), "bias": flat(layer.bias), "quan_parameter": None}
            # Old files leave the count at 0, and MNN's int8 kernels then read the wrong weights.
            common = replace(op.main.common, input_count=layer.weight.shape[1] * site.groups)
            ops[site.position] = replace(
                op, main=replace(op.main, common=common, sparse_parameter=None, **fields)
            )
        for name, origin in self.program.origins.items():
            if isinstance((op := ops[origin.op]).main, Scale | LayerNorm | PRelu) and origin.field:
                values: dict[str, Any] = {origin.field: flat(self.program.get_parameter(name))}
                ops[origin.op] = replace(op, main=replace(op.main, **values))
        return replace(self.net, oplists=ops)

    def keeps_outputs(self, change: Callable[[], None], inputs: Sequence[Tensor]) -> bool:
        """Change the layers' weights in a way that should leave the outputs alone. Undo it if it does not."""
        expected = self.program(*inputs)
        saved = {name: x.clone() for name, x in self.program.state_dict().items()}
        change()
        if moved := max(map(relative_error, self.program(*inputs), expected), default=0) > 1e-2:
            self.program.load_state_dict(saved)
        return not moved

    def live_bytes(self, inputs: Sequence[Tensor]) -> int:
        """The most memory that a call holds while it waits at a layer."""
        run, most = Run(self.program, inputs), 1
        for _ in run.until({site.name for site in self.sites}):
            held = {id(x): x for x in run.env.values() if isinstance(x, Tensor) and not x._is_view()}
            most = max(most, sum(x.nbytes for x in held.values() if not isinstance(x, nn.Parameter)))
        return most

    def _sites(self) -> Iterator[Site]:
        for node in self.program.graph.nodes:
            if type(module := self.module_of(node)) in (nn.Conv2d, nn.Linear) and _is_direct(
                self.op_of(node)
            ):
                yield Site(str(node.target), node.meta["op"], node, module)  # type: ignore[arg-type]


class Run(fx.Interpreter):
    """One call of a graph, which can wait at a layer while other calls catch up."""

    def __init__(self, program: fx.GraphModule, inputs: Sequence[Tensor]) -> None:
        super().__init__(program, graph=program.graph)
        self.args_iter = iter(inputs)

    def until(
        self, layers: Collection[str], watch: Callable[[fx.Node, Any], Any] | None = None
    ) -> Iterator[Tensor]:
        """Yield the input of each of these layers before it runs. ``watch`` may replace any result."""
        for node in self.graph.nodes:
            if node.op == "call_module" and node.target in layers:
                yield self.env[node.args[0]]
            self.env[node] = watch(node, self.run_node(node)) if watch else self.run_node(node)
            for done in self.user_to_last_uses.get(node, ()):
                del self.env[done]

    def watched(self, watch: Callable[[fx.Node, Any], Any]) -> Any:
        """Run to the end, and return the outputs."""
        next(self.until((), watch), None)
        return self.env[self.graph.output_node()]


def untie(layer: nn.Module) -> None:
    """Give a layer parameters that no other shares."""
    for name, parameter in list(layer.named_parameters(recurse=False)):
        setattr(layer, name, nn.Parameter(parameter.detach().clone(), requires_grad=False))


def flat(x: Tensor | None) -> np.ndarray:
    assert x is not None
    return x.detach().to("cpu", torch.float32).numpy().reshape(-1).copy()


def has_weights(op: Op) -> bool:
    """Whether the op is a convolution of any direction that stores weights, and computes in float."""
    p = op.main
    if not isinstance(p, Convolution2D) or p.common is None:
        return False
    if p.quan_parameter is not None and p.quan_parameter.has_scale_int and op.type == OpType.Convolution:
        raise MNNError("the model already computes in int8; quantise the float model that it came from")
    return len(op.input_indexes) == 1 + p.common.has_output_shape


def _is_direct(op: Op) -> bool:
    return op.type in _DIRECT and has_weights(op)
