"""The two sides of a comparison, and their distances on one set of inputs."""

import bisect
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..format import MNNError, open_model
from ..format.errors import printable
from ..format.files import Source
from ..format.interface import output_names
from ..format.schema import Net
from ..graph.origins import Origin
from ..importer.specs import input_specs
from ..model.loading import import_file
from ..model.module import Model
from ..model.provenance import Options
from ..runtime import MNNProcess, MNNRuntimeError, MNNTimeoutError
from ..saving.edits import check_edits
from ..saving.original import original_net
from ..saving.records import updated_net
from .defects import known_defect
from .distance import Distance, distance
from .recording import Recording, Step
from .reference import run_in_mnn


class Measures(NamedTuple):
    """Distances by tensor name."""

    accumulated: dict[str, Distance]
    local: dict[str, Distance]
    outputs: dict[str, Distance]


class Sides:
    """A module for torch and a file for MNN."""

    def __init__(self, model: Model | Source, against: Source | None) -> None:
        self.notes: list[str] = []
        self.changed: dict[Origin, str] = {}
        """Weights that differ from the source's, when MNN has to run the module's own."""
        if isinstance(model, Model):
            self.model, (original, changed) = model, original_net(model)
            self.net = _rebuilt(model) or original
            if model.source.options.random_weights:
                original = self.net
            elif against is None and model.source.path and os.path.isfile(model.source.path):
                against = model.source.path
            elif against is None:
                self.changed = changed
                self.notes.append("The source is not on disk, so MNN ran a file rebuilt from the module.")
        else:
            file = open_model(model)
            self.model, self.net, original = import_file(file, Options()), file.net, file.net
        other = None if against is None else open_model(against)
        self.name, self.reference = (other.name, other.net) if other else (self.model.source.name, original)
        self.inputs, self.outputs = self._paired_inputs(), self._paired_outputs()

    def _paired_inputs(self) -> list[int]:
        """For each input of the reference, the position of the model's."""
        ours, theirs = (
            [x.name for x in specs] for specs in (self.model.input_specs, input_specs(self.reference))
        )
        if len(ours) != len(theirs):
            raise MNNError(f"{self.name} takes {len(theirs)} inputs, but the model takes {len(ours)}")
        return [ours.index(name) for name in theirs] if set(ours) == set(theirs) else list(range(len(ours)))

    def _paired_outputs(self) -> dict[str, str]:
        """The reference's name for each output of the model."""
        ours, theirs = [spec.name for spec in self.model.output_specs], output_names(self.reference)
        written = {self.reference.tensor_name[i] for op in self.reference.oplists for i in op.output_indexes}
        if missing := [name for name in ours if name not in written]:
            if len(ours) != len(theirs):
                raise MNNError(
                    f"{self.name} has no tensor named '{printable(missing[0])}', an output of the model"
                )
            return dict(zip(ours, theirs, strict=True))
        return {name: name for name in ours}

    def trace(self, inputs: Sequence[Tensor]) -> None:
        """Import both sides for inputs of these shapes."""
        self.ours = self.theirs = Recording(self.net, self.model.input_specs, inputs, list(self.outputs))
        self.ours.adopt(self.model)
        if self.reference is not self.net:
            given = [inputs[i] for i in self.inputs]
            self.theirs = Recording(
                self.reference, input_specs(self.reference), given, list(self.outputs.values())
            )
        # Integer codes on one side and real values on the other have no common unit.
        self.shared = [
            name
            for name, tensor in self.ours.watched.items()
            if name in self.theirs.watched and self.theirs.watched[name].value.dtype == tensor.value.dtype
        ]
        if unmatched := len(self.ours.watched) - len(self.shared):
            self.notes.append(
                f"{unmatched} tensors have no match by name; their errors count for the next layer."
            )

    def measure(
        self, process: MNNProcess, inputs: Sequence[Tensor], actual: Mapping[str, Tensor]
    ) -> Measures:
        """Run both sides. Asking MNN for more tensors can change its results, so outputs get a run apart."""
        specs = input_specs(self.reference)
        given = {spec.name: inputs[i] for spec, i in zip(specs, self.inputs, strict=True)}
        int8 = {name for name, tensor in self.theirs.watched.items() if tensor.value.dtype == torch.int8}
        ask = functools.partial(run_in_mnn, process, self.reference, given, int8=int8)
        try:
            plain = ask(list(dict.fromkeys(self.outputs.values())))
        except MNNRuntimeError as error:
            step = None if isinstance(error, MNNTimeoutError) else self._culprit(ask)
            where = f"at {step.op.type.name} layer '{printable(step.name)}', " if step else ""
            why = f". Cause: {defect}" if step and (defect := known_defect(step)) else ""
            raise MNNRuntimeError(f"{self.name}: {where}{error}{why}") from None
        expected = {ours: plain[theirs] for ours, theirs in self.outputs.items()}
        outputs = {name: distance(actual[name], x) for name, x in expected.items() if not self.ours.is_random}
        computed = [name for name in self.shared if not self.theirs.watched[name].value.is_static]
        for names in filter(None, dict.fromkeys(map(tuple, (self.shared, computed)))):
            try:
                expected |= ask(names)
                break
            except MNNRuntimeError as error:
                failure = error
        else:
            if self.shared:
                self.notes.append(f"Only the outputs are compared. Asked for every tensor, {failure}")
        accumulated, local = (self.ours.measure(inputs, expected, refeed=refeed) for refeed in (False, True))
        return Measures(accumulated, local, outputs)

    def _culprit(self, ask: Callable[[Sequence[str]], object]) -> Step | None:
        """The first layer that MNN cannot compute, by bisection."""
        names = [name for name, tensor in self.theirs.watched.items() if not tensor.value.is_static]

        def fails(last: int) -> bool:
            try:
                ask(names[: last + 1])
            except MNNRuntimeError:
                return True
            return False

        first = bisect.bisect_left(range(len(names)), True, key=fails)
        return self.theirs.steps[self.theirs.watched[names[first]].position] if first < len(names) else None


def _rebuilt(model: Model) -> Net | None:
    """The file that saving would write, if the source lacks weights or a layer has changed its width."""
    try:
        resized = check_edits(model)
        return updated_net(model, resized, None) if resized or model.source.options.random_weights else None
    except MNNError:
        return None  # An edit that no file can hold is still compared, inside the original graph.
