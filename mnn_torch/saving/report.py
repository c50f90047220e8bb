"""What a save wrote, and the error that it caused."""

from dataclasses import dataclass
from typing import NamedTuple

from ..support.tables import TextTable


class SavedWeight(NamedTuple):
    """A parameter that the file does not hold exactly."""

    name: str
    storage: str
    error: float
    """The largest change in it, as a share of its largest magnitude."""


@dataclass(frozen=True, repr=False)
class SaveReport:
    """The result of :func:`save`. It prints as a table of the weights that were rounded, if there are any."""

    path: str
    size: int
    """In bytes, the side file included."""
    rounded: tuple[SavedWeight, ...]
    output_error: float
    """The rounding's largest change to an output on the example inputs, as a share of its magnitude."""

    def __repr__(self) -> str:
        wrote = f"Wrote {self.path}: {self.size:,} bytes"
        if not self.rounded:
            return f"{wrote}, with every weight exact"
        rows = [(x.name, x.storage, f"{x.error:.2e}") for x in self.rounded]
        after = f"Largest output error on the example inputs: {self.output_error:.2e}"
        return TextTable([wrote], ("parameter", "storage", "error"), rows, [after], ["error"]).text()
