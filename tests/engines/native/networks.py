"""Seeded random networks with awkward sizes, written in torch."""

import random

import torch
import torch.nn.functional as F

CHANNELS = (1, 2, 3, 5, 8, 12, 16, 17, 24, 33, 48, 70)
ACTIVATIONS = (
    F.relu,
    F.relu6,
    F.silu,
    F.hardswish,
    F.gelu,
    torch.tanh,
    F.elu,
    F.leaky_relu,
    F.mish,
    torch.abs,
)


def _weight(*shape):
    return (
        torch.randn(shape) / max(shape[1:] and torch.Size(shape[1:]).numel(), 1) ** 0.5
        if shape[1:]
        else torch.randn(shape)
    )


def convolution(rng, x):
    channels = x.shape[1]
    groups = rng.choice([1, 1, channels, *(g for g in (2, 3, 4) if channels % g == 0)])
    outputs = groups * (rng.choice((1, 1, 2)) if groups == channels > 1 else rng.choice(CHANNELS))
    kernel = rng.choice([(1, 1), (3, 3), (3, 3), (rng.randint(1, 5), rng.randint(1, 5))])
    stride, dilation = ([rng.choice((1, 1, 1, 2, 3)) for _ in kernel] for _ in range(2))
    pads = [rng.randint(0, 2) for _ in range(4)]
    for i in 0, 1:
        pads[2 - 2 * i] += max((kernel[i] - 1) * dilation[i] + 1 - x.shape[2 + i], 0)
    weight, bias = _weight(outputs, channels // groups, *kernel), rng.choice([None, torch.randn(outputs)])
    even = rng.randint(0, 1)
    return lambda x: F.conv2d(F.pad(x, pads), weight, bias, stride, even, dilation, groups)


def wide(rng, x):
    weight = _weight(rng.choice((32, 40, 80)), x.shape[1], 3, 3)
    return lambda x: F.conv2d(x, weight, None, 1, 1)


def transposed(rng, x):
    groups = rng.choice([1, x.shape[1]])
    kernel, stride, dilation = ([rng.randint(1, high) for _ in range(2)] for high in (4, 3, 2))
    padding, extra = [rng.randint(0, (k - 1) // 2) for k in kernel], [rng.randrange(s) for s in stride]
    weight = _weight(x.shape[1], 1 if groups > 1 else rng.choice(CHANNELS), *kernel)
    bias = torch.randn(weight.shape[1] * groups)
    return lambda x: F.conv_transpose2d(x, weight, bias, stride, padding, extra, groups, dilation)


def along_rows(rng, x):
    weight, stride = _weight(rng.choice(CHANNELS), x.shape[1], rng.choice((1, 3, 5))), rng.randint(1, 2)
    return lambda x: F.conv1d(x.flatten(2), weight, None, stride, 2).unsqueeze(2)


def pooling(rng, x):
    kernel = [rng.randint(1, min(5, size + 1)) for size in x.shape[2:]]
    settings = kernel, rng.randint(1, 2), [k // 2 for k in kernel]
    ceil_mode, counts = rng.random() < 0.5, rng.random() < 0.5
    return rng.choice(
        [
            lambda x: F.max_pool2d(x, *settings, ceil_mode=ceil_mode),
            lambda x: F.avg_pool2d(x, *settings, ceil_mode, counts),
        ]
    )


def resizing(rng, x):
    mode = rng.choice(["nearest", "nearest-exact", "bilinear", "bicubic"])
    options = {} if "nearest" in mode else {"align_corners": rng.random() < 0.5}
    options |= rng.choice(
        [{"scale_factor": rng.choice((2, 1.5))}, {"size": [rng.randint(1, 20) for _ in range(2)]}]
    )
    return lambda x: F.interpolate(x, mode=mode, **options)


def activation(rng, x):
    return rng.choice(ACTIVATIONS)


def gate(rng, x):
    axes, reduce = (
        rng.choice([(2, 3), (1,), (3,), (1, 2, 3)]),
        rng.choice([torch.mean, torch.amax, torch.amin]),
    )
    return lambda x: x * reduce(x, axes, keepdim=True).sigmoid()


def norm(rng, x):
    axis, weight, groups = rng.randint(1, 3), torch.randn(x.shape[1]), 2 - x.shape[1] % 2
    options = [lambda x: x.softmax(axis), lambda x: x.log_softmax(axis), lambda x: F.prelu(x, weight)]
    if x[0].numel() > 16:
        options.append(lambda x: F.group_norm(x, groups, weight, weight, 0.1))
    options.append(lambda x: F.layer_norm(x.movedim(1, -1), weight.shape, weight, eps=0.1).movedim(-1, 1))
    return rng.choice(options)


def movement(rng, x):
    axis, order = rng.randint(1, 3), rng.sample([1, 2, 3], 3)
    places = torch.randint(x.shape[axis], (rng.randint(1, 20),))
    options = [
        lambda x: x.permute(0, *order),
        lambda x: x.flip(axis),
        lambda x: x.roll(1, axis),
        lambda x: x.index_select(axis, places),
        lambda x: x[:, x.shape[1] // 2 :, ::2],
        lambda x: x.reshape(len(x), x.shape[3], -1, x.shape[1]),
        lambda x: F.pad(x, (1, 2, 0, 1), "replicate"),
        lambda x: F.pixel_shuffle(x.repeat(1, 4, 1, 1), 2),
    ]
    return rng.choice(options)


def product(rng, x):
    weight = _weight(rng.choice(CHANNELS), x.shape[3])
    return rng.choice(
        [
            lambda x: F.linear(x, weight),
            lambda x: (x @ x.mT).tanh() @ x,
            lambda x: F.scaled_dot_product_attention(x, x, x),
        ]
    )


def branches(rng, x):
    weight, inner, axis = _weight(x.shape[1], x.shape[1], 1, 1), activation(rng, x), rng.randint(1, 3)
    other = lambda x: inner(F.conv2d(x, weight))  # noqa: E731
    return rng.choice(
        [
            lambda x: (x + other(x)).relu(),
            lambda x: inner(torch.cat([x, other(x), x], axis)),
            lambda x: torch.stack([x, other(x)], 2).flatten(1, 2),
            lambda x: torch.where(x > other(x), x, 0.5 * x),
        ]
    )


LAYERS = (
    *[convolution] * 4,
    wide,
    transposed,
    along_rows,
    pooling,
    resizing,
    activation,
    gate,
    norm,
    movement,
    movement,
    product,
    branches,
    branches,
)


def network(seed):
    """A function that returns the last tensor and an inner one, and an input for it."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    x = torch.randn(
        rng.choice((1, 1, 2)), rng.choice(CHANNELS), *(rng.choice((1, 2, 7, 13, 18)) for _ in range(2))
    )
    first = x = x.contiguous(memory_format=rng.choice([torch.contiguous_format, torch.channels_last]))
    layers = []
    while len(layers) < 5 and x.numel() < 100_000:
        layers.append(rng.choice(LAYERS)(rng, x))
        x = layers[-1](x)
    inner = rng.randrange(len(layers))

    def function(x):
        results = [x := layer(x) for layer in layers]
        return results[-1], results[inner]

    return function, first
