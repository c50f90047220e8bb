"""Following the first axis of some inputs through a graph, by probing it again with that axis enlarged."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ...format.schema import Op
from ...graph import samples
from ...ops import movement
from ...support import sizes
from .. import probe
from . import rules

_COUNT = 7


class _Place(NamedTuple):
    """Where a tensor has its samples: position ``i`` on ``axis`` belongs to sample ``i // run % count``."""

    axis: int
    run: int


class _PerSample(NamedTuple):
    """In a repair, a size or a constant that is to be multiplied by the number of samples."""

    item: int | fx.Node


class Trace:
    """What a graph does with a batch in the ``enlarged`` inputs.

    With ``repair``, constants that assume one sample are replaced in the trace, but not yet in the graph.
    """

    def __init__(
        self,
        graph: fx.Graph,
        attributes: dict[str, Any],
        ops: Sequence[Op],
        enlarged: Sequence[int],
        images: bool,
        repair: bool,
    ) -> None:
        self._graph, self._attributes, self._ops, self._images, self._repair = (
            graph,
            attributes,
            ops,
            images,
            repair,
        )
        self.assumes_one = False
        """The graph fails on the batch, or one of its constants merges or drops samples."""
        self.mixes = False
        """Some op may combine positions on the axis, as is right for time or height."""
        self.repairs: dict[fx.Node, tuple[Any, ...]] = {}
        self._failed = False
        self._results: dict[fx.Node, Any] = {}
        self._places: dict[fx.Node, _Place] = {}
        self._inputs = [node for i, node in enumerate(graph.find_nodes(op="placeholder")) if i in enlarged]
        for node in self._inputs:
            one = node.meta["example"]
            self._results[node], self._places[node] = (
                probe.meta((_COUNT, *one.shape[1:]), one.dtype),
                _Place(0, 1),
            )
        for node in graph.nodes:
            if (
                not self._failed
                and node.op != "output"
                and any(x in self._results for x in node.all_input_nodes)
            ):
                self._visit(node)

    @property
    def concatenates(self) -> bool:
        """Whether, once repaired, every output is the single results joined on axis 0."""
        outputs = self._graph.output_node().all_input_nodes
        return not (self._failed or self.mixes) and all(map(self._is_outermost, outputs))

    @property
    def interleaves(self) -> bool:
        """Whether an output has its samples neither joined on axis 0 nor on an axis of their own."""
        outputs = [x for x in self._graph.output_node().all_input_nodes if x in self._places]
        return any(
            x.meta["example"].shape[self._places[x].axis] > 1 and not self._is_outermost(x) for x in outputs
        )

    @property
    def reads_data(self) -> bool:
        """Whether the samples' values decide a size."""
        holding = set(self._inputs)
        for node in self._graph.nodes:
            if node.op != "call_method" and not holding.isdisjoint(node.all_input_nodes):
                if node.meta.get("dynamic") or node.target is sizes.to_numbers:
                    return True
                holding.add(node)
        return False

    def apply_repairs(self) -> None:
        """Write the repairs into the graph."""
        graph = self._graph

        def add(op: str, target: Any, args: tuple[Any, ...], run: probe.Probe, example: Any) -> fx.Node:
            node = graph.create_node(op, target, args, name="v_samples_")
            node.meta.update(probe=run, example=example)
            return node

        def resolve(x: Any) -> Any:
            if not isinstance(x, _PerSample):
                return type(x)(map(resolve, x)) if isinstance(x, list | tuple) else x
            if isinstance(x.item, fx.Node):
                return add(
                    "call_function", samples.repeat, (x.item, count), samples.repeat, x.item.meta["example"]
                )
            return (
                count
                if x.item == 1
                else add("call_function", operator.mul, (count, x.item), operator.mul, x.item)
            )

        with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
            count = add("call_method", "size", (self._inputs[0], 0), Tensor.size, 1)
        for node, args in self.repairs.items():
            with graph.inserting_before(node):
                node.args = resolve(args)

    def _visit(self, node: fx.Node) -> None:
        if (args := self._repaired(node)) is not None:
            self.assumes_one = True
            if self._repair:
                self.repairs[node] = args
        try:
            args, kwargs = self._resolve(self.repairs.get(node, node.args)), self._resolve(node.kwargs)
            result = node.meta["probe"](*args, **kwargs)
        except Exception:
            self.assumes_one = self._failed = True
            return
        one = node.meta["example"]
        if isinstance(result, Tensor):
            self._results[node] = result
            self._follow(node, one, result)
        elif node.op == "call_method" or isinstance(result, int | float):
            if result != one:
                self._results[node] = result
        elif result is not None:
            self._results[node] = result
            if node.target is sizes.to_numbers:
                self.mixes = True

    def _resolve(self, x: Any) -> Any:
        if isinstance(x, _PerSample):
            return (
                x.item * _COUNT if isinstance(x.item, int) else samples.repeat(self._resolve(x.item), _COUNT)
            )
        if isinstance(x, fx.Node):
            return self._results[x] if x in self._results else x.meta["example"]
        if isinstance(x, dict):
            return {key: self._resolve(item) for key, item in x.items()}
        if isinstance(x, slice):
            return slice(*self._resolve((x.start, x.stop, x.step)))
        return (
            type(x)(map(self._resolve, x))
            if type(x) in (tuple, list, fx.immutable_collections.immutable_list)
            else x
        )

    def _follow(self, node: fx.Node, one: Tensor, many: Tensor) -> None:
        """Find the samples in a node's result, or note that they can no longer be told apart."""
        # An item of a tuple is judged as the result of the call that made the tuple.
        call = node
        if node.target is operator.getitem and not isinstance(self._resolve(node.args[0]), Tensor):
            call = node.all_input_nodes[0]
        op = self._ops[call.meta["op"]]
        sources = [x for x in call.all_input_nodes if x in self._places]
        grown = [
            axis for axis in range(one.ndim) if many.ndim == one.ndim and many.shape[axis] != one.shape[axis]
        ]
        if len(grown) != 1 or many.shape[grown[0]] != _COUNT * one.shape[grown[0]]:
            if not grown and sources and op.type.name in rules.SELECTING_OPS and not self.mixes:
                self.assumes_one |= self._selects_first(call)
            self.mixes = True
            return
        axis = grown[0]
        run = one.shape[axis]
        if call.target in rules.RESHAPES and sources:
            source = sources[0]
            stride = (
                self._places[source].run
                * self._results[source].shape[self._places[source].axis + 1 :].numel()
            )
            run, rest = divmod(stride, max(many.shape[axis + 1 :].numel(), 1))
            if rest or not run or one.shape[axis] % run:
                self.mixes, run = True, one.shape[axis]
        else:
            found = {(x.meta["example"].shape[self._places[x].axis], self._places[x].run) for x in sources}
            size, run = min(found, default=(run, run))
            module = self._attributes.get(call.target) if isinstance(call.target, str) else None
            apart = call.target is movement.fill or (
                len(found) <= 1
                and size == one.shape[axis]
                and all(
                    rules.keeps_apart(
                        call, module, op, self._places[x].axis, self._results[x].ndim, len(sources)
                    )
                    for x in sources
                )
            )
            self.mixes |= not apart or not (sources or op.type.name in ("Fill", "BroadcastTo", "Tile"))
        self._places[node] = _Place(axis, run)

    def _selects_first(self, node: fx.Node) -> bool:
        """Whether a selection means "the only sample", unlike "the last step", which counts from the end."""
        found: list[Any] = []
        fx.node.map_aggregate(node.args[1], found.append)
        nodes = [x for x in found if isinstance(x, fx.Node)]
        tables = [self._attributes[str(x.target)] for x in nodes if x.op == "get_attr"]
        return not (
            any(isinstance(x, int) and x < 0 for x in found)
            or any((table < 0).any() for table in tables)
            or any(x in self._results for x in nodes)
        )

    def _is_outermost(self, node: Any) -> bool:
        """Whether the node's tensor is its single results joined on axis 0."""
        place = self._places.get(node)
        return place is not None and place == (0, node.meta["example"].shape[0])

    def _repaired(self, node: fx.Node) -> tuple[Any, ...] | None:
        """New arguments for a node whose constants assume one sample, where there are simple ones."""
        if node.op != "call_function" or len(node.args) < 2:
            return None
        first, second, *rest = node.args
        if node.target is torch.cat and isinstance(first, list) and isinstance(second, int):
            fixed = [x for x in first if x not in self._results]
            if fixed and all(self._is_outermost(x) for x in first if x not in fixed):
                along_samples = second % node.meta["example"].ndim == 0
                return (
                    None if along_samples else ([_PerSample(x) if x in fixed else x for x in first], second)
                )
        if (
            not isinstance(first, fx.Node)
            or not self._is_outermost(first)
            or not isinstance(second, list | tuple)
        ):
            return None
        if not second or any(x in self._results for x in node.all_input_nodes if x is not first):
            return None
        one, result = first.meta["example"], node.meta["example"]
        if not isinstance(result, Tensor):
            return None
        if node.target is torch.reshape and isinstance(second[0], int) and second[0] > 0:
            # (1, -1, ...) with the -1 standing for the axis alone only puts a batch axis in front of it.
            if not self._images and -1 in second and result.shape[list(second).index(-1)] == one.shape[0]:
                return None
            return first, [_PerSample(second[0]), *second[1:]]
        if result.shape[:1] != one.shape[:1] or (self.mixes and not self._images):
            return None
        if node.target is operator.getitem and isinstance(part := second[0], slice):
            stops_at_one = part.stop == one.shape[0] or (self._images and part.stop is not None)
            if stops_at_one and part.start in (0, None) and part.step == 1:
                return first, (slice(None, None, 1), *second[1:])
        elif node.target is movement.crop_box and isinstance(size := rest[0], list) and size[0] != -1:
            return first, second, [-1, *size[1:]]
        return None
