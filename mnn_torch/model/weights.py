"""A model's parameters, each with its place in the file."""

from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from ..graph.origins import Origin
from ..graph.program import Program
from .rounded import RoundedWeights


class Weight(NamedTuple):
    """A parameter of the file, and the module that has it now."""

    name: str
    origin: Origin
    owner: nn.Module

    @property
    def attribute(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def parameter(self) -> nn.Parameter | None:
        """None if it is pruned or parametrised."""
        return self.owner._parameters.get(self.attribute)

    @property
    def held(self) -> Tensor:
        """The attribute itself, which a parametrisation may compute and FSDP may have sharded."""
        return getattr(self.owner, self.attribute)

    @property
    def tensor(self) -> Tensor:
        """All of its numbers, as its layer computes with them."""
        rounds = isinstance(self.owner, RoundedWeights) and self.attribute == "weight"
        return self.owner.rounded(gathered(self.held)) if rounds else gathered(self.held)  # type: ignore[operator]


def weights_of(model: nn.Module) -> Iterator[Weight]:
    """Those that are still there. One that several layers share comes once for each."""
    for prefix, program in model.named_modules():
        for name, origin in program.origins.items() if isinstance(program, Program) else ():
            *path, attribute = name.split(".")
            owner: Any = program
            for part in path:
                owner = getattr(owner, part, None)
            if _holds(owner, attribute):
                yield Weight(f"{prefix}.{name}".lstrip("."), origin, owner)


def _holds(owner: Any, attribute: str) -> bool:
    if getattr(owner, "_parameters", {}).get(attribute) is not None:
        return True
    # Reading a parametrised weight would compute it.
    parametrised = attribute in getattr(owner, "parametrizations", ())
    return parametrised or isinstance(getattr(owner, attribute, None), Tensor)


def exact_weights(model: nn.Module, origins: Container[Origin]) -> Iterator[tuple[Origin, np.ndarray]]:
    """The flat numbers of those at ``origins`` that are held whole, and in float32 or better."""
    for weight in weights_of(model):
        # Pruning and parametrisations leave the file's numbers elsewhere, and change the layer anyway.
        x = weight.parameter if weight.origin in origins else None
        if x is not None and x.itemsize >= 4 and not x.is_meta and not hasattr(x, "full_tensor"):
            yield weight.origin, x.detach().cpu().float().reshape(-1).numpy()


def gathered(tensor: Tensor) -> Tensor:
    """The whole of a tensor that FSDP may have sharded."""
    return getattr(tensor, "full_tensor", tensor.detach)()
