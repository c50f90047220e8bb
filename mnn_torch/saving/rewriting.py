"""Saving an imported model into the graph that it came from."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import Tensor

from ..checking.precision import full_precision
from ..format.files import ModelFile
from ..format.schema import Net
from ..importer.pieces import ending_at
from ..model.module import Model
from .edits import check_edits
from .folders import check_offsets
from .growth import growth
from .interface import renamed
from .keys import with_same_parameters
from .moments import input_moments, narrow_pointwise
from .packing import Packed, pack
from .records import updated_net
from .report import SaveReport
from .scales import with_learned_scales
from .storage import Storages
from .verify import decode_on_use, reopened, verify


def rewrite(
    model: Model,
    name: str,
    inputs: Sequence[Tensor] | Mapping[str, Tensor] | None,
    input_names: Sequence[str] | None,
    output_names: Sequence[str] | None,
    weights: Storages,
    side_file: bool | None,
) -> tuple[Packed, SaveReport]:
    """The checked bytes of the model's own file with its current weights, and the report on them."""
    source, resized = model.source, check_edits(model)
    if isinstance(inputs, Mapping):
        inputs = [inputs[spec.name] for spec in model.input_specs if spec.name in inputs]
    net = _records(model, resized, weights, _moments(model, resized, weights))
    side_file = source.external or None if side_file is None else side_file
    packed = pack(renamed(net, input_names, output_names), side_file)
    saved = reopened(model, packed.opened(), resized)
    if (net := with_same_parameters(packed.net, model, saved)) is not packed.net:
        del packed, saved
        packed = pack(net, side_file)
        saved = reopened(model, packed.opened(), resized)
    if source.path and source.options.outputs is None:
        # Wherever it is written, it is only of use beside the source's settings.
        check_offsets(Path(source.path), packed, adapters=False)
    grown = growth(model, saved, packed.size, resized, weights is not None)
    with full_precision():
        rounded, output_error = verify(model, saved, resized, inputs)
    return packed, SaveReport(name, packed.size, rounded, output_error, grown)


def _records(model: Model, resized: set[str], weights: Storages, moments: Mapping[str, Tensor]) -> Net:
    net = with_learned_scales(updated_net(model, resized, weights, moments), model)
    if model.source.options.outputs is None:
        return net
    return ending_at(net, [spec.name for spec in model.output_specs])


def _moments(model: Model, resized: set[str], weights: Storages) -> dict[str, Tensor]:
    """They come from a float32 copy on the CPU, so the model's device, mode and hooks change no byte."""
    if not (names := narrow_pointwise(model, weights)):
        return {}
    exact = reopened(
        model, ModelFile(_records(model, resized, None, {}), model.source.name, 0, False), resized
    )
    decode_on_use(exact)
    with full_precision():
        return input_moments(exact, names)
