"""The text of ``model.py``: the class ``Net``, with what it needs around the graph."""

from collections.abc import Sequence

import torch
from torch import Tensor, fx, nn

from ...model.module import Model
from .batches import with_batches
from .classes import definitions
from .members import Members, attribute, check_hooks
from .methods import GraphWriter, subgraph
from .names import RESERVED, identifiers, path_of
from .text import INDENT, Imports, tidy, wrapped
from .variables import OWN_NAMES, SIZE_NAMES

_LONGEST_PORT = 20
_DOCSTRING = '''"""A network from an MNN file. Its weights are in weights.safetensors.

To use it:
    net = Net().eval()
    net.load_state_dict(safetensors.torch.load_file("weights.safetensors"))
"""'''


def network(model: Model) -> tuple[str, dict[str, Tensor]]:
    """The source, and every tensor that its ``state_dict`` may hold."""
    check_hooks(model)
    names = _port_names(model)
    inputs, outputs = names[: len(model.input_specs)], names[len(model.input_specs) :]
    imports = Imports({*names, *OWN_NAMES, *SIZE_NAMES})
    members = Members(imports, lambda *args: subgraph(members, *args))
    writer = GraphWriter(model, members, model.layers)
    results = writer.result if isinstance(writer.result, tuple | list) else [writer.result]
    given = {x: name for x, name in zip(results, outputs, strict=False) if isinstance(x, fx.Node)}
    root = writer.instance(
        "net", "", writer.inputs, writer.result, given | dict(zip(writer.inputs, inputs, strict=True))
    )

    closing = [*_ties(members.tensors), *["ops.keep_scales(self)"] * members.has_scales]
    root.members.extend([line] for line in closing)
    casts = [
        f"{x} = {x}.int()"
        for x, spec in zip(inputs, model.input_specs, strict=True)
        if spec.dtype == torch.int32
    ]
    root.methods[1:1] = [INDENT + line for line in casts]
    root.methods = with_batches(root.methods, model, inputs, isinstance(writer.result, tuple | list))

    classes = definitions(root, _heading(model, imports, names), imports.taken)
    body = "\n\n\n".join("\n".join(part for line in lines for part in wrapped(line)) for lines in classes)
    return "\n".join([_DOCSTRING, "", *imports.lines(body), "", "", body, ""]), members.tensors


def _port_names(model: Model) -> list[str]:
    """The variables for the inputs and then the outputs: the file's names, where those are short."""
    kinds = ["image" if len(x.shape) == 4 else "data" for x in model.input_specs] + ["out"] * len(
        model.output_specs
    )
    paths = [path_of(x.name)[-1:] for x in (*model.input_specs, *model.output_specs)]
    paths = [path if len("".join(path)) <= _LONGEST_PORT else () for path in paths]
    return identifiers(list(zip(paths, kinds, strict=True)), RESERVED | OWN_NAMES)


def _heading(model: Model, imports: Imports, names: Sequence[str]) -> list[str]:
    """What ``Net`` takes and gives. The file's own names stand only in string literals."""
    rows = [
        f"{INDENT}{name}: {str(x.dtype).removeprefix('torch.')} {list(x.shape)}"
        + (" NHWC" if x.layout == "NHWC" and len(x.shape) == 4 else "")
        for name, x in zip(names, (*model.input_specs, *model.output_specs), strict=True)
    ]
    count = len(model.input_specs)
    text = [
        '"""The shapes are those that the file stores; -1 is free.',
        "",
        "Args:",
        *rows[:count],
        "",
        "Returns:",
        *rows[count:],
        '"""',
        "",
    ]
    for kind, specs in (("input", model.input_specs), ("output", model.output_specs)):
        text.append(tidy(f"{kind}_names = {imports.literal(tuple(x.name for x in specs))}"))
    return [*text, ""]


def _ties(tensors: dict[str, Tensor]) -> list[str]:
    """Statements that make one parameter of those that are one in the model."""
    first: dict[int, str] = {}
    lines = []
    for key, tensor in tensors.items():
        if isinstance(tensor, nn.Parameter) and first.setdefault(id(tensor), key) != key:
            lines.append(" = ".join(attribute(x) for x in (key, first[id(tensor)])))
    return lines
