"""One pass over the data, forwards and backwards, to learn what values occur and how much each matters.

The backward pass starts from random numbers. So the square of a gradient is, on average, how much a small
error in that place adds to the square of the outputs' relative error.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ..format.errors import printable
from ..model.inputs import InputError
from ..ops.convolution import as_pixels
from .coupling import MOST_CHANNELS, Coupling
from .data import Sample
from .network import Network, Run, Site

_KEPT_VALUES = 2**17
_FEW_VALUES = 2000
_VARIED, _TOUCHIEST = 0.25, 2
"""A variation's weight, and the most that errors count in it before that. A usual sample has 1 for both."""


@dataclass
class Values:
    """What one tensor held. Each tensor here is on the CPU, with a row for each channel."""

    lows: Tensor
    highs: Tensor
    """A column for each chunk of the data."""
    harm: Tensor
    """The squared error that noise of variance 1 would cause, where the tensor is not zero."""
    values: Tensor
    """A random part of them."""
    harms: Tensor
    """For each of ``values``, its squared gradient."""
    unrectified: Tensor
    """For each of ``values``, what it was before a ReLU, if it comes from one."""
    share: float
    """Of all values, in ``values``."""

    def scaled(self, factors: Tensor) -> "Values":
        f = factors[:, None]
        kept = self.values * f, self.harms / f**2, self.unrectified * f
        return Values(self.lows * f, self.highs * f, self.harm / factors**2, *kept, self.share)

    def likely(self, deviations: float) -> Tensor:
        """For each channel, a low and a high value that more data would show, if it has had few so far.

        After a ReLU, such a channel may never yet have been positive.
        """
        if not 1 < self.values.shape[1] / self.share < _FEW_VALUES:
            return self.values[:, :0]
        spread, centre = torch.std_mean(self.unrectified, 1, correction=0, keepdim=True)
        ends = centre + spread * spread.new_tensor([-deviations, deviations])
        return ends.clamp(min=0) if self.lows.min() >= 0 else ends


@dataclass
class Use:
    """How a layer was used."""

    harm: Tensor
    """For each output channel, the squared error that noise of variance 1 would cause."""
    energy: Tensor
    """For each input channel, the variance."""
    peaks: Tensor
    """For each output channel, the largest value."""
    rows: list[Tensor] = field(default_factory=list)
    """For each chunk, the output pixels that the layer is fitted to."""
    weights: list[Tensor] = field(default_factory=list)
    """How much each of those matters, by group."""
    shares: list[float] = field(default_factory=list)
    """How much each chunk counts. Its ``weights`` allow for that."""
    coupling: Coupling | None = None
    """Of a layer whose filters all read the same inputs, unless it is very wide."""


def survey(
    network: Network,
    chunks: Sequence[Sample],
    variations: Sequence[Sample],
    axes: Mapping[fx.Node, int],
    advance: Callable[[], None],
) -> tuple[dict[fx.Node, Values], dict[Site, Use]]:
    """The values of each node in ``axes``, which gives its channel axis, and the use of each layer."""
    random, count = torch.Generator().manual_seed(0), len(chunks)
    wanted = {*axes, *(x for site in network.sites for x in (site.node, site.node.all_input_nodes[0]))}
    inner = {node: _before_relu(node) for node in axes}
    wanted.update(inner.values())
    norms = _norms(network, chunks[:8], count + _VARIED * len(variations))
    parts: dict[fx.Node, list[Values]] = {node: [] for node in axes}
    uses: dict[Site, Use] = {}
    usual = 0.0
    for index, chunk in enumerate([*chunks, *variations]):
        values, gradients = _differentiate(network, chunk, wanted, norms, random)
        touchiness = sum(float((gradients[x.node] * values[x.node]).square().sum()) for x in network.sites)
        if index < count:
            usual += touchiness / count
        else:
            weight = _VARIED * min(1, _TOUCHIEST * usual / touchiness if touchiness and usual else 1)
            gradients = {node: gradient * weight**0.5 for node, gradient in gradients.items()}
        for node, axis in axes.items():
            x, gradient = (_by_channel(item[node], axis) for item in (values, gradients))
            if x.numel():
                before = _by_channel(values[inner[node]].reshape(values[node].shape), axis)
                parts[node].append(_observe(x, gradient, before, _KEPT_VALUES // count, random))
        for site in network.sites:
            sides = values[site.node.all_input_nodes[0]], values[site.node], gradients[site.node]
            x, y, gradient = (_by_channel(item, site.channel_axis) for item in sides)
            uses[site] = _use(site, uses.get(site), x, y, gradient, count, random)
            uses[site].shares.append(1 if index < count else _VARIED)
        advance()
    return {node: _merged(found) for node, found in parts.items() if found}, uses


def _before_relu(node: fx.Node) -> fx.Node:
    inner = node.all_input_nodes[0] if node.target is as_pixels else node
    return inner.all_input_nodes[0] if inner.target in (torch.relu, F.hardtanh) else node


def _norms(network: Network, chunks: Sequence[Sample], count: float) -> list[float]:
    """Estimates of each output's L2 norm over ``count`` chunks."""
    runs = [
        [float(y.float().nan_to_num(0, 0, 0).square().sum()) for y in network.program(*x)] for x in chunks
    ]
    return [(sum(squares) * count / len(chunks)) ** 0.5 or 1.0 for squares in zip(*runs, strict=True)]


def _differentiate(
    network: Network, chunk: Sample, wanted: set[fx.Node], norms: Iterable[float], random: torch.Generator
) -> tuple[dict[fx.Node, Tensor], dict[fx.Node, Tensor]]:
    values: dict[fx.Node, Tensor] = {}

    def watch(node: fx.Node, x: Any) -> Any:
        if node in wanted:
            x = values[node] = x if x.requires_grad else x.detach().requires_grad_()
        return x

    with torch.enable_grad():
        outputs = zip(Run(network.program, chunk).watched(watch), norms, strict=True)
        starts = {y: torch.randn(y.shape, generator=random, device="cpu").to(y) / n for y, n in outputs}
        starts = {y: start for y, start in starts.items() if y.requires_grad}
        found = (
            torch.autograd.grad(list(starts), list(values.values()), list(starts.values()), allow_unused=True)
            if starts
            else [None] * len(values)
        )
    gradients = {
        node: torch.zeros_like(x) if gradient is None else gradient.nan_to_num(0, 0, 0)
        for (node, x), gradient in zip(values.items(), found, strict=True)
    }
    return {node: x.detach() for node, x in values.items()}, gradients


def _by_channel(x: Tensor, axis: int) -> Tensor:
    x = torch.atleast_1d(x).movedim(axis, 0)
    return x.reshape(len(x), x.shape[1:].numel())


def _some(count: int, limit: int, random: torch.Generator) -> Tensor:
    """At most ``limit`` of ``count`` positions, one from each equal stretch."""
    if count <= limit:
        return torch.arange(count, device="cpu")
    jitter = torch.rand(limit, generator=random, dtype=torch.float64, device="cpu")
    return ((torch.arange(limit, device="cpu") + jitter) * (count / limit)).long().clamp(max=count - 1)


def _observe(x: Tensor, gradient: Tensor, before: Tensor, limit: int, random: torch.Generator) -> Values:
    columns = _some(x.shape[1], max(limit // len(x), 1), random).to(x.device)
    harms = gradient.square().mul_(x.sign().abs_())  # Zero is on every grid.
    extremes = x.amin(1, keepdim=True), x.amax(1, keepdim=True)
    if not all(item.isfinite().all() for item in extremes):
        x = x.nan_to_num(0, 0, 0)  # Such as a mask, on its way to a softmax.
        extremes = x.amin(1, keepdim=True), x.amax(1, keepdim=True)
    found = *extremes, harms.sum(1), x[:, columns], harms[:, columns], before[:, columns].nan_to_num(0, 0, 0)
    return Values(*(item.cpu() for item in found), len(columns) / x.shape[1])  # type: ignore[call-arg,arg-type]


def _merged(parts: list[Values]) -> Values:
    if len({len(part.harm) for part in parts}) > 1:  # The axis has no fixed size, so it is one channel.
        parts = [
            Values(
                *(x.lows.amin(0, True), x.highs.amax(0, True), x.harm.sum(0, True)),
                *(x.values.reshape(1, -1), x.harms.reshape(1, -1), x.unrectified.reshape(1, -1)),
                x.share,
            )
            for x in parts
        ]
    names = "lows", "highs", "values", "harms", "unrectified"
    lows, highs, values, *rest = (torch.cat([getattr(part, name) for part in parts], 1) for name in names)
    share = values.shape[1] / sum(part.values.shape[1] / part.share for part in parts)
    return Values(
        lows, highs, torch.stack([part.harm for part in parts]).sum(0), values, rest[0], rest[1], share
    )


def _use(
    site: Site, use: Use | None, x: Tensor, y: Tensor, gradient: Tensor, chunks: int, random: torch.Generator
) -> Use:
    if use is None:
        use = Use(*(torch.zeros(len(item), device="cpu") for item in (y, x, y)))  # type: ignore[arg-type]
        use.coupling = Coupling(len(y)) if site.groups == 1 and len(y) <= MOST_CHANNELS else None
    (groups, _, depth), harms = site.matrix.shape, gradient.square()
    # Enough rows to pin down each weight, within a budget of work.
    limit = max(min(max(24 * depth, 8192), 2**23 // (groups * depth)), 2048, 8 * depth)
    rows = _some(y.shape[1], -(-limit // chunks), random)
    picked = rows.to(y.device)
    use.rows.append(rows)
    sizes = y[:, picked].square().mean(1, keepdim=True)
    use.weights.append((harms[:, picked] * sizes).unflatten(0, (groups, -1)).sum(1).cpu())
    if y.numel():
        if not (peaks := y.amax(1).cpu()).isfinite().all():
            raise InputError(f"layer '{printable(site.name)}' gives NaN or infinity on the calibration data")
        use.harm += harms.sum(1).cpu()
        if use.coupling:
            use.coupling.add(gradient)
        use.peaks = use.peaks.maximum(peaks)
        some = x[:, _some(x.shape[1], 1024, random).to(x.device)]
        use.energy += (some.var(1, correction=0) + 0.1 * some.square().mean(1)).cpu() / chunks
    return use
