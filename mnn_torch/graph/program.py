"""A graph module that can be copied and pickled without being traced again."""

import copy
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor, fx, nn

from ..format.errors import MNNError
from .annotations import Annotation, annotate, annotation
from .origins import Origin

_PICKLE_VERSION = 1


@dataclass(frozen=True)
class _NodeAt:
    index: int


class Program(fx.GraphModule):
    """A model's main graph or one of its subgraphs.

    ``origins`` maps the name of each parameter, a nested program's aside, to its place in the file.
    """

    origins: dict[str, Origin]

    def __init__(self, graph: fx.Graph, attributes: dict[str, Any], origins: dict[str, Origin]) -> None:
        super().__init__({}, fx.Graph(), type(self).__base__.__name__)  # type: ignore[union-attr]
        for name, attribute in attributes.items():
            if isinstance(attribute, nn.Module):
                self._modules[name] = attribute  # Minted names need none of add_module's checks.
            elif isinstance(attribute, Tensor) and not isinstance(attribute, nn.Parameter):
                # What is folded may differ between releases, so it stays out of checkpoints.
                self.register_buffer(name, attribute, persistent=False)
            else:
                setattr(self, name, attribute)
        self.origins = origins
        self.graph = graph

    def recompile(self) -> fx.graph.PythonCode:
        code = super().recompile()
        del type(self).__call__  # fx's wrapper prints to stderr before it lets an error through.
        return code

    def __getstate__(self) -> dict[str, Any]:
        generated = vars(fx.GraphModule({}, fx.Graph())).keys() - vars(nn.Module()).keys()
        state = {key: item for key, item in super().__getstate__().items() if key not in generated}
        index: dict[fx.Node, Any] = {node: _NodeAt(i) for i, node in enumerate(self._graph.nodes)}
        nodes = [(n.op, n.target, *fx.map_arg((n.args, n.kwargs), index.__getitem__), n.name) for n in index]
        notes = [tuple(annotation(node) or ()) for node in index]
        return {"version": _PICKLE_VERSION, "attributes": state, "nodes": nodes, "annotations": notes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] > _PICKLE_VERSION:
            raise MNNError("this model was pickled by a later release of mnn_torch; upgrade to open it")
        fx.GraphModule.__init__(self, {}, fx.Graph(), type(self).__base__.__name__)  # type: ignore[union-attr]
        super().__setstate__(state["attributes"])
        graph = fx.Graph()
        nodes: list[fx.Node] = []

        def resolve(item: Any) -> Any:
            return nodes[item.index] if isinstance(item, _NodeAt) else item

        for op, target, args, kwargs, name in state["nodes"]:
            args, kwargs = fx.node.map_aggregate((args, kwargs), resolve)
            nodes.append(graph.create_node(op, target, args, kwargs, name))
        for node, note in zip(nodes, state.get("annotations", ()), strict=False):
            if note:
                annotate(node, Annotation(*note))
        self.graph = graph

    def __reduce__(self) -> tuple[Any, ...]:
        # fx gives each instance a class of its own, which cannot be pickled.
        cls = next(base for base in type(self).__mro__[1:] if issubclass(base, Program))
        return blank, (cls,), self.__getstate__()

    def __copy__(self) -> Self:
        return self._copy(lambda state: state)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self._copy(lambda state: copy.deepcopy(state, memo), memo)

    def _replicate_for_data_parallel(self) -> Self:
        # fx's replica shares the tables of layers and parameters, which DataParallel then fills with its own.
        replica = object.__new__(type(self))
        tables = {"_parameters": {}, "_buffers": self._buffers.copy(), "_modules": self._modules.copy()}
        vars(replica).update(vars(self), **tables, _is_replica=True)
        return replica

    def _copy(self, transform: Any, memo: dict[int, Any] | None = None) -> Self:
        create, args, state = self.__reduce__()
        result = create(*args)
        if memo is not None:
            memo[id(self)] = result
        result.__setstate__(transform(state))
        return result


def blank(cls: type[Program]) -> Program:
    """An instance for ``__setstate__`` to fill."""
    return cls.__new__(cls)
