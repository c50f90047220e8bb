"""Why a saved file is larger than its source."""

import re
from collections import Counter

from ..format.weights import storage
from ..importer.learning.rebuilt import chains_by_origin
from ..importer.learning.uses import uses_by_graph
from ..model.module import Model
from ..model.provenance import ops_by_graph
from ..model.weights import weights_of

_NOTICEABLE = 1.02


def growth(model: Model, saved: Model, size: int, resized: set[str], rounds: bool) -> str:
    """A sentence, or "" if the file did not grow. ``rounds`` tells whether a storage was asked for."""
    if model.source.size is None or size <= model.source.size * _NOTICEABLE:
        return ""
    old_ops, new_ops = ops_by_graph(model.source.net), ops_by_graph(saved.source.net)
    chains = chains_by_origin(uses_by_graph(model.source.net).values())
    new = {x.name: storage(new_ops[x.origin.graph][x.origin.op]) for x in weights_of(saved)}
    kept = chains_by_origin(uses_by_graph(saved.source.net).values())
    new |= {x.name: "int8" for x in weights_of(saved) if x.origin in kept}
    layers = {}
    for name, origin, _ in weights_of(model):
        old = "int8" if origin in chains else storage(old_ops[origin.graph][origin.op])
        if name in new and _bits(old) < _bits(new[name]):
            layers[origin.graph, origin.op] = old, new[name]
    causes = [
        f"{count} layer{'s' * (count > 1)} went from {old} to {now}"
        for (old, now), count in Counter(layers.values()).most_common()
    ]
    if causes and not rounds:
        causes[-1] += ', to hold changed weights exactly (weights="original" keeps the encodings)'
    causes += [f"the width of '{', '.join(sorted(resized))}' changed"] if resized else []
    causes += ["the source had no weights"] if model.source.options.random_weights else []
    why = "; ".join(causes) or "the source held the same layers in a more compact form"
    return f"It grew from {model.source.size:,} bytes: {why}."


def _bits(kind: str) -> float:
    """Of each weight. A record without any had float32 ones, which are now in the parameters."""
    found = re.search(r"\d+", kind)
    return (int(found[0]) if found else 32) - 0.5 * kind.endswith("sparse")
