"""What ``Net.forward`` does with a batch that its graph would mix up."""

from ...model.module import Model
from .text import INDENT
from .trials import tried_mode

_REFUSALS = {
    "rewritten": "the inputs must hold equally many samples",
    "undefined": "this network takes one sample at a time",
    "either": "axis 0 may be samples or steps; choose load(batching=)",
}


def with_batches(forward: list[str], model: Model, inputs: list[str], several: bool) -> list[str]:
    """The lines of the methods that run samples one by one or refuse them, where the import does."""
    plan, (signature, *body) = model.batching, forward
    enlarged, planned = plan.modes[0] if plan.candidates and plan.modes else ((), "graph")
    mode = tried_mode(model, enlarged) if planned == "either" else planned
    if mode == "graph" or (mode == "rewritten" and len(enlarged) == 1):
        return forward
    batched = [inputs[i] for i in enlarged]
    sizes = [f"{name}.size(0)" for name in batched]
    count = sizes[0] if len(sizes) == 1 else f"max({', '.join(sizes)})"
    if mode in _REFUSALS:
        wrong = f"len({{{', '.join(sizes)}}}) > 1" if mode == "rewritten" else f"{count} > 1"
        return [
            signature,
            f"{INDENT}if {wrong}:",
            f'{2 * INDENT}raise ValueError("{_REFUSALS[mode]}")',
            *body,
        ]

    # A recurrent state may hold the batch on a later axis, and then the graph runs as it stands.
    partners = "".join(f", *{name}.shape" for name in inputs if name not in batched and mode == "paired")
    lines = [
        "# The graph is written for one sample.",
        f"if {count} in (1{partners}):" if partners else f"if {count} == 1:",
        f"{INDENT}return self.run_one({', '.join(inputs)})",
        *_each_sample(inputs, batched, count),
    ]
    scalars = any(not spec.shape for spec in model.output_specs)
    join = "torch.cat(torch.atleast_1d({}))" if scalars else "torch.cat({})"
    each = f"tuple({join.format('parts')} for parts in zip(*results, strict=True))"
    lines.append(f"return {each if several else join.format('results')}")
    return [signature, *(INDENT + x for x in lines), "", signature.replace("forward", "run_one", 1), *body]


def _each_sample(inputs: list[str], batched: list[str], count: str) -> list[str]:
    if len(batched) == 1:
        arguments = ", ".join("sample" if name in batched else name for name in inputs)
        return [f"results = [self.run_one({arguments}) for sample in {batched[0]}.split(1)]"]
    arguments = ", ".join(f"sample[{batched.index(name)}]" if name in batched else name for name in inputs)
    return [
        f"count = {count}",
        f"parts = [t.expand(count, *t.shape[1:]).split(1) for t in ({', '.join(batched)})]",
        f"results = [self.run_one({arguments}) for sample in zip(*parts, strict=True)]",
    ]
