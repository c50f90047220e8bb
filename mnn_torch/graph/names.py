"""Identifiers for generated code and ``state_dict`` keys, minted from a file's untrusted names."""

import keyword
import re

from torch import fx

_MAX_LENGTH = 120
_OTHER = re.compile(r"[^A-Za-z0-9]+")

# Checkpoint keys depend on this list, so a new attribute of the model must be private or already in it.
_RESERVED = frozenset(
    {
        *("self", "extra", "training", "meta", "shape_env", "device", "dtype", "config", "module", "name"),
        *("input_specs", "output_specs", "example_inputs", "run", "origins", "source", "layers"),
        *("batching", "reset_state", "stateful", "run_graph"),
    }
)


class Names:
    """Hands out unique ASCII identifiers that clash with no keyword and no attribute of a model."""

    def __init__(self) -> None:
        self._uses: dict[str, int] = {}

    def mint(self, text: str, kind: str) -> str:
        """An identifier like ``text``, led by the identifier ``kind`` where that would not do alone."""
        stem = _OTHER.sub("_", text[-_MAX_LENGTH:]).strip("_")
        if (
            not stem[:1].isalpha()
            or keyword.iskeyword(stem)
            or stem in _RESERVED
            or hasattr(fx.GraphModule, stem)
        ):
            stem = f"{kind}_{stem}".rstrip("_") if stem else f"{kind}_0"
        name = stem
        while name in self._uses:
            self._uses[stem] += 1
            name = f"{stem}_{self._uses[stem]}"
        self._uses[name] = 0
        return name
