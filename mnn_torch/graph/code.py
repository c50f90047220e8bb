"""The Python that fx writes for a graph, and the way back from a traceback to a node."""

import traceback
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from torch import fx


class Code(NamedTuple):
    graph: fx.Graph
    source: str
    function: Callable[..., Any]

    @classmethod
    def compiled(cls, graph: fx.Graph) -> Self:
        """The graph as a function of the module that holds its attributes, and then of its inputs."""
        code = graph.python_code("self")
        scope = dict(code.globals)
        exec(code.src, scope)
        return cls(graph, code.src, scope["forward"])

    def failed_node(self, error: BaseException) -> fx.Node | None:
        """The node that was running when ``error`` was raised, if it came through this code."""
        for frame, number in traceback.walk_tb(error.__traceback__):
            if frame.f_code is self.function.__code__:
                name = self.source.splitlines()[number - 1].split()[0]
                return next((node for node in self.graph.nodes if node.name == name), None)
        return None
