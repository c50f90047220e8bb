"""What a save wrote, and the error that it caused."""

import math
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
    """The rounding's largest change to an output on the example inputs, as a share of its magnitude.

    It is NaN if none were given, and random ones do not suit the model.
    """
    growth: str = ""
    """A sentence on why the file is larger than its source, if it is."""
    conditions: tuple[str, ...] = ()
    """What the free sizes of a traced file must meet. At others it fails, since it would be wrong."""

    def __repr__(self) -> str:
        wrote, notes = f"Wrote {self.path}: {self.size:,} bytes", [self.growth] if self.growth else []
        notes += [f"It only runs if {condition}" for condition in self.conditions]
        if not self.rounded:
            return "\n".join([f"{wrote}, with every weight exact", *notes])
        rows = [(x.name, x.storage, f"{x.error:.2e}") for x in self.rounded]
        after = f"Largest output error on the example inputs: {self.output_error:.2e}"
        if math.isnan(self.output_error):
            after = (
                "The model does not run on random inputs; pass inputs= to measure the error of its outputs"
            )
        return TextTable([wrote, *notes], ("parameter", "storage", "error"), rows, [after], ["error"]).text()
