"""Importing a folder's graph with its weights packed and its cache outside it."""

from dataclasses import dataclass, replace
from functools import partial

import torch

from ..format.errors import MNNError, printable
from ..format.graphs import all_ops, label
from ..format.interface import input_ops
from ..format.schema import Net, Op, OpType
from ..graph.program import Program
from ..graph.specs import TensorSpec
from ..importer import probe
from ..importer.builder import Builder
from ..importer.lowerings.supplied import with_lowering
from ..importer.passes import PASSES
from ..importer.specs import input_specs
from ..importer.values import Value
from ..importer.walk import Walk, needed_ops, unsupported_ops
from ..importer.writer import Context
from . import lowerings, records
from .folder import Folder
from .matrices import PackedMatrix, layer_matrix
from .naming import nest_layers
from .passes import keep_angles_exact, merge_reshapes

_PROBE_TOKENS, _PROBE_PAST = 3, 2


@dataclass(frozen=True)
class Interface:
    """How to call the graph: with a step and then ``inputs``. It returns the logits, and perhaps its past."""

    inputs: tuple[str, ...]
    position_rows: int
    mask: str
    """The kind of mask, as the configuration names it."""
    windows: tuple[int, ...]
    """Those of the stacked masks, or none if there is one causal mask."""
    empty_past: tuple[int, ...]
    chooses_tokens: bool
    """Whether the graph itself drops the tokens whose logits are not wanted."""
    hidden_size: int
    vocabulary: int

    @property
    def one_at_a_time(self) -> bool:
        """Whether attention is spelled out in the graph, which then cannot keep sequences apart."""
        return "attention_mask" in self.inputs or "past_key_values" in self.inputs


def import_graph(folder: Folder, name: str) -> tuple[Program, Interface, PackedMatrix | None]:
    """The graph, how to call it, and the weights of its head if they are packed."""
    net = folder.graph_with_weights(name)
    matrices = {id(op): _matrix(folder, name, op) for op in all_ops(net) if records.is_linear(op)}
    with folder.blame(name):
        specs = {spec.name: spec for spec in input_specs(net)}
        tensors = {spec: op.output_indexes[0] for spec, op in zip(specs, input_ops(net), strict=True)}
        wanted = [records.logits_of(net)]
        positions = needed_ops(net.oplists, wanted)
        if unsupported := unsupported_ops(net, positions):
            raise MNNError(f"unsupported ops: {', '.join(unsupported)}")
        ops = [net.oplists[position] for position in positions]
        if "input_ids" not in tensors or not (head := records.head_of(ops)):
            raise MNNError("it has no input named 'input_ids' or no head, so it is not a language model")
        choice = records.token_choice(ops, tensors["input_ids"], head)
        inputs = _inputs(ops, tensors, wanted[0])
        if "past_key_values" in inputs:
            if "presents" not in net.tensor_name:
                raise MNNError("it reads 'past_key_values', but has no output named 'presents'")
            wanted.append(net.tensor_name.index("presents"))
        interface = _interface(folder, specs, inputs, bool(choice), head)

        b = Builder(Context(net))
        mixing = lowerings.Mixing(b.graph.placeholder("step"), max(folder.get("attn_scale", 0.0), 0))
        b.context.net = net = _with_lowerings(net, matrices, choice, mixing)
        values = {tensors[key]: b.placeholder(_example(folder, specs[key], interface)) for key in inputs}
        for key in specs.keys() - inputs:
            values[tensors[key]] = _constant(b, specs[key], interface)
        results = Walk(b, net.oplists, net.tensor_name, values).run(wanted)
        if results[0].meta.numel() != _PROBE_TOKENS * interface.vocabulary:
            raise MNNError(f"{_PROBE_TOKENS} tokens give logits of {list(results[0].meta.shape)}")
        parts = b.finish(tuple(results), *PASSES, merge_reshapes, keep_angles_exact)
    program = Program(parts.graph, parts.attributes, parts.origins)
    nest_layers(program, net)
    return program, interface, matrices[id(head)]


def _matrix(folder: Folder, name: str, op: Op) -> PackedMatrix | None:
    try:
        return layer_matrix(op.main, op.main.common.output_count, op.main.common.input_count)
    except MNNError as error:
        raise folder.mismatch(name, f"{label(op)}: {error}") from None


def _inputs(ops: list[Op], tensors: dict[str, int], logits: int) -> tuple[str, ...]:
    """The inputs that a call must pass. The others are constants."""
    read = {tensor for op in ops for tensor in op.input_indexes}
    constant = {"logits_index", "deepstack_embeds"}
    if "attention_mask" in tensors:
        masks = records.reached(ops, [tensors["attention_mask"]], records.is_cached_attention)
        others = records.reached(ops, [i for key, i in tensors.items() if key != "attention_mask"], _never)
        if logits not in masks and masks.isdisjoint(others):
            constant.add("attention_mask")
    inputs = tuple(key for key, tensor in tensors.items() if tensor in read and key not in constant)
    known = ("input_ids", "attention_mask", "position_ids", "past_key_values", "ple_embeddings")
    if unknown := [key for key in inputs if key not in known]:
        raise MNNError(f"it needs the input '{printable(unknown[0])}', which text alone does not give")
    return inputs


def _never(op: Op) -> bool:
    return False


def _interface(
    folder: Folder, specs: dict[str, TensorSpec], inputs: tuple[str, ...], chooses: bool, head: Op
) -> Interface:
    mask = folder.get("attention_mask", "int")
    if mask not in ("float", "int", "glm2"):
        raise folder.bad_setting("attention_mask", f"is '{printable(mask)}', which is not supported")
    if mask != "glm2" and "attention_mask" in specs:
        mask = "float" if specs["attention_mask"].dtype.is_floating_point else "int"
    kind, window = folder.get("attention_type", "full"), folder.get("sliding_window", 0)
    if kind == "mix" and window < 1:
        raise folder.bad_setting("sliding_window", "must be positive where 'attention_type' is 'mix'")
    if "attention_mask" in specs and (kind == "mix") != (len(specs["attention_mask"].shape) == 5):
        raise folder.bad_setting("attention_type", "does not match the graph's mask: is it another model's?")
    width = specs["input_ids"].shape[-1] if specs["input_ids"].shape else -1
    if (hidden_size := folder.get("hidden_size", width)) < 1 or width not in (-1, hidden_size):
        raise folder.bad_setting("hidden_size", f"is {hidden_size}, but the graph takes {width}")
    past: list[int] = []
    if "past_key_values" in inputs:
        past = [folder.get("layer_nums", 0), *folder.get("key_value_shape", list[int]())]
        if len(past) == 1:
            past = [0 if axis == 3 else abs(size) for axis, size in enumerate(specs["past_key_values"].shape)]
        if past.count(0) != 1 or not all(type(size) is int and size >= 0 for size in past):
            raise folder.bad_setting("key_value_shape", "must be the sizes of a layer's cache, with one 0")
    declared = specs["position_ids"].shape[:1] if "position_ids" in specs else ()
    rows = 3 if folder.get("is_mrope", False) or declared == (3,) else 1
    windows = (0, window) if kind == "mix" else ()
    return Interface(
        inputs, rows, mask, windows, tuple(past), chooses, hidden_size, head.main.common.output_count
    )


def _example(folder: Folder, spec: TensorSpec, interface: Interface) -> Value:
    keys = _PROBE_TOKENS + _PROBE_PAST
    shape = {
        "input_ids": (_PROBE_TOKENS, 1, interface.hidden_size),
        "attention_mask": (*([2] if interface.windows else []), 1, 1, _PROBE_TOKENS, keys),
        "position_ids": (interface.position_rows, _PROBE_TOKENS),
        "past_key_values": tuple(size or _PROBE_PAST for size in interface.empty_past),
        "ple_embeddings": (1, _PROBE_TOKENS, max(folder.get("ple_embed_dim", 1), 1)),
    }[spec.name]
    return Value(probe.meta(shape, spec.dtype), spec.layout)


def _constant(b: Builder, spec: TensorSpec, interface: Interface) -> Value:
    """Each mask is only its window, which the attention that it reaches reads off."""
    if spec.name == "attention_mask":
        shape = (2, 1, 1, 1, 1) if interface.windows else (1, 1, 1, 1)
        return b.constant(torch.tensor(interface.windows or [0], dtype=spec.dtype, device="cpu").view(shape))
    layers = max(spec.shape[0], 1) if spec.name == "deepstack_embeds" and spec.shape else 0
    return b.constant(torch.zeros((layers, 1, 1) if layers else (1,), dtype=spec.dtype, device="cpu"))


def _with_lowerings(
    net: Net, matrices: dict[int, PackedMatrix | None], choice: list[Op], mixing: lowerings.Mixing
) -> Net:
    """``net`` with each op in its place, so that a parameter's origin holds for the file too."""
    # Layers whose activations are calibrated compute in int8, which only the ordinary import does.
    calibrated = {described.index for described in net.extra_tensor_describe if described.quant_info}

    def swap(op: Op, main: bool) -> Op:
        if id(op) in matrices and not (main and calibrated.issuperset(op.input_indexes + op.output_indexes)):
            return with_lowering(op, partial(lowerings.linear, op.main, matrices[id(op)]))
        if main and records.is_cached_attention(op):
            return with_lowering(op, partial(mixing.attention, op.main))
        if main and op.type == OpType.LinearAttention and not op.unknown_fields:
            return with_lowering(op, partial(mixing.linear_attention, op.main))
        if any(op is chosen for chosen in choice):
            lower = mixing.choose_tokens if op is choice[0] else lambda b, x: x
            return with_lowering(replace(op, input_indexes=op.input_indexes[:1]), lower)
        return op

    subgraphs = [replace(graph, nodes=[swap(op, False) for op in graph.nodes]) for graph in net.subgraphs]
    return replace(net, oplists=[swap(op, True) for op in net.oplists], subgraphs=subgraphs)
