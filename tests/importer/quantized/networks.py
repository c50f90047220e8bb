"""Small networks, quantised by MNN's own tools."""

import json
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from mnn_torch.runtime import MNNProcess, jobs
from tests.support import oracle


class Network(nn.Module):
    """One of most things that run in int8."""

    def __init__(self, width=16):
        super().__init__()
        self.stem = nn.Conv2d(3, width, 3, 2, 1)
        self.depthwise = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.pointwise = nn.Conv2d(width, width, 1)
        self.prelu = nn.PReLU(10)
        nn.init.uniform_(self.prelu.weight, 0.1, 0.5)
        self.gate = nn.Conv2d(width, width, 1)
        self.mix = nn.Conv2d(2 * width, width, 3, padding=1)
        self.head = nn.Linear(width, 10)

    def forward(self, x):
        x = F.relu(self.stem(x))
        x = x + self.pointwise(F.relu6(self.depthwise(x)))
        x = x * torch.sigmoid(self.gate(F.adaptive_avg_pool2d(x, 1)))
        coarse = F.interpolate(F.avg_pool2d(x, 2), scale_factor=2.0, mode="bilinear")
        features = F.relu(self.mix(torch.cat([x, coarse], 1)))
        return features, self.prelu(self.head(F.adaptive_avg_pool2d(features, 1).flatten(1))).softmax(1)


def seeded(kind, *args):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = kind(*args).eval()
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.weight.data *= 2.5  # Or the signal fades from layer to layer.
    return network


def images(count, size, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, (count, 3, size, size)).astype(np.float32)


def quantize(network, folder, size, method, samples=None, **settings):
    """The path of ``network`` after MNN's converter and its offline quantiser."""
    from PIL import Image

    folder = Path(folder)
    source = oracle.convert_torch(network, {"x": torch.zeros(1, 3, size, size)}, folder / "float.mnn")
    (folder / "images").mkdir()
    for i, image in enumerate(images(8, size, seed=1) if samples is None else samples):
        Image.fromarray(((image + 1) * 127.5).astype(np.uint8).transpose(1, 2, 0)).save(
            folder / f"images/{i}.png"
        )
    config = {"format": "RGB", "mean": [127.5] * 3, "normal": [1 / 127.5] * 3, "width": size, "height": size}
    config |= {"path": f"{folder}/images/", "feature_quantize_method": method, "batch_size": 1}
    (folder / "config.json").write_text(json.dumps(config | settings))
    with MNNProcess(timeout=120) as process:
        process.call(jobs.quantize, *map(str, (source, folder / "int8.mnn", folder / "config.json")))
    return folder / "int8.mnn"


def through_qdq(network, folder, size):
    """The path of ``network`` after ONNX Runtime's static quantiser and MNN's converter."""
    from onnxruntime.quantization import CalibrationDataReader, QuantFormat, quantize_static

    samples = iter(images(8, size, seed=1))

    class Samples(CalibrationDataReader):
        def get_next(self):
            return next(({"x": image[None]} for image in samples), None)

    folder = Path(folder)
    # The converter takes a quantised tensor of known shape for a weight, and transposes it.
    free = {"dynamic_axes": {"x": {2: "height", 3: "width"}}}
    source = oracle.convert_torch(network, {"x": torch.zeros(1, 3, size, size)}, folder / "float.mnn", **free)
    options = {"quant_format": QuantFormat.QDQ, "per_channel": True}
    quantize_static(source.with_suffix(".onnx"), folder / "qdq.onnx", Samples(), **options)
    return oracle.convert(folder / "qdq.onnx", folder / "int8.mnn")


class Residual(nn.Module):
    """What MNN's converter can take from ONNX's QDQ form."""

    def __init__(self, width=16):
        super().__init__()
        self.stem = nn.Conv2d(3, width, 3, 2, 1)
        self.depthwise = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.pointwise = nn.Conv2d(width, width, 1)
        self.mix = nn.Conv2d(2 * width, width, 3, padding=1)

    def forward(self, x):
        x = F.relu(self.stem(x))
        y = x + self.pointwise(F.relu(self.depthwise(x)))
        return self.mix(F.avg_pool2d(torch.cat([x, y], 1), 2))
