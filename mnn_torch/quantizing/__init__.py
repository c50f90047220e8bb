"""Quantising a model to calibration data."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal

import torch
from rich.console import Console
from rich.progress import Progress
from torch import nn

from ..checking.metrics import rounds_activations
from ..checking.precision import full_precision
from ..checking.signature import unwrapped
from ..format import MNNError, write
from ..format.errors import printable
from ..format.schema import Usage
from ..model.module import Model
from ..model.provenance import Options
from . import budget, data
from .budget import FLOAT
from .network import Network, Site, imported, records_of
from .quantizer import Quantizer, Result, Settings, Stage
from .results import QuantizedLayer, QuantizeReport
from .training import keep_rounded, learn_scales
from .variations import variations_of

__all__ = ["QuantizeReport", "QuantizedLayer", "keep_rounded", "learn_scales", "quantize", "report"]

_ATTEMPTS = 5
_FEWEST, _USUAL, _MOST = 8, 32, 1024
_USUAL_BYTES, _MOST_BYTES = 2**25, 2**29


def quantize(
    model: nn.Module,
    calibration: Iterable[Any],
    *,
    weights: int = 8,
    activations: Literal[8] | None = 8,
    block: int | None = None,
    layers: Mapping[str, int | None] | None = None,
    max_size: int | None = None,
    max_error: float | None = None,
    samples: int | None = None,
    winograd: bool = True,
    progress: bool = True,
) -> Model:
    """A quantised copy of a model, which computes what MNN will and which ``save`` writes as it is.

    Args:
        model: An imported model, or any module that ``save`` takes. It is left alone.
        calibration: A DataLoader or any iterable of batches: tensors, or tuples or dicts of them. What
            follows the model's inputs in a tuple, such as labels, is ignored.
        weights: The bits of each weight, from 2 to 8.
        activations: 8 to compute in int8, which needs 8-bit weights, or None to compute in float.
        block: With float activations, a scale for every so many input channels, and not one for each filter.
        layers: Other bits for some layers, by name. None leaves a layer in float.
        max_size: Bytes that the file may take. What is spare widens the layers that gain most.
        max_error: Widen layers, as far as float, until the report's error is at most this.
        samples: How many samples to keep, chosen at random. By default 32, or more of small ones.
        winograd: Whether int8 layers of 3x3 may use Winograd's method, where it gains more than it loses.
        progress: Whether to show progress on standard error.

    Raises:
        InputError: The data is empty, not finite or of the wrong shape.
        MNNError: The model cannot be quantised, or not to that size or error.
    """
    _check_settings(weights, activations, block, layers or {}, max_size, max_error, samples)
    settings = Settings(weights, activations is not None, block, winograd and max_size is None)
    with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(devices=[]), full_precision():
        first, batches = data.peek(calibration)
        original, network = _as_float(model, first, settings)
        bits, pinned = _widths(original, network, weights, layers or {})
        stream = data.samples_of(original, batches)
        sample_bytes = network.live_bytes(first := next(stream))
        usual = min(max(_USUAL_BYTES // sample_bytes, _USUAL), _MOST)
        limit = samples or min(usual, max(_MOST_BYTES // sample_bytes, _FEWEST))
        with _stages(progress) as stage:
            kept, given = data.keep(_counted(itertools.chain([first], stream), stage("Reading", 0)), limit)
            fitted, held_out = data.set_aside(kept)
            chunks = data.in_chunks(network.program, fitted, sample_bytes)
            # In int8 they would widen every grid, which costs as much on usual inputs as it gains on others.
            variations = [] if settings.int8 else variations_of(network, chunks, sample_bytes)
            shared = settings, chunks, variations, held_out or fitted, stage
            quantizer = Quantizer(original, network, *shared)
            quantizer.prepare(bits, len(fitted))
            if net := quantizer.with_border_scales(bits):
                source = original.source
                original = imported(net, source.name, source.options, original._anchor.device)
                quantizer = Quantizer(original, Network(net, original), *shared)
                bits, pinned = _widths(original, quantizer.network, weights, layers or {})
                quantizer.prepare(bits, len(fitted))
            result = _meet(quantizer, quantizer.attempt(bits), pinned, max_size, max_error)
        sizes = result.size, len(write(network.net))
        counts = given, len(fitted), len(held_out)
        keep_rounded(result.model)
        vars(result.model)["_report"] = QuantizeReport(
            *sizes, result.errors, tuple(result.layers.values()), *counts
        )
        return result.model


def report(model: nn.Module) -> QuantizeReport:
    """The size, the error and the most damaged layers of a model, as :func:`quantize` returned it."""
    if not isinstance(found := getattr(model, "_report", None), QuantizeReport):
        raise TypeError("only a model that mnn_torch.quantize returned has a report")
    return found


def _check_settings(
    weights: int,
    activations: int | None,
    block: int | None,
    layers: Mapping[str, int | None],
    max_size: int | None,
    max_error: float | None,
    samples: int | None,
) -> None:
    widths = [weights, *(bits for bits in layers.values() if bits is not None)]
    if wrong := [bits for bits in widths if not isinstance(bits, int) or not 2 <= bits <= 8]:
        raise ValueError(f"weights take 2 to 8 bits, got {wrong[0]!r}")
    if activations not in (8, None):
        raise ValueError(f"activations must be 8 or None, got {activations!r}")
    if activations and (min(widths) < 8 or block is not None):
        raise ValueError(
            "MNN computes in int8 only with 8-bit weights and one scale for each filter; "
            "for fewer bits or for blocks, pass activations=None"
        )
    if block is not None and (block < 1 or block % 16):
        raise ValueError(f"block must be a multiple of 16, as MNN's kernels need, got {block}")
    for name, value in (("max_size", max_size), ("max_error", max_error), ("samples", samples)):
        if value is not None and not value > 0:
            raise ValueError(f"{name} must be positive, got {value}")


def _as_float(module: nn.Module, batch: Any, settings: Settings) -> tuple[Model, Network]:
    """A private float32 copy of any module, on its device."""
    module = unwrapped(module)
    source = module.source if isinstance(module, Model) else None
    net = records_of(module, None if source else data.example_for(module, batch))
    if settings.int8 and net.usage == Usage.INFERENCE_STATIC:
        raise MNNError("a static model cannot compute in int8; quantise the model that it was made from")
    options = source.options._replace(outputs=None, random_weights=False) if source else Options()
    device = next((x.device for x in (*module.parameters(), *module.buffers())), torch.device("cpu"))
    model = imported(net, source.name if source else type(module).__name__, options, device)
    if rounds_activations(model):
        raise MNNError("the model already computes in int8; quantise the float model that it came from")
    network = Network(net, model)
    if not network.sites:
        raise MNNError("the model has no convolution or linear layer to quantise")
    return model, network


def _widths(
    model: Model, network: Network, default: int, layers: Mapping[str, int | None]
) -> tuple[dict[Site, int], set[Site]]:
    """The bits of every layer, and the layers that were given theirs."""
    in_file = {network.net.oplists[site.position].name or site.name: site for site in network.sites}
    sites = {site.name: site for site in network.sites} | in_file
    if unknown := [name for name in layers if name not in sites]:
        known = ", ".join(printable(name) for name in list(in_file)[:5])
        raise ValueError(
            f"no convolution or linear layer is named '{printable(unknown[0])}'; they begin {known}"
        )
    # Fixed filters, such as a Fourier basis, stay exact unless they are named.
    fixed = {origin.op for origin in model.source.fixed or () if not origin.graph}
    own = {site: FLOAT for site in network.sites if site.position in fixed}
    own |= {sites[name]: bits or FLOAT for name, bits in layers.items()}
    return dict.fromkeys(network.sites, default) | own, set(own)


def _meet(
    quantizer: Quantizer, first: Result, pinned: set[Site], max_size: int | None, max_error: float | None
) -> Result:
    """The result that meets the limits, given the one with no layer widened."""
    if max_size is not None and first.size > max_size:
        raise MNNError(
            f"the file takes at least {first.size:,} bytes with these bits, but max_size={max_size:,}"
        )
    steps = budget.upgrades(first.bits, {site: x.error**2 for site, x in first.layers.items()}, pinned)
    result, share = first, 1.0
    for attempt in range(_ATTEMPTS if max_error else 0):
        if max_error and result.error > max_error:
            share *= 0.8 * (max_error / result.error) ** 2 if attempt < _ATTEMPTS - 1 else 0
            result = quantizer.attempt(budget.within_error(first.bits, steps, share))
    if max_size is not None and (not max_error or result.size > max_size):
        spare = max_size - first.size
        while (bits := budget.within_size(first.bits, steps, spare)) != first.bits:
            if (result := quantizer.attempt(bits)).size <= max_size:
                break
            spare -= 2 * (result.size - max_size) + spare // 50
        else:
            result = first
    if max_error and result.error > max_error:
        raise MNNError(
            f"max_error={max_error:g} was not reached: it is {result.error:.3g} at {result.size:,} bytes"
        )
    return result


def _counted(items: Iterable[Any], advance: Callable[[], None]) -> Iterator[Any]:
    for item in items:
        yield item
        advance()


@contextlib.contextmanager
def _stages(shown: bool) -> Iterator[Stage]:
    with Progress(console=Console(stderr=True), disable=not shown) as bars:

        def stage(name: str, steps: int) -> Callable[[], None]:
            for task in bars.tasks:  # Reading has no known length until it ends.
                bars.update(task.id, total=task.completed)
            started = bars.add_task(name, total=steps or None)
            return lambda: bars.advance(started)

        yield stage
