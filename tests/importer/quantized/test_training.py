"""Gradients through the roundings, casts of the model, and writing layers back."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mnn_torch
from mnn_torch.format import read, write
from mnn_torch.format.schema import OpType
from mnn_torch.importer.quantized.store import is_int8_layer, store_int8_layer
from mnn_torch.ops.quantized.convolution import Int8Conv2d
from mnn_torch.ops.quantized.rounding import QuantizedConstant
from tests.cases.quantized import annotated, int8, uint8
from tests.importer.quantized.records import cast, common, float_bias, integer_bias
from tests.support import oracle
from tests.support.checks import as_tuple, assert_matches

ROWS = {str(case): case for family in (annotated, int8, uint8) for case in family.CASES}
LAYERS = [
    "Convolution-annotated-NC4HW4",
    "ConvInt8-annotated-NC4HW4",
    "ConvolutionDepthwise-annotated-NC4HW4",
    "ConvInt8-NC4HW4",
    "ConvInt8-zero-points-NC4HW4",
    "DepthwiseConvInt8-zeros-NC4HW4",
    "DepthwiseConvInt8-real-units-NC4HW4",
]
WITHOUT_MNN = ["TfQuantizedConv2D-NHWC", "QuantizedDepthwiseConv2D-NHWC", "Int8ToFloat-stored-NCHW"]


def the_layer(model):
    (name,) = {key.rpartition(".")[0] for key in model.origins}
    return name, model.get_submodule(name)


def stored(case, model):
    """The row's file with the model's layer written into it."""
    net, (name, layer) = read(case.file), the_layer(model)
    index = model.origins[f"{name}.weight"].op
    assert is_int8_layer(net.oplists[index], layer, net.extra_tensor_describe)
    net.oplists = list(net.oplists)
    net.oplists[index] = store_int8_layer(net.oplists[index], layer)
    return write(net)


def gradients(output, *tensors):
    return torch.autograd.grad(output, tensors, torch.linspace(-1, 2, output.numel()).view_as(output))


@pytest.mark.parametrize("name", [name for name, case in ROWS.items() if case.is_differentiable])
def test_gradients_reach_inputs_and_weights(name):
    model, inputs = ROWS[name].model(), ROWS[name].inputs(requires_grad=True)
    output = as_tuple(model(*inputs))[0]
    with torch.no_grad():
        assert torch.equal(output, as_tuple(model(*inputs))[0])
    for gradient in gradients(output, *(x for x in inputs if x.requires_grad), *model.parameters()):
        assert gradient.isfinite().all()
        assert gradient.any() or "SIGN" in name


@pytest.mark.parametrize(("kind", "groups"), [(OpType.Convolution, 1), (OpType.ConvolutionDepthwise, 5)])
def test_gradients_are_those_of_torchs_fake_quantisation(kind, groups):
    grids = (0.006, 5), (0.005, -9)  # Narrow, so that both ends clip.
    case = annotated.row(kind, float_bias(common(5, 5, group=groups)), grids=grids)
    model, (x,) = case.model(), case.inputs(requires_grad=True)
    layer = the_layer(model)[1]
    y = torch.fake_quantize_per_tensor_affine(x, *grids[0], -127, 127)
    y = F.conv2d(y, layer.weight, layer.bias, padding=1, groups=groups)
    y = torch.fake_quantize_per_tensor_affine(y, *grids[1], -127, 127)
    expected = gradients(y, x, *layer.parameters())
    assert not expected[0].all()
    assert_matches(gradients(model(x), x, *layer.parameters()), expected, 1e-5)


def test_gradients_of_a_layer_on_codes():
    case = int8.layer(OpType.ConvInt8, integer_bias(common(5, 6), **int8.ZEROS), zeros=(7, -11))
    model, x = case.model(), (case.inputs()[0] / 2).requires_grad_()
    layer = the_layer(model)[1]
    steps = torch.fake_quantize_per_tensor_affine(x, 1 / 90, 7, -128, 127) * 90
    y = torch.fake_quantize_per_tensor_affine(
        F.conv2d(steps, layer.weight, layer.bias, padding=1), 1, -11, -128, 127
    )
    assert_matches(
        gradients(model(x), x, *layer.parameters()), gradients(y * 0.02, x, *layer.parameters()), 1e-5
    )


@pytest.mark.parametrize("name", LAYERS + WITHOUT_MNN)
def test_untouched_layer_is_stored_unchanged(name):
    case = ROWS[name]
    model = case.model()
    assert isinstance(the_layer(model)[1], Int8Conv2d | QuantizedConstant)
    before, after = (mnn_torch.load(file).state_dict() for file in (case.file, stored(case, model)))
    assert_matches(after, before, 0)


@pytest.mark.parametrize("name", LAYERS + WITHOUT_MNN)
def test_tuned_layer_is_stored_exactly(name):
    case = ROWS[name]
    model, inputs = case.model(), case.inputs()
    weight = the_layer(model)[1].weight
    target = (model(*inputs) * 0.9).detach()
    optimizer, losses = torch.optim.Adam(model.parameters(), weight.detach().abs().max().item() / 300), []
    for _ in range(10):
        optimizer.zero_grad()
        losses.append(F.mse_loss(model(*inputs), target))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]
    weight.data[0] *= 3  # Past the range of its scale.
    weight.data[1] = 0
    file = stored(case, model)
    assert len(file) < len(case.file) + 100
    assert_matches(mnn_torch.load(file)(*inputs), model(*inputs), 0)
    if name in LAYERS:
        assert_matches(model(*inputs), oracle.run(file, {"x0": inputs[0]}), 0)


@pytest.mark.parametrize("name", [*LAYERS[:2], *LAYERS[3:5], WITHOUT_MNN[0]])
def test_plain_layer_of_another_width_is_stored(name):
    case = ROWS[name]
    model, inputs = case.model(), case.inputs()
    key, old = the_layer(model)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        setattr(model, key, nn.Conv2d(5, 11, old.kernel_size, old.stride, old.padding))
    file, ours = stored(case, model), model(*inputs)
    assert ours.shape[-1 if case.layout == "NHWC" else 1] == 11
    theirs = oracle.run(file, {"x0": inputs[0]}) if name in LAYERS else mnn_torch.load(file)(*inputs)
    step = ours.unique().diff().min().item()
    np.testing.assert_allclose(as_tuple(theirs)[0].tolist(), ours.detach(), rtol=0, atol=1.01 * step)


def test_linear_is_stored_as_a_pointwise_convolution():
    case = annotated.row(OpType.Convolution, float_bias(common(5, 6, 1)))
    net, linear, (x,) = read(case.file), nn.Linear(5, 3), case.inputs()
    net.oplists = [net.oplists[0], store_int8_layer(net.oplists[1], linear)]
    (actual,) = oracle.run(write(net), {"x0": x}).values()
    expected = linear(x.movedim(1, 3)).movedim(3, 1).detach().clamp(-2, 2)
    np.testing.assert_allclose(actual.clip(-2, 2), expected, rtol=0, atol=1.5 * annotated.B[0])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("name", [LAYERS[0], LAYERS[3], "FloatToInt8-NC4HW4"])
def test_casts_keep_the_scales_and_the_integers(name, dtype):
    model, cast_model = ROWS[name].model(), ROWS[name].model().to(dtype)
    for old, new in zip(model.children(), cast_model.children(), strict=True):
        assert_matches(list(new.buffers()), list(old.buffers()), 0)
        assert not isinstance(old, Int8Conv2d) or torch.equal(old.integers().weight, new.integers().weight)
    assert cast_model(*ROWS[name].inputs(dtype)).dtype == dtype


def test_autocast_changes_nothing():
    case = ROWS[LAYERS[0]]
    with torch.autocast("cpu", torch.bfloat16):
        assert_matches(case.model()(*case.inputs()), case.expected(), 0)


def test_integer_outputs_keep_their_type():
    case = ROWS["ConvInt8-NC4HW4"]
    codes = mnn_torch.load(case.file, outputs=["layer"])(*case.inputs())
    assert codes.dtype == torch.int8
    assert_matches(codes * 0.02, case.expected(), 0)


GOOD = integer_bias(common(5, 6))


def corrupt(**fields):
    return int8.layer(OpType.ConvInt8, replace(GOOD, symmetric_quan=replace(GOOD.symmetric_quan, **fields)))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (corrupt(bias=np.zeros(2, np.int32)), "as many biases"),
        (corrupt(scale=np.ones(4, np.float32)), "scales"),
        (corrupt(weight=np.ones(0, np.int8)), "no integer weights"),
        (corrupt(clamp_min=9, clamp_max=-9), "cannot span"),
        (int8.row(OpType.FloatToInt8, cast(1.0, 2.0)), "2 scales or zero points for 5 channels"),
        (int8.row(OpType.FloatToInt8, cast()), "no scales"),
        (int8.row(OpType.ConvInt8, GOOD), "expected an input of integers"),
        (annotated.row(*annotated.CONV, grids=((np.nan, 0), (1, 0))), "cannot be the scale"),
    ],
)
def test_corrupt_record_is_refused(case, message):
    with pytest.raises(mnn_torch.MNNError, match=message):
        case.model()
