"""An optimised model at new shapes, in several threads and in other processes."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import mnn_torch
from mnn_torch.optimizing import engines, shapes
from tests.support import oracle
from tests.support.checks import assert_matches

pytestmark = pytest.mark.filterwarnings("error:the model runs uncompiled")


def network():
    return nn.Sequential(nn.Conv1d(8, 64, 3), nn.Tanh(), nn.Conv1d(64, 64, 5, 2), nn.Softmax(1))


def test_a_shape_that_recurs_is_compiled_and_shares_its_weights():
    source = network()
    fast, x = mnn_torch.optimize(source, torch.rand(1, 8, 40), progress=False), torch.rand(1, 8, 57)
    (engine,) = fast._compile.args[1].values()
    constants = len(engine.storage._constants)
    for call in range(shapes.RECURRENCES + 1):
        assert fast.is_prepared(x) == (call == shapes.RECURRENCES)
        assert_matches(fast(x), source(x), 1e-5)
    assert len(engine.storage._constants) == constants
    assert_matches(fast(input=x), source(x), 1e-5)


def test_the_cache_is_bounded_and_keeps_what_comes_most(monkeypatch):
    monkeypatch.setattr(shapes, "MOST_SHAPES", 4)
    monkeypatch.setattr(shapes, "FREE_SHAPES", 1000)
    compiled = []
    table = shapes.ByShape(len, lambda inputs: compiled.append(len(inputs[0])) or len)
    table.prepare([torch.empty(99)], len)
    for size in list(range(20)) * 50:
        assert table(torch.empty(size)) == size
    assert compiled == [0, 1, 2, 3]
    for _ in range(200):
        table(torch.empty(50))
    kept = [size for size in range(100) if table.is_prepared([torch.empty(size)])]
    assert (len(kept), kept[-2:]) == (5, [50, 99])


def test_compiling_takes_no_more_than_its_share_of_the_time(monkeypatch):
    now, compiled = [0.0], []

    def takes(seconds, result):
        now[0] += seconds
        return result

    monkeypatch.setattr(shapes.time, "perf_counter", lambda: now[0])
    table = shapes.ByShape(lambda x: takes(0.01, x), lambda inputs: takes(2, compiled.append(0) or len))
    for size in list(range(500)) * 4:
        table(torch.empty(size))
    assert len(compiled) == shapes.FREE_SHAPES + 3


def test_code_that_is_slower_than_eager_is_not_used(monkeypatch):
    monkeypatch.setattr(engines, "_seconds", lambda function, inputs: hasattr(function, "foreign"))
    source, x = network(), torch.rand(1, 8, 20)
    with pytest.warns(RuntimeWarning, match="quicker than the compiled code"):
        fast = mnn_torch.optimize(source, x, progress=False)
    assert not fast.is_prepared(x)
    assert_matches(fast(x), source(x), 0)


def test_calls_from_several_threads():
    source, inputs = network(), [torch.rand(1, 8, 900 + i % 2) for i in range(60)]
    fast = mnn_torch.optimize(source, inputs[0], progress=False)
    with ThreadPoolExecutor(4) as pool:
        assert_matches(list(pool.map(fast, inputs)), list(map(source, inputs)), 1e-5)


def test_data_loader_workers():
    source, inputs = network(), [torch.rand(1, 8, 900 + (i > 1)) for i in range(10)]
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        fast = mnn_torch.optimize(source, inputs[0], progress=False)
        loader = DataLoader(
            inputs, None, num_workers=2, collate_fn=fast, multiprocessing_context="fork", timeout=120
        )
        assert_matches(list(loader), list(map(source, inputs)), 1e-5)
    finally:
        torch.set_num_threads(before)


def test_transforms_and_autocast_run_eagerly():
    source, x = network().requires_grad_(False), torch.rand(1, 8, 20)
    fast = mnn_torch.optimize(source, x, progress=False)
    many = torch.rand(3, 1, 8, 20)
    assert_matches(torch.vmap(fast)(many), torch.vmap(source)(many), 1e-5)
    assert_matches(torch.jit.trace(fast, x, check_trace=False)(many[0]), source(many[0]), 1e-5)
    with torch.autocast("cpu"):
        assert_matches(fast(x), source(x), 0)


class Trimmed(nn.Module):
    """Like a speech model, it has layers after a length that the data decides."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv1d(4, 16, 3), network()

    def forward(self, x):
        y = self.first(x).relu()
        return self.second(y[:, :8].index_select(2, (x[0, 0, 2:] > 0).nonzero()[:, 0]))


def test_layers_after_a_step_that_reads_data_are_compiled_too(tmp_path, monkeypatch):
    source, x, built = Trimmed(), torch.randn(1, 4, 60), []
    model = mnn_torch.load(oracle.convert_torch(source, {"x": x}, tmp_path / "m.mnn"))
    build = engines.native.build
    monkeypatch.setattr(engines.native, "build", lambda *args: built.append(build(*args)) or built[-1])
    fast = mnn_torch.optimize(model, x, progress=False)
    for item in x, x * 2, x * 3, x * 4, -x:
        assert_matches(fast(item), source(item), 1e-5)
    assert len(built) == 2
