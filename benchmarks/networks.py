"""Networks for the benchmarks, in plain torch with seeded random weights, and their ``.mnn`` files."""

import torch
from torch import nn

from benchmarks.cache import convert_once


def conv_bn(inputs, outputs, kernel, stride=1, groups=1):
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    nn.init.kaiming_normal_(conv.weight, nonlinearity="linear")
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride=1):
        super().__init__()
        self.body = nn.Sequential(
            conv_bn(inputs, width, 1),
            nn.ReLU(),
            conv_bn(width, width, 3, stride),
            nn.ReLU(),
            conv_bn(width, 4 * width, 1),
        )
        self.shortcut = nn.Identity() if inputs == 4 * width else conv_bn(inputs, 4 * width, 1, stride)

    def forward(self, x):
        return torch.relu(self.body(x) + self.shortcut(x))


def resnet(depths, stem):
    """A classifier with so many blocks in each stage, and so many channels in its first layer."""
    layers, channels = [conv_bn(3, stem, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], stem
    for stage, blocks in enumerate(depths):
        width = stem * 2**stage
        for block in range(blocks):
            layers.append(Bottleneck(channels, width, 2 if stage and not block else 1))
            channels = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))


def resnet50():
    """ResNet-50 for (N, 3, 224, 224): 25.5 million weights, 100 MB."""
    return resnet((3, 4, 6, 3), 64)


def thin_resnet(blocks):
    """Any number of tiny blocks for (N, 8, H, W), so that the ops count and the weights do not."""
    return nn.Sequential(*(Bottleneck(8, 2) for _ in range(blocks)))


def converted(name, build, shape):
    """The path of ``build()`` as MNN's converter writes it, with the input "x". It is made once."""
    example = torch.rand(shape)
    torch.manual_seed(0)
    return convert_once(name, build, {"x": example})
