"""Published int8 models, layer by layer and on a photo."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import mnn_torch
from mnn_torch.format import read, write
from mnn_torch.format.schema import Op, OpType
from mnn_torch.ops.quantized.convolution import Int8Conv2d
from tests.importer.quantized.records import cast
from tests.support import corpus, oracle
from tests.support.checks import assert_matches


@pytest.mark.slow
@corpus.each_model("int8")
def test_every_layer_is_within_one_step_given_mnns_input(name):
    model, net = mnn_torch.load(corpus.path(name)), read(corpus.path(name).read_bytes())
    layers = {key: layer for key, layer in model.named_modules() if isinstance(layer, Int8Conv2d)}
    assert len(layers) == sum("Conv" in op.type.name.replace("Convert", "") for op in net.oplists)
    tensors = {}
    for key, layer in layers.items():
        (index,) = net.oplists[model.origins[f"{key}.weight"].op].output_indexes
        if layer.form == "integer_bias":  # MNN's Python binding cannot read int8.
            net.tensor_name = [*net.tensor_name, f"{key} as floats"]
            ends = {"input_indexes": (index,), "output_indexes": (len(net.tensor_name) - 1,)}
            net.oplists = [*net.oplists, Op(type=OpType.Int8ToFloat, main=cast(1.0), **ends)]
            index = -1
        tensors[layer] = net.tensor_name[index]
    expected, steps = oracle.run(write(net), corpus.inputs(name), list(tensors.values())), []

    def swap_in_mnns_output(layer, inputs, output):
        wanted = torch.tensor(expected[tensors[layer]])
        steps.append(round(float((output - wanted).abs().max()) / layer.output_grid.scale))
        return wanted

    for layer in layers.values():
        layer.register_forward_hook(swap_in_mnns_output)
    with torch.no_grad():
        model(*map(torch.tensor, corpus.inputs(name).values()))
    assert len(steps) == len(layers)
    assert max(steps) <= 1


def best_face(name, image):
    with torch.no_grad():
        outputs = mnn_torch.load(corpus.path(name)).run({"input": image})
    score, anchor = outputs["scores"][0, :, 1].max(0)
    return float(score), decoded(outputs["boxes"][0])[anchor]


def decoded(offsets):
    """UltraFace's boxes at 320x240, as corners in shares of the image."""
    sides = {8: (10, 16, 24), 16: (32, 48), 32: (64, 96), 64: (128, 192, 256)}
    anchors = torch.tensor(
        [
            ((x + 0.5) * stride / 320, (y + 0.5) * stride / 240, side / 320, side / 240)
            for stride in sides
            for y, x in np.ndindex(-(-240 // stride), 320 // stride)
            for side in sides[stride]
        ]
    ).clamp(0, 1)
    centre = anchors[:, :2] + 0.1 * offsets[:, :2] * anchors[:, 2:]
    size = anchors[:, 2:] * (0.2 * offsets[:, 2:]).exp()
    return torch.cat([centre - size / 2, centre + size / 2], 1)


@corpus.needs_corpus
def test_model_that_mnn_refuses_finds_the_face_of_its_float_twin():
    from skimage.data import astronaut

    photo = torch.tensor(astronaut()[:384]).permute(2, 0, 1)[None].float()
    image = (F.interpolate(photo, (240, 320), mode="area") - 127) / 128
    (score, box), (twin_score, twin) = (
        best_face(f"ultraface-rfb320{end}", image) for end in ("-int8-kl", "")
    )
    assert min(score, twin_score) > 0.99
    overlap = (torch.minimum(box, twin)[2:] - torch.maximum(box, twin)[:2]).clamp(min=0).prod()
    union = (box[2:] - box[:2]).prod() + (twin[2:] - twin[:2]).prod() - overlap
    assert overlap / union > 0.9


@pytest.mark.slow
@corpus.each_model(where=lambda entry: entry["name"] == "ultraface-slim320-int8-admm")
def test_onnx_runtimes_own_fusions_change_no_rounding(name, tmp_path):
    import onnxruntime

    model = mnn_torch.load(corpus.path(name))
    mnn_torch.export_onnx(model, tmp_path / "m.onnx", free_batch=False, tolerance=1e-5)
    actual = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, corpus.inputs(name))
    assert_matches(actual, corpus.mnn_outputs(name), 1e-5)
