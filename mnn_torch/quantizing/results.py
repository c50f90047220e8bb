"""What quantising cost and gained."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from ..format.errors import printable
from ..support.figures import new_figure
from ..support.tables import TextTable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SHOWN = 10


class QuantizedLayer(NamedTuple):
    """A convolution or linear layer. Its errors estimate what it alone adds to the outputs' error."""

    name: str
    """In the file, as ``summary`` and ``compare`` give it."""
    storage: str
    """Such as "int4 weights", or "int8" if it computes in int8."""
    weights: int
    weight_error: float
    activation_error: float
    """From rounding its output, and any input that no other layer rounded."""

    @property
    def error(self) -> float:
        return (self.weight_error**2 + self.activation_error**2) ** 0.5


@dataclass(frozen=True, repr=False)
class QuantizeReport:
    """It prints as a table of the most damaged layers. Errors are relative L2 distances."""

    size: int
    original_size: int
    """Both in bytes, as ``save`` writes them."""
    errors: dict[str, float]
    """By output."""
    layers: tuple[QuantizedLayer, ...]
    """In the graph's order."""
    given: int
    fitted: int
    held_out: int
    """Numbers of samples. If none was held out, the errors are on those that were fitted to."""

    @property
    def error(self) -> float:
        """That of the worst output."""
        return max(self.errors.values())

    def worst(self, count: int = _SHOWN) -> list[QuantizedLayer]:
        """The most damaged layers, worst first."""
        return sorted(self.layers, key=lambda layer: -layer.error)[:count]

    def plot(self) -> "Figure":
        """Each layer's two errors, in graph order, as a matplotlib figure."""
        figure = new_figure()
        axes, places = figure.subplots(), range(len(self.layers))
        weights = [layer.weight_error for layer in self.layers]
        rest = [layer.error - layer.weight_error for layer in self.layers]
        axes.bar(places, weights, color="tab:blue", label="its weights")
        if any(layer.activation_error for layer in self.layers):
            axes.bar(places, rest, bottom=weights, color="tab:orange", label="with its activations")
        for layer in self.worst(3):
            place = self.layers.index(layer), layer.error
            side = "left" if place[0] < len(places) / 2 else "right"
            text = printable(layer.name, 40)
            axes.annotate(text, place, ha=side, va="bottom", fontsize=8, parse_math=False)
        axes.set(xlabel="layer", ylabel="estimated error in the outputs", title=self._table().before[1])
        axes.margins(y=0.1)
        axes.legend()
        return figure

    def _table(self) -> TextTable:
        where = f"{self.held_out} samples set aside" if self.held_out else "the samples that it was fitted to"
        before = [
            f"{self.size:,} bytes, {self.size / self.original_size:.0%} of {self.original_size:,}; "
            f"fitted to {self.fitted} of {self.given} samples",
            f"Relative L2 error on {where}: {self.error:.3g}",
        ]
        if len(self.errors) > 1:
            before.append(", ".join(f"{printable(name, 40)}: {x:.3g}" for name, x in self.errors.items()))
        columns = "layer", "storage", "weights", "weight error", "activation error"
        rows = [
            (*x[:2], f"{x.weights:,}", f"{x.weight_error:.1e}", f"{x.activation_error:.1e}")
            for x in self.worst()
        ]
        after = f"The {len(rows)} most damaged of {len(self.layers)} layers, by estimated error"
        return TextTable(before, columns, rows, [after], columns[2:])

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()
