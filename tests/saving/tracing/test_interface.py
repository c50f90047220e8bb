"""What ``save`` takes for a module that was not imported, what it refuses, and what it leaves alone."""

import copy
import inspect
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import mnn_torch
from mnn_torch.format import open_model
from mnn_torch.format.weights import storage
from mnn_torch.runtime import MNNRuntimeError
from mnn_torch.saving.tracing import registry
from tests.saving.tracing.saved import Function, assert_matches, in_mnn, save_and_match

FREE = Dim.AUTO


def network():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.Dropout(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(6, 5))


class Named(nn.Module):
    def forward(self, image, extra, *, gain=1.0):
        return {"sum": image * gain + extra["shift"], "nothing": None, "best": (image.argmax(1), image > 0)}


def test_ports_are_named_after_arguments_and_keys(tmp_path):
    inputs = {"image": torch.randn(2, 3), "extra": {"shift": torch.randn(3)}, "gain": 2.5}
    shapes = {"image": {0: Dim("batch")}}
    other = inputs | {"image": torch.randn(5, 3)}
    model = mnn_torch.load(save_and_match(Named(), tmp_path, inputs, other, dynamic_shapes=shapes))
    assert [(x.name, x.shape) for x in model.input_specs] == [("image", (-1, 3)), ("extra_shift", (3,))]
    assert [x.name for x in model.output_specs] == ["sum", "best_0", "best_1"]


def test_given_names_and_outputs_that_are_inputs_constants_or_repeats(tmp_path):
    module = Function(lambda x: (x, y := x + 1, y, torch.ones(2)))
    names = {"input_names": ["in"], "output_names": ["a", "b", "c", "d"]}
    model = mnn_torch.load(save_and_match(module, tmp_path, (torch.randn(3),), **names))
    assert [x.name for x in (*model.input_specs, *model.output_specs)] == ["in", "a", "b", "c", "d"]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"inputs": None}, TypeError, "needs examples"),
        ({"input_names": ["a", "b"]}, ValueError, "must be 1 names"),
        ({"input_names": ["a"], "output_names": ["a"]}, ValueError, "a name of its own"),
        ({"dynamic_shapes": {"y": {0: FREE}}}, ValueError, "the inputs are .'input'"),
        ({"dynamic_shapes": ({4: FREE},)}, ValueError, "rank 4"),
    ],
)
def test_wrong_arguments(options, error, message, tmp_path):
    with pytest.raises(error, match=message):
        mnn_torch.save(network(), tmp_path / "m.mnn", **{"inputs": (torch.rand(1, 3, 8, 8),)} | options)


def test_a_module_in_training_is_saved_as_in_eval_and_left_as_it_was(tmp_path):
    module, x = network(), torch.randn(2, 3, 8, 8)
    module(x)
    module[2].eval()
    before, seed = copy.deepcopy(module), torch.get_rng_state()
    mnn_torch.save(module, tmp_path / "m.mnn", (x,))
    assert [part.training for part in module.modules()] == [part.training for part in before.modules()]
    torch.testing.assert_close(module.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert torch.equal(seed, torch.get_rng_state())
    assert_matches(module.eval(), tmp_path / "m.mnn", (x,))


def test_other_float_types_are_saved_as_float32(tmp_path):
    module, x = network().eval().double(), torch.randn(1, 3, 8, 8)
    mnn_torch.save(module, tmp_path / "m.mnn", x.double())
    assert module[0].weight.dtype == torch.float64
    assert_matches(module.float(), tmp_path / "m.mnn", (x,))


def test_storage_by_layer_and_a_side_file(tmp_path):
    path, x = tmp_path / "m.mnn", (torch.randn(1, 3, 8, 8),)
    report = mnn_torch.save(module := network(), path, x, weights={"": 8, "5": "fp16"}, side_file=True)
    assert {op.name: storage(op) for op in open_model(path).net.oplists if op.name in "05"} == {
        "0": "int8",
        "5": "fp16",
    }
    assert [x.name for x in report.rounded] == ["0", "5"] and 0 < report.output_error < 0.02
    assert report.size == sum(file.stat().st_size for file in tmp_path.iterdir()) > path.stat().st_size
    assert_matches(module.eval(), path, x, 0.02)


def test_every_unsupported_op_is_listed_with_its_line(tmp_path):
    def forward(x):
        torch.linalg.cholesky(x)  # Nothing reads it.
        y = torch.lgamma(x)
        return y + torch.digamma(x)

    line = inspect.getsourcelines(forward)[1]
    with pytest.raises(mnn_torch.MNNError) as error:
        mnn_torch.save(Function(forward), tmp_path / "m.mnn", (torch.eye(2) + 1,))
    first, second = str(error.value).splitlines()[1:]
    assert f"lgamma at {__file__}:{line + 2}: y = torch.lgamma(x)" in first
    assert f"digamma at {__file__}:{line + 3}" in second


def test_a_branch_on_data_is_refused_with_its_line(tmp_path):
    with pytest.raises(mnn_torch.MNNError, match=r"(?s)cannot trace.*torch.cond.*x.sum\(\) > 0"):
        mnn_torch.save(Function(lambda x: x if x.sum() > 0 else -x), tmp_path / "m.mnn", (torch.ones(2),))


def test_other_failures_get_no_advice_on_branches(tmp_path):
    def forward(x):
        if torch.compiler.is_exporting():
            raise ValueError("my data-dependent layer")
        return x

    with pytest.raises(mnn_torch.MNNError, match="my data-dependent layer") as error:
        mnn_torch.save(Function(forward), tmp_path / "m.mnn", (torch.ones(2),))
    assert "torch.cond" not in str(error.value)


def test_state_is_refused_and_not_changed(tmp_path):
    module = Function(lambda x: x + module.count.add_(1))
    module.register_buffer("count", torch.zeros(1))
    with pytest.raises(mnn_torch.MNNError, match="changes 'count'"):
        mnn_torch.save(module, tmp_path / "m.mnn", (torch.ones(2),))
    assert module.count == 0


@pytest.mark.parametrize(
    ("emitter", "found"),
    [
        (lambda g, x, y: g.binary("GREATER", x, y), "the imported file gives an error"),
        (lambda g, x, y: g.binary("GREATER_EQUAL", x, x), "the imported file gives an error"),
        (lambda g, x, y: replace(g.binary("LESS", x, y), dtype=torch.bool), "MNN gives an error"),
    ],
    ids=["wrong", "right on the example alone", "wrong in MNN alone"],
)
def test_a_wrong_file_replaces_nothing(emitter, found, monkeypatch, tmp_path):
    monkeypatch.setitem(registry.EMITTERS, torch.ops.aten.lt.Scalar, emitter)
    module = Function(lambda x: x - 1 < -0.5)
    (path := tmp_path / "m.mnn").write_bytes(b"old")
    with pytest.raises(mnn_torch.MNNError, match=found):
        mnn_torch.save(module, path, (torch.zeros(8),))
    assert path.read_bytes() == b"old" and len(list(tmp_path.iterdir())) == 1


def test_a_size_that_the_trace_does_not_cover_fails_in_mnn(tmp_path):
    module = Function(lambda x: F.pad(x, (0, 1)) if x.shape[1] % 2 else x.flip(1))
    path = tmp_path / "m.mnn"
    report = mnn_torch.save(
        module, path, (torch.randn(1, 4),), dynamic_shapes=({0: FREE, 1: FREE},), input_names=["x"]
    )
    assert "It only runs if Mod(x.shape[1], 2) == 0" in repr(report)
    assert_matches(module, path, (torch.randn(3, 10),))
    with pytest.raises(MNNRuntimeError, match="Reshape"):
        in_mnn(path, (torch.randn(3, 9),))


def test_sizes_as_numbers_and_derived_sizes(tmp_path):
    def forward(x):
        n, m = x.shape
        return x.view(n, m // 2, 2)[:, 1:].sum(-1) / m**0.5 + torch.arange(m // 2 - 1) * n, x[:, -m // 3 :]

    shapes = ({0: Dim("n"), 1: 2 * Dim("half", min=3)},)
    inputs = [(torch.randn(*shape),) for shape in ((2, 8), (1, 14), (5, 6))]
    save_and_match(Function(forward), tmp_path, *inputs, dynamic_shapes=shapes)


def test_narrow_integers_overflow_as_in_torch(tmp_path):
    module = Function(lambda x: (x + 200, (x.int() * 3).to(torch.int8), x.flip(0)[1:].float() / 255))
    save_and_match(module, tmp_path, (torch.arange(0, 250, 25, dtype=torch.uint8),))


def test_random_numbers_stay_random(tmp_path):
    mnn_torch.save(Function(lambda x: x + torch.randn_like(x)), tmp_path / "m.mnn", (torch.zeros(50, 40),))
    (noise,) = in_mnn(tmp_path / "m.mnn", (torch.zeros(50, 40),))
    assert abs(noise.mean()) < 0.1 and abs(noise.std() - 1) < 0.1


def test_a_size_of_one_that_turns_out_to_be_fixed_stays_one(tmp_path):
    module = Function(lambda x: torch.stack([row.flip(0) for row in x]))
    inputs = (torch.randn(1, 4),), (torch.randn(1, 7),)
    path = save_and_match(module, tmp_path, *inputs, dynamic_shapes=({0: FREE, 1: FREE},))
    assert mnn_torch.load(path).input_specs[0].shape == (1, -1)


def test_a_named_size_may_have_bounds_that_were_not_declared(tmp_path):
    table = torch.randn(16)
    module, shapes = Function(lambda x: x + table[: x.shape[1]]), ({1: Dim("length")},)
    save_and_match(module, tmp_path, (torch.randn(1, 4),), (torch.randn(1, 16),), dynamic_shapes=shapes)
