"""The engine for the CPU: Inductor with frozen, prepacked weights and a C++ wrapper.

The model is traced once and the compiled function is called directly. Under ``torch.compile`` the guards on
every layer would take longer than a small model does.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from ..support import tracing
from .capture import Flat, NotOptimized, Say
from .forms import FORMS, LARGEST_WINDOW

_OPTIONS = {
    "freezing": True,
    "cpp_wrapper": True,
    "size_asserts": False,
    # A depthwise window becomes one expression, with no buffer for its partial sums.
    "unroll_reductions_threshold": LARGEST_WINDOW + 1,
    "realize_acc_reads_threshold": 100,
    "realize_opcount_threshold": 1000,
}
_MOST_CALLS = 20_000


def build(function: Flat, inputs: Sequence[Tensor], say: Say) -> Flat:
    from torch._inductor import compile_fx, cpp_builder, exc

    try:
        cpp_builder.get_cpp_compiler()
    except RuntimeError:
        raise NotOptimized("there is no C++ compiler: install g++ or clang++, or name one in CXX") from None
    with tracing.for_inductor():
        graph = make_fx(function, FORMS, "fake", _allow_non_fake_inputs=True)(*inputs)
    if (count := len(graph.graph.nodes)) > _MOST_CALLS:
        raise NotOptimized(f"it makes {count:,} calls, past the limit of {_MOST_CALLS:,}")
    say(f"Compiling {count:,} calls with Inductor; this is quicker the next time")
    try:
        return compile_fx.compile_fx(graph, list(inputs), _compile_frozen, _OPTIONS)  # type: ignore[return-value]
    except (exc.InductorError, exc.CppCompileError) as error:
        raise NotOptimized(f"Inductor failed: {str(error).strip()[:2000]}") from error


def _compile_frozen(module: fx.GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
    """Compile with the prepacked weights as inputs: Inductor caches no graph that holds them as constants."""
    from torch._inductor.compile_fx import compile_fx_inner

    graph, stand_ins = module.graph, []
    packed: list[Tensor] = []
    nodes = [node for node in graph.find_nodes(op="get_attr") if _is_packed(module, node)]
    first_call = next(node for node in graph.nodes if node.op not in ("placeholder", "get_attr"))
    for node in nodes:
        with graph.inserting_before(first_call):
            given = graph.placeholder(f"packed_{len(packed)}")
        packed.append(getattr(module, node.target))
        with torch._guards.TracingContext.get().fake_mode:  # type: ignore[union-attr]
            given.meta["val"] = torch.empty(packed[-1].shape, dtype=packed[-1].dtype, device="cpu")
        stand_ins.append(given.meta["val"])
        node.replace_all_uses_with(given)
        graph.erase_node(node)
    for name in {node.target for node in nodes}:
        delattr(module, name)
    module.recompile()
    compiled = compile_fx_inner(module, [*inputs, *stand_ins], **options)
    return lambda given: compiled([*given, *packed])


def _is_packed(module: fx.GraphModule, node: Any) -> bool:
    """Whether the node is the prepacked weight of convolutions. Other ops insist on a constant."""
    convolves = all("convolution" in str(user.target) for user in node.users)
    return convolves and getattr(getattr(module, node.target, None), "is_mkldnn", False)
