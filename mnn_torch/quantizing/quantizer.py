"""The steps from a float network and its data to a quantised model."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from ..format import write
from ..format.encode import encode_codes, encode_conv, scales_per_filter
from ..format.schema import Net, Op, OpType
from ..format.weights import conv_weight
from ..graph.traits import Trait, has
from ..model.module import Model
from ..ops.quantized.convolution import Int8Conv2d
from ..saving.solver import Scheme
from ..support.internals import tree_leaves
from . import equalizing
from .borders import find_borders, with_border_scales
from .budget import FLOAT
from .channels import find_channels
from .data import Sample
from .fitting import Fit, fit_layers
from .network import Network, Site, has_weights, imported
from .placement import Group, Placement
from .ranges import Choice, choose_grid
from .results import QuantizedLayer
from .slopes import turn_steep_slopes
from .survey import survey
from .ties import tie_scales
from .winograd import choose_methods, with_methods

Stage = Callable[[str, int], Callable[[], None]]
"""Starts a named stage of some steps, and returns the function to call after each."""


class Settings(NamedTuple):
    bits: int
    """Of the layers that are given no width of their own."""
    int8: bool
    block: int | None
    winograd: bool


class Result(NamedTuple):
    model: Model
    bits: Mapping[Site, int]
    size: int
    errors: dict[str, float]
    layers: dict[Site, QuantizedLayer]

    @property
    def error(self) -> float:
        return max(self.errors.values())


class Quantizer:
    """Learns about the network once, and then quantises it to any choice of widths."""

    def __init__(
        self,
        model: Model,
        network: Network,
        settings: Settings,
        chunks: list[Sample],
        variations: list[Sample],
        tests: list[Sample],
        stage: Stage,
    ) -> None:
        self.model, self.network, self.settings, self.stage = model, network, settings, stage
        self.chunks, self.variations, self.tests = chunks, variations, tests

    def prepare(self, bits: Mapping[Site, int], samples: int) -> None:
        """Survey the data, and equalise the channels for these widths."""
        network, self.samples = self.network, samples
        if self.settings.int8:
            turn_steep_slopes(network, self.chunks[0])
        groups = (placement := self._placement(bits)).groups
        tensors = {tensor for group in groups for tensor in group.sources}
        # Others become sources when a layer beside them is left in float.
        joins = {op.output_indexes[0] for op in network.net.oplists if op.type == OpType.Concat}
        tensors |= joins.intersection(tensor for group in groups for tensor in group.tensors)
        tensors |= {self._op(site).output_indexes[0] for site in bits if self.settings.int8}
        watched = {node for tensor in tensors if (node := network.nodes.get(tensor))}
        borders = {end.node: end.axis for ends in find_borders(placement).values() for end in ends}
        watched.update(borders)
        channels = find_channels(network, self.chunks[0], watched, signed=False)
        axes = {
            node: borders.get(node, channels.watched.get(node, (0,))[0])
            for node in network.program.graph.nodes
            if node in watched
        }
        advance = self.stage("Surveying", len(self.chunks) + len(self.variations))
        self.values, self.uses = survey(network, self.chunks, self.variations, axes, advance)

        costs = [
            equalizing.grid_cost(nodes, self.values, channels) for nodes in map(self._nodes, groups) if nodes
        ]
        costs += [equalizing.weight_cost(x, self.uses[x], bits[x], channels) for x in bits if bits[x] < FLOAT]
        peaks = {x.node: self.uses[x].peaks for x in bits if self._op(x).main.common.relu6}
        for site in bits:
            if site.node in peaks and not self._in_int8(site, bits[site]):
                peaks[site.node] = torch.full_like(peaks[site.node], 6)  # It is left exactly as it is.
        factors = equalizing.choose_factors(costs, channels, peaks)
        if not network.keeps_outputs(lambda: equalizing.rescale(network, channels, factors), self.chunks[0]):
            return  # Some op only seemed to let factors through.
        for node, (_, labels) in channels.watched.items():
            if node in self.values and labels.shape == self.values[node].harm.shape:
                self.values[node] = self.values[node].scaled(factors[labels])
        for site, use in self.uses.items():
            use.harm /= factors[channels.writes[site.node]] ** 2

    def with_border_scales(self, bits: Mapping[Site, int]) -> Net | None:
        """Float records to start again from, if the survey shows that they would lose far less."""
        return with_border_scales(self._placement(bits), self.values)

    def attempt(self, bits: Mapping[Site, int]) -> Result:
        """The model with each layer at its width."""
        placement, schemes = (
            self._placement(bits),
            {x: self._scheme(x, bits[x]) for x in bits if bits[x] < FLOAT},
        )
        placement.groups = [group for group in placement.groups if self._nodes(group)]
        chosen = {
            group: choose_grid(
                [self.values[node] for node in self._nodes(group)],
                group.capped,
                all(map(self._is_rectified, self._nodes(group))),
            )
            for group in placement.groups
        }
        chosen = tie_scales(placement, self.values, chosen)
        net = self._with_plain_rounding(self.network.records())

        def finished(fits: Mapping[Site, Fit]) -> Net:
            ops = list(net.oplists)
            for site, scheme in schemes.items():
                p = ops[site.position].main
                if site in fits:
                    p = replace(encode_codes(p, fits[site].codes), bias=fits[site].bias)
                elif scheme.symmetric:
                    p = encode_conv(p, p.weight, 8, symmetric=True)
                ops[site.position] = replace(ops[site.position], main=p)
            grids = {group: choice.grid for group, choice in chosen.items()}
            return (
                placement.annotate(replace(net, oplists=ops), grids) if grids else replace(net, oplists=ops)
            )

        advance = self.stage("Fitting", len(self.network.sites))
        chunks = self.chunks + self.variations
        fits = fit_layers(self.network, self._import(finished({})), chunks, self.uses, schemes, advance)
        model = self._import(final := finished(fits))
        layers = self._describe(model, bits, fits, chosen)
        if self.settings.winograd:
            harm = sum(layer.error**2 for layer in layers.values())
            methods = choose_methods(self.network, model, self.chunks, self.uses, harm)
            for method in methods:
                error = (layers[method.site].activation_error ** 2 + method.harm) ** 0.5
                layers[method.site] = layers[method.site]._replace(activation_error=error)
            model = self._import(final := with_methods(final, methods)) if methods else model
        return Result(model, bits, len(write(final)), self._errors(model), layers)

    def _op(self, site: Site) -> Op:
        return self.network.net.oplists[site.position]

    def _nodes(self, group: Group) -> list[fx.Node]:
        return [node for node in map(self.network.nodes.get, group.sources) if node in self.values]

    def _is_rectified(self, node: fx.Node) -> bool:
        """Whether all that reads a tensor is some function of its single elements."""
        own = {node}
        for user in (pending := list(node.users)):
            op = self.network.op_of(user)
            others = [x for x in user.all_input_nodes if x not in own and x.op != "get_attr"]
            if not (has(op.type, Trait.ELEMENTWISE) or op.type == OpType.PReLU):
                return False
            if others and not all(_follows(x, node) for x in others):
                return False
        return bool(pending)

    def _in_int8(self, site: Site, bits: int) -> bool:
        """MNN's int8 kernel for a plain convolution ignores its groups."""
        has_kernel = site.groups == 1 or self._op(site).type == OpType.ConvolutionDepthwise
        has_kernel &= site.groups == 1 or site.matrix.shape[1] == 1
        return self.settings.int8 and bits < FLOAT and has_kernel

    def _placement(self, bits: Mapping[Site, int]) -> Placement:
        return Placement(self.network, [site for site in bits if self._in_int8(site, bits[site])])

    def _scheme(self, site: Site, bits: int) -> Scheme:
        blocks = scales_per_filter(self._op(site).main, site.matrix.shape[2], self.settings.block)
        return Scheme(bits, self._in_int8(site, bits), blocks)

    def _import(self, net: Net) -> Model:
        source = self.model.source
        return imported(net, source.name, source.options, self.model._anchor.device)

    def _with_plain_rounding(self, net: Net) -> Net:
        """Round the layers that are fitted to no data: deconvolutions, and those of subgraphs."""
        bits, block = self.settings.bits, self.settings.block
        fitted = {site.position for site in self.network.sites}

        def rounded(op: Op) -> Op:
            if not has_weights(op) or not len(weight := conv_weight(op.main)):
                return op
            return replace(op, main=encode_conv(op.main, weight, bits, block=block, search=True))

        ops = [op if position in fitted else rounded(op) for position, op in enumerate(net.oplists)]
        subgraphs = [replace(graph, nodes=list(map(rounded, graph.nodes))) for graph in net.subgraphs]
        return replace(net, oplists=ops, subgraphs=subgraphs)

    def _errors(self, model: Model) -> dict[str, float]:
        sums = torch.zeros(len(model.output_specs), 2, dtype=torch.float64, device="cpu")
        for sample in self.tests:
            for row, *pair in zip(
                sums, tree_leaves(model(*sample)), tree_leaves(self.model(*sample)), strict=True
            ):
                actual, expected = _padded(*(x.cpu().double().nan_to_num(0, 0, 0).flatten() for x in pair))
                row += torch.stack([(actual - expected).square().sum(), expected.square().sum()])
        errors = (sums[:, 0] / torch.where(sums[:, 1] > 0, sums[:, 1], 1)).sqrt().tolist()
        return {spec.name: error for spec, error in zip(model.output_specs, errors, strict=True)}

    def _describe(
        self,
        model: Model,
        bits: Mapping[Site, int],
        fits: Mapping[Site, Fit],
        grids: Mapping[Group, Choice],
    ) -> dict[Site, QuantizedLayer]:
        harms, sites = dict.fromkeys(bits, 0.0), [site for site in bits if self._in_int8(site, bits[site])]
        for group, (_, harm, _) in grids.items():
            writers = [site for site in sites if self._op(site).output_indexes[0] in group.tensors]
            blamed = writers or [site for site in sites if self._op(site).input_indexes[0] in group.tensors]
            for site in blamed:
                harms[site] += harm / len(blamed)
        layers = {}
        for site, width in bits.items():
            int8 = isinstance(model.get_submodule(site.name), Int8Conv2d)
            storage = "int8" if int8 else "float32" if width == FLOAT else f"int{width} weights"
            errors = (fits[site].harm if site in fits else 0.0) ** 0.5, harms[site] ** 0.5
            name = self._op(site).name or site.name
            layers[site] = QuantizedLayer(name, storage, site.module.weight.numel(), *errors)
        return layers


def _follows(node: fx.Node, source: fx.Node, depth: int = 4) -> bool:
    """Whether ``node`` is a short function of ``source`` and constants, such as the gate of a hard swish."""
    if node is source or node.op == "get_attr":
        return True
    inputs = node.all_input_nodes
    return depth > 0 and bool(inputs) and all(_follows(x, source, depth - 1) for x in inputs)


def _padded(*rows: Tensor) -> Any:
    """Outputs whose size depends on data, made equally long with zeros."""
    return nn.utils.rnn.pad_sequence(list(rows), batch_first=True)
