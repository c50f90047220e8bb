"""What a comparison found, as a table, a plot or plain data."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from ..format.errors import printable
from ..support.figures import new_figure
from ..support.tables import TextTable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_RANKED = 10
_FLOOR = 1e-8


class LayerResult(NamedTuple):
    """A layer against MNN's. Errors are shares of the largest magnitude in MNN's result."""

    name: str
    """As in the file."""
    identifier: str
    """Its name in the module."""
    type: str
    accumulated: float
    """When each side runs the whole graph on its own."""
    local: float
    """When the layer is given MNN's own inputs."""
    damage: float
    """The norm of that local difference, as a share of the result's."""
    diverged: bool
    cause: str | None


class OutputResult(NamedTuple):
    """An output of the model, called as usual, against MNN's."""

    name: str
    error: float
    cosine: float
    diverged: bool


@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of :func:`compare`. It prints as a table, and is true if the comparison passed."""

    model: str
    reference: str
    """The file that MNN ran."""
    tolerance: float
    layers: tuple[LayerResult, ...]
    """In graph order."""
    outputs: tuple[OutputResult, ...]
    notes: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        return not any(item.diverged for item in self.layers) and not any(x.diverged for x in self.outputs)

    @property
    def first_divergence(self) -> LayerResult | None:
        """The first layer that differs given MNN's inputs, or else where small errors add up too far."""
        if self.passed:
            return None
        drifted = (layer for layer in self.layers if layer.accumulated > self.tolerance)
        return next((layer for layer in self.layers if layer.diverged), next(drifted, None))

    @property
    def ranking(self) -> list[LayerResult]:
        """The layers that do any damage, worst first."""
        return sorted((layer for layer in self.layers if layer.damage), key=lambda layer: -layer.damage)

    def to_dict(self) -> dict[str, Any]:
        """Everything as JSON's types. JSON has no infinity, so an infinite error is None."""
        first = self.first_divergence
        return {
            "model": self.model,
            "reference": self.reference,
            "tolerance": self.tolerance if math.isfinite(self.tolerance) else None,
            "passed": self.passed,
            "first_divergence": first and _plain(first),
            "ranking": [layer.name for layer in self.ranking],
            "layers": [_plain(layer) for layer in self.layers],
            "outputs": [_plain(output) for output in self.outputs],
            "notes": list(self.notes),
        }

    def plot(self) -> "Figure":
        """Both errors of each layer, in graph order, as a matplotlib figure."""
        figure = new_figure()
        axes = figure.subplots()
        errors = [error for layer in self.layers for error in (layer.accumulated, layer.local)]
        top = 3 * max(error for error in (1.0, *errors) if math.isfinite(error))
        accumulated, local = ([min(max(error, _FLOOR), top) for error in errors[i::2]] for i in (0, 1))
        axes.plot(accumulated, color="tab:blue", label="accumulated")
        axes.plot(local, ".", color="tab:orange", label="given MNN's inputs")
        axes.axhline(self.tolerance, color="grey", linestyle="--", linewidth=1, label="tolerance")
        if first := self.first_divergence:
            index = self.layers.index(first)
            axes.plot(
                index,
                local[index],
                "o",
                color="tab:red",
                fillstyle="none",
                markersize=11,
                label="first divergence",
            )
        axes.set(
            yscale="log", ylim=(_FLOOR / 2, top * 2), xlabel="layer, in graph order", ylabel="relative error"
        )
        axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
        axes.set_title(printable(self._verdict(), 100), loc="left", parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside lower center", ncols=4, frameon=False)
        return figure

    def _verdict(self) -> str:
        if self.passed:
            return f"Passed: {len(self.layers)} layers and every output agree with MNN"
        if first := self.first_divergence:
            where = "First divergence:" if first.diverged else "Small errors add up past the tolerance at"
            return f"{where} {first.type} layer '{printable(first.name)}'"
        return (
            "The outputs diverge, though no layer does: look for a hook on the model or an edit to its graph"
        )

    def _table(self) -> TextTable:
        rows = [
            (
                x.name,
                x.type,
                *(f"{e:.1e}" for e in (x.accumulated, x.local, x.damage)),
                "diverges" * x.diverged,
            )
            for x in self.layers
        ]
        after = list(self.notes)
        if sum(layer.diverged for layer in self.layers) > 1:
            after.append("Most damage:")
            after += [f"  {x.damage:.1e}  {printable(x.name)} ({x.type})" for x in self.ranking[:_RANKED]]
        after += [
            f"Output '{printable(x.name)}': error {x.error:.1e}, cosine {x.cosine:.6f}"
            + ", diverges" * x.diverged
            for x in self.outputs
        ]
        after.append(self._verdict())
        if (first := self.first_divergence) and first.cause:
            after.append(f"Cause: {first.cause}")
        before = [f"{self.model} in torch against {self.reference} in MNN, tolerance {self.tolerance:g}"]
        numeric = ("accumulated", "given MNN's inputs", "damage")
        return TextTable(before, ("layer", "type", *numeric, ""), rows, after, numeric)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()


def _plain(record: LayerResult | OutputResult) -> dict[str, Any]:
    return {key: None if item == math.inf else item for key, item in record._asdict().items()}
