"""Loading checkpoints that hold a model's weights otherwise than the model does."""

import warnings
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..format.blobs import blob_array
from ..graph.origins import Origin
from ..importer.learning.rebuilt import Chain, chains_by_origin
from ..importer.learning.roles import is_plain_scalar, is_untrained_vector
from ..importer.learning.uses import Uses, uses_by_graph
from ..importer.pieces import identifiers
from .provenance import Provenance
from .weights import Weight, gathered, weights_of


def fit_checkpoint(model: nn.Module, source: Provenance, state: dict[str, Any], prefix: str) -> None:
    """Change ``state`` or the model, so that the one loads whole into the other."""
    weights = list(weights_of(model))
    _separate_copies(weights, state, prefix)
    own = [weight for weight in weights if weight.parameter is not None]
    missing = [weight for weight in own if prefix + weight.name not in state]
    if missing and not any(weight.origin.field for weight in missing):
        _complete(own, source, state, prefix)


def _separate_copies(weights: list[Weight], state: dict[str, Any], prefix: str) -> None:
    """Where layers share a parameter and the checkpoint has other values for each, each gets its own."""
    sharing = defaultdict(list)
    for weight in weights:
        if (parameter := weight.parameter) is not None and isinstance(
            state.get(prefix + weight.name), Tensor
        ):
            sharing[parameter].append(weight)
    parted = []
    for parameter, (first, *others) in sharing.items():
        kinds = [(state[prefix + first.name], parameter)]
        for weight in others:
            given = state[prefix + weight.name]
            same = next((own for values, own in kinds if _are_equal(values, given)), None)
            if same is None and weight.origin != first.origin:
                kinds.append(
                    (given, same := nn.Parameter(parameter.detach().clone(), parameter.requires_grad))
                )
                parted.append(weight.name)
            if same is not None:
                setattr(weight.owner, weight.attribute, same)
    if parted:
        warnings.warn(
            f"the checkpoint's copies of a shared layer differ, so '{parted[0]}' and {len(parted) - 1} more "
            "are now parameters of their own; an optimiser that was made before this lacks them",
            stacklevel=2,
        )


def _are_equal(x: Tensor, y: Tensor) -> bool:
    return x is y or x.is_meta or y.is_meta or torch.equal(gathered(x).cpu(), gathered(y).cpu())


def _complete(weights: list[Weight], source: Provenance, state: dict[str, Any], prefix: str) -> None:
    """Give a checkpoint of 0.1.0, which lacks scalars, untrained vectors and rebuilt weights, the file's."""
    graphs = uses_by_graph(source.net)
    chains = chains_by_origin(graphs.values())

    def is_newer(origin: Origin) -> bool:
        uses = graphs[origin.graph]
        op = uses.ops[origin.op]
        is_kept = not origin.field and origin not in source.omitted
        return origin in chains or (is_kept and (is_plain_scalar(uses, op) or is_untrained_vector(uses, op)))

    # A checkpoint that lacks only some of them, or others as well, is a partial one.
    if any(is_newer(weight.origin) == (prefix + weight.name in state) for weight in weights):
        return
    names = {name: identifiers(uses.ops, uses.tensors) for name, uses in graphs.items()}
    replaced: set[str] = set()
    for weight in [weight for weight in weights if prefix + weight.name not in state]:
        uses, scope = graphs[weight.origin.graph], (prefix + weight.name).removesuffix(weight.attribute)
        if weight.origin in chains:
            chain = chains[weight.origin][0]
            keys = {x.const: scope + names[uses.name][x.const] for x in chain.steps if x.const is not None}
            values = _rebuilt(uses, chain, {const: state[key] for const, key in keys.items() if key in state})
            replaced.update(keys.values())
        else:
            values = blob_array(uses.ops[weight.origin.op].main)
        state[prefix + weight.name] = torch.tensor(values).expand(weight.held.shape).contiguous()
    for key in replaced - {prefix + weight.name for weight in weights}:
        state.pop(key, None)


def _rebuilt(uses: Uses, chain: Chain, trained: dict[Any, Tensor]) -> np.ndarray:
    """The weight with the checkpoint's scales and offsets, which were parameters then."""
    operands = {const: gathered(x).to("cpu", torch.float32).numpy() for const, x in trained.items()}
    return chain.apply(blob_array(uses.ops[chain.codes].main), operands)
