"""Opening a ``.mnn`` file as a module."""

import os
from collections.abc import Mapping, Sequence
from typing import BinaryIO, Literal

import torch

from ..format import MNNError, open_model
from ..format.files import ModelFile
from ..format.schema import OpType
from ..graph.program import Program
from ..importer.batching import Batching
from ..importer.convert import convert
from ..importer.registry import LOWERINGS
from ..support.checks import check_choice
from ..support.garbage import without_collection
from .module import Model
from .pieces import piece_of
from .provenance import Options, Provenance

MissingWeights = Literal["error", "random"]


@without_collection()
def load(
    source: str | os.PathLike[str] | bytes | BinaryIO,
    *,
    inputs: str | Sequence[str] | None = None,
    outputs: str | Sequence[str] | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    missing_weights: MissingWeights = "error",
    batching: Batching = "auto",
) -> Model:
    """Import a ``.mnn`` file as an ``nn.Module`` in eval mode.

    Args:
        source: A path, the file's bytes or a binary file.
        inputs: Names of any tensors in the file, to take instead of its own inputs. The ops before them are
            left out, and the outputs must need nothing else.
        outputs: Names of any tensors in the file, to return instead of its own outputs. A layer's name
            stands for its results, before any activation that was fused into it.
        device: Where to put the model.
        dtype: The floating-point type to compute in; float32 by default.
        input_shapes: Example shapes by input name, for a file whose own are missing or wrong.
            The model still takes other sizes.
        missing_weights: "random" builds the architecture of a file whose weights were stripped.
        batching: What a longer first axis means where the file has 1. With "samples", N samples give the N
            single results joined on axis 0. "graph" runs the graph as it stands, as MNN does. "auto" takes
            the one that the graph shows, and a call raises ``InputError`` if both work and they differ.

    Raises:
        MNNError: The file cannot be imported. The message names it and the cause.
    """
    check_choice("missing_weights", missing_weights, MissingWeights)
    check_choice("batching", batching, Batching)
    if dtype is not None and not dtype.is_floating_point:
        raise ValueError(f"dtype must be a floating-point type, got {dtype}")
    shapes = {name: tuple(shape) for name, shape in (input_shapes or {}).items()}
    options = Options(_names(outputs), shapes, missing_weights == "random", batching)
    model = import_file(*piece_of(open_model(source), _names(inputs), options))
    programs = [module for module in model.modules() if isinstance(module, Program)]
    narrowed = dtype is not None and dtype.itemsize < 4  # Then only the file holds the exact weights.
    model.source.omit([] if narrowed else [x for program in programs for x in program.origins.values()])
    if device is None and dtype is None:
        return model
    with torch.inference_mode(False):
        return model.to(device=device, dtype=dtype)


def _names(given: str | Sequence[str] | None) -> tuple[str, ...] | None:
    return given if given is None else (given,) if isinstance(given, str) else tuple(given)


def import_file(file: ModelFile, options: Options) -> Model:
    """The model of an opened file, whose records it shares."""
    with torch.inference_mode(False), torch.no_grad():
        try:
            imported = convert(file.net, *options)
        except MNNError as error:
            raise MNNError(f"{file.name}: {error}") from error
        source = Provenance(file.name, file.net, file.external, options, file.path, file.size)
        return Model(imported, source).eval()


def supported_ops() -> frozenset[str]:
    """The names of the op types that :func:`load` imports."""
    return frozenset(kind.name for kind in (*LOWERINGS, OpType.Input) if isinstance(kind, OpType))
