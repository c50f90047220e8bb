"""Models for the tests on a second device. None needs MNN or its converter."""

import functools

import torch

import mnn_torch
from mnn_torch.format import schema, write
from mnn_torch.format.builder import NetBuilder
from mnn_torch.format.schema import DataFormat, OpType
from tests.cases.case import floats
from tests.cases.convolution import table

_models = {}


def on(device, case):
    """The row's model and inputs. Importing takes longer than running, so each row is imported once."""
    if id(case) not in _models:
        _models[id(case)] = case.model()
    return _models[id(case)].to(device), [x.to(device) for x in case.inputs()]


@functools.cache
def classifier_file():
    """Convolutions "stem", "body" and "head", and a Scale, from (1, 3, 12, 10) to (1, 5, 1, 1)."""

    def convolution(name, x, inputs, outputs, **fields):
        p = table(inputs, outputs, **fields)
        p.weight = p.weight * (3 * outputs / p.weight.size) ** 0.5
        return b.add(OpType.Convolution, p, x, name=name)

    b = NetBuilder()
    x = convolution("stem", b.input("x", (1, 3, 12, 10), DataFormat.NC4HW4), 3, 16, relu=True)
    x = b.add(OpType.Scale, schema.Scale(channels=16, scale_data=floats(16), bias_data=floats(16, seed=1)), x)
    x = convolution("body", x, 16, 8, stride=(2, 2), relu6=True)
    x = b.add(OpType.Pooling, schema.Pool(is_global=True, type=schema.PoolType.AVEPOOL), x)
    return write(b.net([convolution("head", x, 8, 5, kernel=(1, 1))]))


def classifier(device=None):
    return mnn_torch.load(classifier_file(), device=device)


def images(count):
    return torch.tensor(floats(count, 3, 12, 10))
