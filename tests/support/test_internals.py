"""The private torch APIs still do what the package needs of them."""

import ctypes
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from mnn_torch.support import internals

X = torch.arange(3.0)


def seen_inside(wrap, question):
    """The answers to ``question`` while a function that ``wrap`` made runs."""
    answers = []
    wrap(lambda x: answers.append(question()) or x + 1)(X)
    return answers


def test_in_transform():
    assert (internals.in_transform(), seen_inside(torch.vmap, internals.in_transform)) == (False, [True])


def test_in_forward_mode():
    with forward_ad.dual_level():
        assert internals.in_forward_mode()
    assert not internals.in_forward_mode()


def test_in_dispatch_mode():
    assert (internals.in_dispatch_mode(), seen_inside(make_fx, internals.in_dispatch_mode)) == (False, [True])


def test_is_batched_gradient():
    y, answers = (x := X.clone().requires_grad_()) * 2, []
    y.register_hook(lambda gradient: answers.append(internals.is_batched_gradient(gradient)))
    torch.autograd.grad(y, x, torch.eye(3), is_grads_batched=True)
    assert (internals.is_batched_gradient(X), answers) == (False, [True])


def test_outside_tracers():
    def make():
        with internals.outside_tracers():
            return torch.ones(2) * 2

    (kept,) = seen_inside(lambda f: torch.func.grad(lambda x: f(x).sum()), make)
    assert torch.func.debug_unwrap(kept) is kept
    (real,) = seen_inside(lambda f: make_fx(f, tracing_mode="fake"), make)
    assert real.tolist() == [2, 2]


def test_assume():
    internals.assume(True)
    with pytest.raises(RuntimeError):
        internals.assume(False)


def test_trees():
    tree = {"a": (1, [2]), "b": 3}
    leaves, layout = internals.tree_flatten(tree)
    assert leaves == internals.tree_leaves(tree) == [1, 2, 3]
    assert internals.tree_unflatten([2, 3, 4], layout) == internals.tree_map(lambda n: n + 1, tree)


def test_loops():
    total, _ = internals.scan(lambda total, x: (total + x, x.clone()), torch.zeros(()), X)
    (count,) = internals.while_loop(lambda n: n < 4, lambda n: (n + 1,), (torch.tensor(0),))
    assert (total, count) == (3, 4)


def test_constant_result_traces_scalars_and_forbid_donated_buffers():
    from torch._functorch import config

    answers, before = [], config.donated_buffer

    @internals.constant_result
    def ask():
        internals.forbid_donated_buffers()
        answers.append((internals.traces_scalars(), config.donated_buffer))

    compiled = torch.compile(lambda x: ask() or x + 1, backend="eager", fullgraph=True)
    compiled(X), compiled(X)
    assert (answers, internals.traces_scalars(), config.donated_buffer) == ([(True, False)], False, before)


def test_uncompiled():
    layer = nn.ReLU()
    assert internals.uncompiled(torch.compile(layer, backend="eager")) is layer
    assert internals.uncompiled(layer) is None


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "backward", "backward_pre"])
def test_hooks(kind):
    layer = nn.ReLU()
    getattr(layer, f"register_{kind.replace('backward', 'full_backward')}_hook")(print)
    assert list(internals.hooks(layer, kind)) == [print]
    assert [print in table.values() for table in internals.forward_hook_tables(layer)] == [
        kind == "forward_pre",
        kind == "forward",
    ]


def test_in_function_mode():
    with torch.device("cpu"):
        assert not internals.in_function_mode()
        with torch.overrides.BaseTorchFunctionMode():
            assert internals.in_function_mode()


def test_untracked_views():
    with internals.untracked_views():
        assert X.view(3)._base is None
    assert X.view(3)._base is X


def test_what_a_layers_call_goes_through():
    layer = nn.Conv2d(1, 1, 1)
    assert all(hasattr(layer, name) for name in (*internals.CALL_METHODS, internals.CONVOLUTION_METHOD))
    (compiled := nn.ReLU()).compile(backend="eager")
    assert internals.COMPILED_CALL in vars(compiled).keys() - vars(layer).keys()
    assert internals.children_in(vars(nn.Sequential(layer))) == {"0": layer}
    with layer.register_full_backward_pre_hook(print):
        assert internals.any_hooks([vars(layer)])
    assert not internals.any_hooks([vars(layer)])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_outside_jit_trace():
    def question():
        with internals.outside_jit_trace():
            paused = torch.jit.is_tracing()
        return paused, torch.jit.is_tracing()

    assert seen_inside(lambda f: lambda x: torch.jit.trace(f, x, check_trace=False), question) == [
        (False, True)
    ]


def test_a_dispatch_mode_sees_what_each_op_writes():
    written = []

    class Mode(internals.DispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            written.append(internals.written_arguments(op, args, kwargs or {}))
            return op(*args, **(kwargs or {}))

    y = X.clone()
    with Mode():
        y.add(X), y.add_(X), torch.add(X, X, out=y)
    assert [[x is y for x in call] for call in written] == [[], [True], [True]]


def test_extension_path():
    assert ctypes.CDLL(internals.extension_path()).PyInit__C


def test_no_other_module_uses_a_private_part_of_torch():
    private = re.compile(
        r"\btorch(\.(?!ops\b)\w+)*\._[A-Za-z]|^\s*from torch\S* import .*\b_[A-Za-z]", re.MULTILINE
    )
    files = [
        path for path in Path(internals.__file__).parents[1].rglob("*.py") if path.name != "internals.py"
    ]
    assert [path.name for path in files if private.search(path.read_text())] == []
