"""Small networks with the things that a quantiser can get wrong, and a way to run them in MNN."""

import torch
import torch.nn.functional as F
from torch import nn

from mnn_torch.support.internals import tree_leaves
from tests.support import oracle


def conv(inputs, outputs, size=1, **options):
    return nn.Conv2d(inputs, outputs, size, padding=size // 2, **options)


class Mobile(nn.Module):
    """Inverted residuals whose channels differ a thousandfold in size, as after folding batch norms."""

    def __init__(self):
        super().__init__()
        self.stem, self.expand = conv(3, 16, 3, stride=2), conv(16, 32)
        self.depthwise, self.project, self.head = conv(32, 32, 3, groups=32), conv(32, 16), conv(16, 6, 3)

    def unbalance(self):
        factors = torch.logspace(-1.5, 1.5, 32)
        self.depthwise.weight.data *= factors.view(-1, 1, 1, 1)
        self.depthwise.bias.data *= factors
        self.project.weight.data /= factors.view(1, -1, 1, 1)

    def forward(self, x):
        x = F.relu(self.stem(x))
        return self.head(x + self.project(F.relu(self.depthwise(F.relu(self.expand(x))))))


class Traps(nn.Module):
    """Each op here sits between two int8 layers, where MNN would pick a wrong kernel for it."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([conv(3, 8, 3), *(conv(8, 8) for _ in range(8)), conv(24, 8)])

    def forward(self, x):
        a, b, c, d, e, f, g, h, i, pyramid = self.layers
        x = F.max_pool2d(a(x), 2)
        x = torch.maximum(b(x), c(x))
        x = torch.minimum(d(x), e(x))
        y = f(x)
        x = g(F.relu(y + g(x)))
        x = h(torch.where(x > y, x, y))
        pooled = F.max_pool2d(x, 3, 1, 1)
        x = pyramid(torch.cat([x, pooled, F.max_pool2d(pooled, 3, 1, 1)], 1))
        return i(F.avg_pool2d(x, 2))


class Shuffled(nn.Module):
    """Channels that are split, joined, shuffled, padded, gated, capped and resized."""

    def __init__(self):
        super().__init__()
        self.stem, self.half_, self.capped = conv(3, 16, 3), conv(8, 8), conv(16, 8, bias=False)
        self.act, self.gate, self.coarse = nn.PReLU(8), conv(16, 16), conv(16, 8, 3, stride=2)
        self.mix, self.grouped, self.multiplied = (
            conv(16, 20),
            conv(20, 20, 3, groups=2),
            conv(20, 40, 3, groups=20),
        )
        self.up, self.head = nn.ConvTranspose2d(40, 8, 2, 2), conv(8, 5)

    def forward(self, x):
        left, right = F.relu(self.stem(x)).chunk(2, 1)
        x = torch.cat([left, self.act(self.half_(right))], 1)
        x = x.unflatten(1, (2, 8)).transpose(1, 2).flatten(1, 2)
        x = x * torch.sigmoid(self.gate(x.mean((2, 3), keepdim=True)))
        coarse = F.interpolate(F.silu(self.coarse(x)), scale_factor=2.0, mode="bilinear")
        y = self.mix(torch.cat([F.relu6(8 * self.capped(x)), coarse], 1))
        y = self.multiplied(self.grouped(F.relu(y + F.pad(x, (0, 0, 0, 0, 0, 4)))))
        return F.interpolate(self.head(self.up(y)), scale_factor=2.0, mode="bilinear")


class Sequence(nn.Module):
    """Linear layers over tokens, one of them used twice, with two outputs."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.twice = nn.Linear(12, 32), nn.LayerNorm(32), nn.Linear(32, 32)
        self.widen, self.narrow, self.head = nn.Linear(32, 64), nn.Linear(64, 32), nn.Linear(32, 7)

    def forward(self, x):
        x = self.twice(self.norm(self.embed(x.flatten(1, 2))))
        x = x + (x @ x.transpose(1, 2) / 32).softmax(-1) @ self.twice(x)
        x = x + self.narrow(F.relu(self.widen(x)))
        return x, self.head(x.mean(1)).softmax(-1)


def pictures(count, seed=0):
    """Smooth, as photos are, so that a layer's inputs are correlated."""
    random = torch.Generator().manual_seed(seed)
    coarse = F.interpolate(torch.randn(count, 3, 4, 4, generator=random), size=12, mode="bilinear")
    return coarse + 0.1 * torch.randn(count, 3, 12, 12, generator=random)


def in_mnn(path, model, samples):
    """Each output of the file over the samples, which run one at a time."""
    runs = [oracle.run(path, {model.input_specs[0].name: x}) for x in samples.split(1)]
    return [torch.cat([torch.from_numpy(run[spec.name]) for run in runs]) for spec in model.output_specs]


@torch.no_grad()
def in_torch(model, samples):
    return [
        torch.cat(parts) for parts in zip(*(tree_leaves(model(x)) for x in samples.split(1)), strict=True)
    ]


def distance(actual, expected):
    return max(float((a - b).norm() / b.norm()) for a, b in zip(actual, expected, strict=True))
