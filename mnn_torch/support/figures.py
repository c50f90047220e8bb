"""Figures that need no pyplot."""

import io
from typing import TYPE_CHECKING

from .extras import require

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def new_figure() -> "Figure":
    """An empty, wide matplotlib figure."""
    require("plot", "matplotlib")
    from matplotlib.figure import Figure

    class Shown(Figure):
        def _repr_png_(self) -> bytes:  # Notebooks show a plain figure only once pyplot is set up.
            self.savefig(buffer := io.BytesIO(), format="png")
            return buffer.getvalue()

    return Shown(figsize=(9, 4), dpi=120, layout="constrained")
