"""Valid files of unusual build: what they give, and what loading them costs."""

import cProfile
import pstats

import numpy as np
import pytest
import torch

import mnn_torch
from mnn_torch.format import schema as s
from mnn_torch.format.schema import OpType
from mnn_torch.format.weights import make_blob
from tests.cases.case import floats
from tests.support import oracle
from tests.support.checks import assert_matches
from tests.support.graphs import Graph
from tests.support.subgraphs import binary, subgraph, unary


def outputs_in_mnn(path):
    """Runs in the oracle's process: what the Module API takes for the outputs."""
    import MNN

    return MNN.nn.load_module_from_file(path, [], []).get_info()["outputNames"]


def test_an_unread_constant_is_an_output(tmp_path):
    g = Graph()
    g.const(floats(6, 4), name="priors")
    g.op(OpType.TanH, None, g.input("x", (1, 6, 4)), name="y")
    (path := tmp_path / "m.mnn").write_bytes(g.file())
    inputs = {"x": torch.rand(1, 6, 4)}
    results = mnn_torch.load(path).run(inputs)
    assert list(results) == oracle.call(outputs_in_mnn, str(path)) == ["priors", "y"]
    assert_matches(results, oracle.run(path, inputs), 1e-6)


def test_a_snapshot_gives_all_its_weights():
    g, arrays = Graph(), {"weight": floats(2, 3), "variance": np.full(3, 2.0), "gain": np.float32(0.5)}
    for name, array in arrays.items():
        kind = OpType.TrainableParam if name == "weight" else OpType.Const
        g.op(kind, make_blob(np.asarray(array, np.float32)), name=name)
    model = mnn_torch.load(g.file())
    assert_matches(model.run({}), arrays, 0)
    assert_matches(dict(model.state_dict()), arrays, 0)


def of_open_rank(g, x, condition):
    """``x`` or its first row, as data decides."""
    subgraph(g, "whole", {"a": "float32"}, lambda g: [unary(g, "NEG", "a")])
    subgraph(g, "row", {"a": "float32"}, lambda g: [g.op(OpType.GatherV2, None, "a", g.const(0))])
    aliases = [s.StringVec(), s.StringVec(data=["a"])]
    return g.op(
        OpType.If, s.IfParam(then_graph="whole", else_graph="row", aliases_inputs=aliases), condition, x
    )


def shape(g, x):
    return g.op(OpType.Shape, None, x, default_dimention_format=s.DataFormat.NCHW)


def onnx_slice(g, x):
    return g.op(OpType.StridedSlice, s.StridedSliceParam(from_type=1), x, *map(g.const, ([1], [3], [-1])))


USES_OF_RANK = {
    "shape": (shape, lambda y: np.array(y.shape)),
    "rank": (lambda g, y: g.op(OpType.Rank, None, y), lambda y: np.array(y.ndim)),
    "size": (lambda g, y: g.op(OpType.Size, None, y), lambda y: np.array(y.size)),
    "fill": (
        lambda g, y: g.op(OpType.Fill, None, shape(g, y), g.const(2.0)),
        lambda y: np.full(y.shape, 2.0),
    ),
    "expand": (
        lambda g, y: g.op(OpType.BroadcastTo, None, g.const([2.0]), shape(g, y)),
        lambda y: np.full(y.shape, 2.0),
    ),
    "reshape": (
        lambda g, y: g.op(
            OpType.Reshape, s.Reshape(), y, g.op(OpType.Concat, s.Axis(), shape(g, y), g.const([1]))
        ),
        lambda y: y[..., None],
    ),
    "sum": (lambda g, y: g.op(OpType.Reduction, s.ReductionParam(dim=(-1,)), y), lambda y: y.sum(-1)),
    "slice": (onnx_slice, lambda y: y[..., 1:3]),
}


@pytest.mark.parametrize("use", USES_OF_RANK)
def test_a_rank_that_data_decides(use):
    build, reference = USES_OF_RANK[use]
    g, x = Graph(), floats(2, 3, 4)
    y = of_open_rank(g, g.input("x", x.shape), g.input("c", (), dtype="int32"))
    model = mnn_torch.load(g.file(build(g, y)))
    for condition, value in ((1, -x), (0, x[0])):
        result = model(torch.from_numpy(x), torch.tensor(condition))
        assert result.shape == reference(value).shape
        np.testing.assert_allclose(result.detach(), reference(value), atol=1e-6)


@pytest.mark.parametrize("length", [20, 24])
def test_the_phase_of_a_bin_that_cancels_is_finite(length):
    g = Graph()
    x = g.input("x", (1, 30))
    spectrum = g.op(OpType.Stft, s.StftParam(), x, g.const(5), g.const(np.ones(length)))
    real, imaginary = (g.op(OpType.GatherV2, None, spectrum, g.const(i), g.const(3)) for i in (0, 1))
    data = g.file(unary(g, "ATAN", binary(g, "REALDIV", imaginary, real)))
    signal = torch.full((1, 30), 0.25, requires_grad=True)
    assert (torch.fft.rfft(signal[:, :length]) == 0).any()
    assert np.isfinite(*oracle.run(data, {"x": signal}).values()).all()
    phase = mnn_torch.load(data)(signal)
    assert phase.isfinite().all() and torch.autograd.grad(phase.sum(), signal)[0].isfinite().all()
    assert mnn_torch.load(data).half()(signal.half()).isfinite().all()


def filled(g, *dims):
    return g.op(OpType.Fill, None, g.const(dims), g.const(0.5))


def convolution(g, size):
    common = s.Convolution2DCommon(kernel_x=size, kernel_y=size, output_count=1, input_count=1)
    return g.op(
        OpType.Convolution,
        s.Convolution2D(common=common),
        filled(g, 1, 1, 2 * size, 2 * size),
        filled(g, 1, 1, size, size),
    )


def product(g, size):
    return g.op(OpType.MatMul, s.MatMul(), filled(g, size, size), filled(g, size, size))


@pytest.mark.parametrize(("build", "value"), [(convolution, 4), (product, 1)])
def test_costly_ops_on_constants_do_not_run_at_import(build, value):
    def file(size):
        g = Graph()
        return g.file(binary(g, "ADD", g.input("x", ()), build(g, size)))

    assert (mnn_torch.load(file(4))(torch.tensor(0.0)) == value).all()
    calls = []

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("conv2d", "matmul"):
                calls.append(args[0].device.type)
            return function(*args, **kwargs or {})

    with Spy():
        mnn_torch.load(file(128))
    assert "cpu" not in calls


def calls_to_load(file):
    mnn_torch.load(file)  # The first import of an op also loads parts of torch.
    profile = cProfile.Profile()
    profile.runcall(mnn_torch.load, file)
    return pstats.Stats(profile).total_calls


def test_the_work_of_loading_is_linear_in_the_outputs():
    def file(count):
        g = Graph()
        chain = [g.input("x", (1, -1))]
        for _ in range(count):
            chain.append(g.op(OpType.TanH, None, chain[-1]))
        return g.file(*chain[1:])

    assert calls_to_load(file(400)) < 4.1 * calls_to_load(file(100))


def delta_rule(g, size):
    table = s.LinearAttentionParam(
        attn_type="gated_delta_rule", num_k_heads=1, num_v_heads=1, head_k_dim=1, head_v_dim=1
    )
    gate = filled(g, 1, 8 * size, 1)
    return g.op(OpType.LinearAttention, table, filled(g, 1, 3, 8 * size), gate, gate, filled(g, 3, 1, 2))


def aligned_regions(g, size):
    table = s.RoiParameters(pooled_width=2, pooled_height=2, spatial_scale=1.0, sampling_ratio=size)
    return g.op(OpType.ROIAlign, table, filled(g, 1, 1, 4, 4), filled(g, 1, 5))


ITERATIVE = {
    "Det": lambda g, size: g.op(OpType.Det, None, filled(g, size, size)),
    "Svd": lambda g, size: g.op(OpType.Svd, None, filled(g, size, size), outputs=3)[0],
    "LinearAttention": delta_rule,
    "ROIAlign": aligned_regions,
}


@pytest.mark.parametrize("op", ITERATIVE)
def test_the_work_of_loading_does_not_grow_with_the_steps_of_an_op(op):
    small, large = Graph(), Graph()
    files = small.file(ITERATIVE[op](small, 128)), large.file(ITERATIVE[op](large, 512))
    assert calls_to_load(files[1]) < 1.1 * calls_to_load(files[0])


@pytest.mark.parametrize("bounds", [(-1e9, 1e9), (0, 7e4), (-3.4e38, 2), (-1e5, -1), (1e5, 1e6)])
def test_clamp_bounds_beyond_float16(bounds):
    g = Graph()
    common = s.Convolution2DCommon(output_count=1, input_count=1)
    table = s.Convolution2D(common=common, weight=np.ones(1), bias=np.zeros(1))
    y = g.op(OpType.Convolution, table, g.input("x", (1, 1, 1, 4), "NC4HW4"))
    data = g.file(g.op(OpType.ReLU6, s.Relu6(min_value=bounds[0], max_value=bounds[1]), y))
    x = torch.tensor([-6e4, -0.5, 3, 6e4]).view(1, 1, 1, 4)
    (expected,) = map(torch.from_numpy, oracle.run(data, {"x": x}).values())
    model = mnn_torch.load(data)
    assert torch.equal(model(x), expected)
    with torch.autocast("cpu", torch.float16):
        assert torch.equal(model(x), expected.clamp(-65504, 65504).half())
    assert torch.equal(model.half()(x.half()), expected.clamp(-65504, 65504).half())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_fill_beyond_the_types_range_stops_at_its_largest_number(dtype):
    g, lowest = Graph(), torch.finfo(torch.float32).min
    x = g.input("x", (1, 1, 1, 1), "NHWC")
    padded = g.op(OpType.Padding, None, x, g.const([[0, 0], [0, 0], [1, 0], [0, 0]]), g.const([lowest]))
    box = g.const([[0.0, 0, 1, 2]]), g.const([0]), g.const([1, 2])
    cropped = g.op(OpType.CropAndResize, s.CropAndResize(extrapolation_value=lowest), padded, *box)
    outputs = mnn_torch.load(g.file(padded, cropped), dtype=dtype)(torch.ones(1, 1, 1, 1, dtype=dtype))
    least = torch.finfo(dtype).min
    assert [y.flatten().tolist() for y in outputs] == [[least, 1], [least, least]]
