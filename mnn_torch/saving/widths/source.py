"""A model's file as the importer sees it, with the shape of every tensor and the value of every setting."""

import warnings
from typing import NamedTuple

import torch

from ...format.schema import Net
from ...importer.convert import start_walk
from ...importer.learning.parameters import borrowing
from ...importer.walk import Walk
from ...model.module import Model
from ..original import original_net


class SourceGraph(NamedTuple):
    net: Net
    walk: Walk
    outputs: list[int]
    """The tensors that the model returns."""


def source_graph(model: Model) -> SourceGraph:
    net, _ = original_net(model)
    tensors = {net.tensor_name[tensor]: tensor for op in net.oplists for tensor in op.output_indexes}
    outputs = [tensors[spec.name] for spec in model.output_specs]
    with borrowing(), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        walk = start_walk(net, model.input_specs, model._example_shapes, random_weights=True)
        walk.run(outputs)
    return SourceGraph(net, walk, outputs)
