"""The fx graph under construction, and the layers, parameters and buffers that it refers to."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from ..format.interface import is_snapshot
from ..format.schema import Net, Op, SubGraphProto
from ..graph.names import Names
from ..graph.origins import Origin
from ..support import sizes
from . import probe
from .learning.parameters import Parameters
from .learning.uses import Uses
from .values import Stored, Sym, Value, substitute


@dataclass
class Context:
    """What the main graph and the subgraphs of one import share."""

    net: Net
    random_weights: "np.random.Generator | None" = None
    """Draws the weights that a file lacks. None refuses such a file."""
    drawn: int = 0
    folded: int = 0
    nesting: list[str] = field(default_factory=list)
    """The subgraphs being imported, outermost first."""
    imports: Counter[str] = field(default_factory=Counter)

    @cached_property
    def parameters(self) -> Parameters:
        return Parameters(self.net)

    @cached_property
    def is_snapshot(self) -> bool:
        return is_snapshot(self.net)

    @cached_property
    def subgraphs(self) -> dict[str, SubGraphProto]:
        return {graph.name: graph for graph in reversed(self.net.subgraphs) if graph.name}


class GraphWriter:
    """The half of the builder that writes nodes, for the op ``op`` whose identifier is ``name``."""

    def __init__(self, context: Context, graph_name: str = "") -> None:
        self.context, self.graph_name = context, graph_name
        self.graph = fx.Graph()
        self.names = Names()
        self.op, self.op_index, self.name = Op(), 0, "input"
        self.in_op = False
        """Whether an op is being lowered, as opposed to the graph's inputs and outputs."""
        self._attributes: dict[str, Any] = {}
        self._origins: dict[str, Origin] = {}
        self._frozen: set[str] = set()
        self._materialised: dict[int, tuple[object, fx.Node]] = {}
        self._guarded: set[fx.Node | None] = set()
        self._input_count = 0
        empty = torch.empty(0, dtype=torch.float32, device="cpu")
        self.anchor = Value(probe.meta_like(empty), "NCHW", const=empty)
        """An empty tensor that follows the model's device and float dtype, for ops that make tensors."""

    @property
    def uses(self) -> Uses:
        """How the current graph of the file uses its tensors."""
        return self.context.parameters.uses[self.graph_name]

    def emit(self, op: str, target: Any, args: Any, kwargs: Any, probe: probe.Probe, example: Any) -> fx.Node:
        """Append a node whose arguments may hold values and symbols."""
        args, kwargs = substitute((tuple(args), kwargs), self.node)
        # Given the arguments at once, create_node would search them for SymInts, which doubles its time.
        node = self.graph.create_node(op, target, None, kwargs or None, name=f"v_{self.name.lower()}_")
        node.args = args
        graph = self.graph_name if self.in_op else None
        node.meta.update(probe=probe, example=example, op=self.op_index, graph=graph)
        return node

    def placeholder(self, like: Value) -> Value:
        """The graph's next input, with the dtype, rank and layout of ``like``."""
        node = self.graph.placeholder(f"x{self._input_count}")
        node.meta["example"] = like.meta
        self._input_count += 1
        return Value(like.meta, like.layout, node, exact=like.exact, guard=like.guard and self.guard_rank)

    def node(self, x: Value | Sym) -> fx.Node:
        """The node that gives ``x`` when the model runs."""
        if x.node is not None:
            if isinstance(x, Value):
                x.node.meta.setdefault("layout", x.layout)
            return x.node
        assert isinstance(x, Value)
        content = x.const if x.const is not None else x.scalars
        if id(content) not in self._materialised:
            if x.const is not None:
                name = self._unique(f"_constant_{self.name}" if x is not self.anchor else "_anchor")
                node = self._attribute(name, x.const.clone(memory_format=torch.contiguous_format))
            else:
                args = (self.anchor, list(x.scalars or ()), list(x.meta.shape), x.dtype)
                node = self.emit("call_function", sizes.to_tensor, args, {}, lambda *_: x.meta, x.meta)
            self._materialised[id(content)] = (content, node)
        return self._materialised[id(content)][1]

    def label(self, x: Value, tensor: str) -> None:
        """Note that ``x`` is this tensor of the file."""
        if x.node is not None:
            notes = self.node(x).meta
            notes["tensors"] = (*notes.get("tensors", ()), tensor)

    def guard_rank(self, x: Value) -> None:
        """Make the graph raise unless ``x`` has the rank that was guessed for it."""
        if x.node not in self._guarded:
            self._guarded.add(x.node)
            args = (x, x.meta.ndim)
            self.emit("call_function", sizes.expect_rank, args, {}, sizes.expect_rank, None)

    def parameter(self, stored: Stored) -> Value:
        """A parameter of the graph itself, for learned numbers that no layer holds."""
        name = self.names.mint(f"{self.name}_{stored.field}", "weight") if stored.field else self.name
        weight = self.context.parameters.make(self.graph_name, self.op_index, {"": stored})[""]
        self._origins[name] = Origin(self.graph_name, self.op_index, stored.field)
        data = weight.detach()
        return Value(
            probe.meta_like(data), "NCHW", self._attribute(name, weight), data, learned=frozenset({name})
        )

    def add_layer(self, module: nn.Module, weights: dict[str, Stored]) -> str:
        """Adopt a layer under the op's name, give it its weights and return the name."""
        name = self.names.mint(self.name, "layer") if self.name in self._attributes else self.name
        made = (
            self.context.parameters.make(self.graph_name, self.op_index, weights, module) if weights else {}
        )
        for path, stored in weights.items():
            owner, _, attribute = path.rpartition(".")
            setattr(module.get_submodule(owner), attribute, made.get(path))
            if path in made:
                self._origins[f"{name}.{path}"] = Origin(self.graph_name, self.op_index, stored.field)
        self._attributes[name] = module
        return name

    def freeze(self, x: Value) -> None:
        """Note that the parameters behind ``x`` were read as sizes or settings, so they are not learned."""
        self._frozen |= x.learned

    def finish(self, result: Any, *passes: Callable[[fx.Graph, dict[str, Any]], None]) -> "Parts":
        """End the graph with ``result``, run the passes and drop whatever is unused."""
        self.graph.output(substitute(result, self.node))
        for rewrite in passes:
            _drop_unused(self.graph)
            rewrite(self.graph, self._attributes)
        _drop_unused(self.graph)
        self.graph.lint()
        used = {node.target for node in self.graph.nodes if node.op in ("get_attr", "call_module")}
        attributes = {
            name: item.detach() if name in self._frozen else item
            for name, item in self._attributes.items()
            if name in used
        }
        learned = used - self._frozen
        origins = {name: origin for name, origin in self._origins.items() if name.split(".")[0] in learned}
        return Parts(self.graph, attributes, origins)

    def _attribute(self, name: str, tensor: Tensor) -> fx.Node:
        self._attributes[name] = tensor
        example = probe.meta_like(tensor)
        return self.emit("get_attr", name, (), {}, lambda: example, example)

    def _unique(self, name: str) -> str:
        return f"{name}_{len(self._attributes)}" if name in self._attributes else name


@dataclass(frozen=True)
class Parts:
    """A finished graph: the arguments of a :class:`Program`."""

    graph: fx.Graph
    attributes: dict[str, Any]
    origins: dict[str, Origin]


def _drop_unused(graph: fx.Graph) -> None:
    """Like ``eliminate_dead_code``, most of whose time goes to checking the whole graph first."""
    for node in reversed(graph.nodes):
        if (
            not node.users
            and node.op not in ("placeholder", "output")
            and node.target is not sizes.expect_rank
        ):
            graph.erase_node(node)
