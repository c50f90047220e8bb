"""Saving an imported model into the graph that it came from."""

from collections.abc import Sequence

from torch import Tensor

from ..checking.precision import full_precision
from ..model.module import Model
from .edits import check_edits
from .interface import renamed
from .packing import Packed, pack
from .records import updated_net
from .report import SaveReport
from .storage import Storages
from .verify import verify


def rewrite(
    model: Model,
    name: str,
    inputs: Sequence[Tensor] | None,
    input_names: Sequence[str] | None,
    output_names: Sequence[str] | None,
    weights: Storages,
    side_file: bool | None,
) -> tuple[Packed, SaveReport]:
    """The checked bytes of the model's own file with its current weights, and the report on them."""
    resized = check_edits(model)
    net = renamed(updated_net(model, resized, weights), input_names, output_names)
    packed = pack(net, model.source.external or None if side_file is None else side_file)
    with full_precision():
        rounded, output_error = verify(model, packed.opened().net, resized, inputs)
    return packed, SaveReport(name, packed.size, rounded, output_error)
