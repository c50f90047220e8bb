"""The forms that calibration data comes in, and those that are refused."""

import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import mnn_torch
from mnn_torch import InputError, quantize
from mnn_torch.quantizing import report

from .networks import Mobile, distance, in_torch, pictures

DATA = pictures(16)


@pytest.fixture(scope="module")
def model(converted):
    return mnn_torch.load(converted(Mobile)[1])


@pytest.fixture(scope="module")
def expected(model):
    return quantize(model, DATA.split(1), progress=False).state_dict()


def reusing_a_buffer():
    buffer = torch.empty_like(DATA[:1])
    return (buffer.copy_(x) for x in DATA.split(1))


FORMS = {
    "labelled loader": lambda: DataLoader(TensorDataset(DATA, torch.arange(16)), 5),
    "dataset": lambda: TensorDataset(DATA, torch.arange(16)),
    "loader of batches of one": lambda: DataLoader(DATA.split(1), 4),
    "dicts": lambda: ({"x": x, "label": "cat"} for x in DATA.split(3)),
    "array of doubles": lambda: DATA.double().numpy(),
    "reused buffer": reusing_a_buffer,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_model(form, model, expected):
    actual = quantize(model, FORMS[form](), progress=False).state_dict()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "calibration data is empty"),
        ([DATA[:0]], "batch 0: input 'x' .* is empty"),
        ([DATA, DATA / 0], "batch 1: input 'x' .* NaN or infinity"),
        ([DATA[:, :2]], "must have 3 channels"),
        ([DATA.permute(0, 2, 3, 1)], "this looks like NHWC"),
        ([DATA[0, 0]], "must have rank 4"),
        ([DATA.byte()], "must have dtype torch.float32, got torch.uint8"),
        (["cat.jpg"], "expected tensors or arrays, got str"),
        ([{"image": DATA}], r"expected the keys \['x'\], got \['image'\]"),
        ([DATA * 1e37], "gives NaN or infinity on the calibration data"),
    ],
)
def test_bad_data_is_refused_with_its_cause(data, message, model):
    with pytest.raises(InputError, match=message):
        quantize(model, data, progress=False)


def test_wrong_shapes_for_a_torch_module_are_refused():
    with pytest.raises(InputError, match=r"does not run on the shape \[16, 3, 12, 12\]"):
        quantize(nn.Linear(5, 2), [DATA], progress=False)


def test_a_long_stream_is_not_held(model):
    alive, most = weakref.WeakSet(), 0

    def stream():
        nonlocal most
        for seed in range(100):
            alive.add(batch := pictures(2, seed))
            most = max(most, len(alive))
            yield batch

    found = report(quantize(model, stream(), samples=16, progress=False))
    assert (found.given, found.fitted, found.held_out) == (200, 14, 2)
    assert most <= 4


@pytest.mark.parametrize("data", [DATA[:1], torch.zeros(4, 3, 12, 12)], ids=["one sample", "all black"])
@pytest.mark.parametrize("options", [{}, {"weights": 4, "activations": None}], ids=["int8", "4-bit"])
def test_poor_data_still_gives_a_model_that_fits_it(data, options, model, converted):
    result = quantize(model, data, progress=False, **options)
    assert distance(in_torch(result, data), in_torch(converted(Mobile)[0], data)) < 0.15
    assert "the samples that it was fitted to" in str(report(result))


def test_several_inputs_and_a_first_axis_of_time():
    class Running(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.linear = nn.Embedding(9, 16), nn.Linear(16, 4)

        def forward(self, ids, x):
            return self.linear((self.table(ids) + x).cumsum(0))

    network, data = Running(), [(torch.randint(9, (6,)), torch.randn(6, 16), "label") for _ in range(24)]
    result = quantize(network, data[1:], progress=False)
    assert report(result).given == 23
    with torch.no_grad():
        assert distance([result(*data[0][:2])], [network(*data[0][:2])]) < 0.05


def test_progress_goes_to_standard_error(model, capsys):
    quantize(model, DATA)
    shown = capsys.readouterr()
    assert "Fitting" in shown.err
    assert not shown.out
