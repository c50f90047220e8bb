"""Which of torch's core ATen ops ``save`` can write."""

import torch

from mnn_torch.saving.tracing.capture import torch_decompositions
from mnn_torch.saving.tracing.emitters.spectrum import ON_COMPLEX
from mnn_torch.saving.tracing.registry import EMITTERS, REWRITES


def core_ops() -> dict[str, bool]:
    """Whether each core op that inference uses has an emitter or comes apart into ops that have."""
    names = {name[6:] for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")}
    found: dict[str, bool] = {}
    for name in sorted(names):
        packet, _, overload = name.partition(".")
        op = getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)
        # Sizes and strides are arithmetic, and tracing turns what writes in place into what does not.
        if op is None or torch.Tag.core not in op.tags or op._schema.is_mutable:
            continue
        if "backward" not in packet and not packet.startswith("sym_"):
            written = op in EMITTERS or op in REWRITES or op in torch_decompositions()
            found[packet] = found.get(packet, True) and (written or op.overloadpacket in ON_COMPLEX)
    return found


if __name__ == "__main__":
    ops = core_ops()
    print(f"{sum(ops.values())} of {len(ops)}; without an emitter:", *(name for name in ops if not ops[name]))
