"""The engine for the CPU: Inductor with frozen, prepacked weights and a C++ wrapper.

The model is traced once and the compiled function is called directly. Under ``torch.compile`` the guards on
every layer would take longer than a small model does.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from ..ops import tracing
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
    from torch._inductor import cpp_builder, exc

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
        return torch._inductor.compile(graph, list(inputs), _OPTIONS)
    except (exc.InductorError, exc.CppCompileError) as error:
        raise NotOptimized(f"Inductor failed: {str(error).strip()[:2000]}") from error
