"""A detector with a new head is the one that its framework would build for that number of classes."""

import copy
import pickle

import pytest
import torch
from safetensors.torch import save_file

import mnn_torch
from mnn_torch import cli
from tests.editing.detectors import SIZE, STRIDES, Anchored, AnchorFree, Detector, Flattened, Separate, Shared
from tests.support import oracle
from tests.support.checks import as_tuple, assert_matches

X = torch.rand(1, 3, SIZE, SIZE, generator=torch.Generator().manual_seed(0))
FREE = {"dynamic_axes": {"x": {0: "n", 2: "h", 3: "w"}}}


@pytest.fixture(scope="module")
def convert(tmp_path_factory):
    files = {}

    def file_of(kind, classes=7):
        if (kind, classes) not in files:
            torch.manual_seed(0)
            source, path = kind(classes), tmp_path_factory.mktemp("detector") / "m.mnn"
            options = {"output_names": [f"y{i}" for i, _ in enumerate(as_tuple(source(X)))]}
            options |= FREE if kind in (Shared, Anchored) else {}
            files[kind, classes] = source, oracle.convert_torch(source, {"x": X}, path, **options)
        return files[kind, classes]

    return file_of


def named(model, start):
    return [x.identifier for x in model.layers if x.type == "Convolution" and x.identifier.startswith(start)]


def rebuilt(source, classes, heads):
    """The source network for ``classes``, with its old weights and those of the new heads."""
    network, old = type(source)(classes), source.state_dict()
    state = {key: x for key, x in old.items() if x.shape == network.state_dict()[key].shape}
    for stride, head in zip(STRIDES, heads, strict=True):
        state |= {f"cls_{stride}.weight": head.weight, f"cls_{stride}.bias": head.bias}
    if "prior" in old:  # The background, which a slice sets apart, keeps its own.
        state["prior"] = torch.cat([old["prior"][:1], torch.zeros(classes - 1)])
    network.load_state_dict(state)
    return network


@pytest.mark.parametrize(
    ("kind", "others", "before", "after"),
    [
        *(
            (kind, n, 7, after)
            for kind, n in ((AnchorFree, 0), (Shared, 8), (Anchored, 5))
            for after in (1, 3, 40)
        ),
        (Separate, 0, 1, 3),
        (Separate, 0, 7, 2),
        (AnchorFree, 0, 1, 4),
        (Flattened, 0, 7, 3),
        (Flattened, 0, 7, 11),
    ],
)
def test_the_boxes_stay_and_their_values_change(kind, others, before, after, convert, tmp_path):
    source, path = convert(kind, before)
    model = mnn_torch.load(path)
    heads = mnn_torch.replace_head(
        model, others + after, layer=[named(model, f"cls_{n}")[0] for n in STRIDES]
    )
    network = rebuilt(source, after, heads)
    x = torch.rand(2, 3, 32, 48) if kind in (Shared, Anchored) else X
    expected = as_tuple(network(x))
    expected = [expected[int(spec.name[1:])] for spec in model.output_specs]
    assert_matches(model(x), expected, 1e-5)
    mnn_torch.save(pickle.loads(pickle.dumps(model)), tmp_path / "m.mnn")
    assert_matches(oracle.run(tmp_path / "m.mnn", {"x": x}), expected, 3e-4)
    assert mnn_torch.load(tmp_path / "m.mnn").state_dict().keys() == model.state_dict().keys()


def test_values_that_are_no_classes_keep_their_weights(convert):
    model = mnn_torch.load(convert(Anchored)[1])
    before = model(X)
    mnn_torch.replace_head(model, 5 + 2, layer=named(model, "cls"))
    mnn_torch.replace_head(model, 5 + 7, layer=named(model, "cls"))
    assert_matches(model(X)[..., :5], before[..., :5], 1e-6)
    assert not torch.allclose(model(X)[..., 5:7], before[..., 5:7], atol=1e-3)


def test_the_rest_of_the_model_is_left_as_it_was(convert):
    model = mnn_torch.load(convert(AnchorFree)[1]).double().train().requires_grad_(False)
    stem, seen = next(model.children()), []
    stem.register_forward_hook(lambda *_: seen.append(1))
    before = dict(model.named_parameters())
    heads = mnn_torch.replace_head(model, 2, layer=named(model, "cls"))
    assert {x for x in model.parameters() if x.requires_grad} == set(heads.parameters())
    assert list(before) == [name for name, _ in model.named_parameters()]
    assert all(x is before[name] for name, x in model.named_parameters() if not x.requires_grad)
    assert all(module.training for module in model.modules())
    result = model(torch.cat([X, X]).double())
    assert (result.shape, result.dtype, bool(seen)) == ((2, 6, 80), torch.float64, True)


def test_a_piece_in_half_precision_takes_a_head_and_its_copy_keeps_the_old_one(convert, tmp_path):
    whole = mnn_torch.load(path := convert(Flattened)[1])
    start = next(layer.outputs[0].name for layer in whole.layers if layer.type == "Convolution")
    model = mnn_torch.load(path, inputs=[start], outputs=["y0"]).half()
    other, (x,) = copy.deepcopy(model), model.example_inputs()
    mnn_torch.replace_head(model, 4, layer=named(model, "cls"))
    for item, width in (model, 3), (other, 6):
        mnn_torch.save(item, tmp_path / "m.mnn")
        assert item(x).shape == (1, 176, width)
        assert_matches(item(x).float(), oracle.run(tmp_path / "m.mnn", {start: x.float()}), 2e-3)


def test_summary_shows_the_model_as_it_now_is(convert):
    model = mnn_torch.load(convert(Separate)[1])
    mnn_torch.replace_head(model, 3, layer=named(model, "cls"))
    ours, theirs = mnn_torch.summary(model), mnn_torch.summary(convert(Separate, 3)[1])
    assert (ours.flops, ours.parameters, ours.outputs) == (theirs.flops, theirs.parameters, theirs.outputs)
    assert [x.outputs for x in ours.layers if not x.folded] == [
        x.outputs for x in theirs.layers if not x.folded
    ]


@pytest.mark.parametrize(
    ("kind", "groups"), [(Separate, {"cls": 7, "box": 4, "kps": 10}), (AnchorFree, {"cls": 7, "box": 32})]
)
def test_several_heads_are_listed_as_siblings(kind, groups, convert):
    model = mnn_torch.load(convert(kind)[1])
    with pytest.raises(mnn_torch.MNNError, match=f"has {2 * len(groups)} heads") as raised:
        mnn_torch.replace_head(model, 3)
    lines = str(raised.value).splitlines()[1:]
    assert {line.partition(", feeds '")[0].strip() for line in lines} == {
        f"layer={named(model, start)}: width {width}" for start, width in groups.items()
    }


@pytest.mark.parametrize(
    ("kind", "starts", "width", "message"),
    [
        (AnchorFree, ["cls_8"], 3, "joins the classes with a tensor that keeps the old width"),
        (Flattened, ["cls_8"], 3, "joins the classes with a tensor that keeps the old width"),
        (AnchorFree, ["box"], 16, "spreads the values of a box over several axes"),
        (Separate, ["cls", "box"], 3, "do not give the same values"),
        (Shared, ["cls"], 3, "leaves no class: 8 of the 15 values"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(kind, starts, width, message, convert):
    model = mnn_torch.load(convert(kind)[1])
    before = model(X)
    with pytest.raises(mnn_torch.MNNError, match=message):
        mnn_torch.replace_head(model, width, layer=[name for start in starts for name in named(model, start)])
    assert_matches(model(X), before, 0)


class Undecided(Detector):
    def __init__(self, classes):
        super().__init__(cls=(4 + classes,) * 2)

    def forward(self, x):
        y = torch.cat([y.flatten(2) for _, y in self.maps(x, "cls")], 2)
        return y[:, :4], y[:, 4:]


def test_classes_that_the_graph_does_not_show_have_to_be_named(convert):
    model = mnn_torch.load(convert(Undecided)[1])
    with pytest.raises(mnn_torch.MNNError, match=r"classes=range\(0, 4\) or classes=range\(4, 11\)"):
        mnn_torch.replace_head(model, 12, layer=named(model, "cls"))
    with pytest.raises(mnn_torch.MNNError, match="cuts through the classes"):
        mnn_torch.replace_head(model, 12, layer=named(model, "cls"), classes=range(2, 11))
    mnn_torch.replace_head(model, 12, layer=named(model, "cls"), classes=range(4, 11))
    assert sorted(y.shape[1] for y in model(X)) == [4, 8]


class Picked(Detector):
    """One class, which the graph picks by its position."""

    def __init__(self, classes):
        super().__init__(cls=(5, 5))

    def forward(self, x):
        y = torch.cat([y.flatten(2) for _, y in self.maps(x, "cls")], 2)
        return y[:, :4] * 8, y[:, 4].sigmoid()


def test_coordinates_are_not_taken_for_classes_that_cannot_change(convert):
    model = mnn_torch.load(convert(Picked)[1])
    with pytest.raises(mnn_torch.MNNError, match="picks a single class"):
        mnn_torch.replace_head(model, 7, layer=named(model, "cls"))


class Tied(Detector):
    def __init__(self, classes):
        super().__init__(cls=(classes,) * 2)
        self.cls_16 = self.cls_8

    def forward(self, x):
        return torch.cat([y.flatten(2) for _, y in self.maps(x, "cls")], 2)


def test_a_head_that_the_scales_share_stays_shared(convert, tmp_path):
    model = mnn_torch.load(convert(Tied)[1])
    first, second = mnn_torch.replace_head(model, 2, layer=named(model, "cls"))
    assert first.weight is second.weight
    mnn_torch.save(model, tmp_path / "m.mnn")
    assert_matches(model(X), oracle.run(tmp_path / "m.mnn", {"x": X}), 1e-4)


def test_an_edited_graph_is_never_overwritten(convert):
    model = mnn_torch.load(convert(Separate)[1])
    node = model.graph.find_nodes(op="call_module", target=named(model, "stages")[0])[0]
    with model.graph.inserting_before(node):
        node.args = (model.graph.call_function(torch.neg, node.args),)
    model.recompile()
    before = model(X)
    with pytest.raises(mnn_torch.MNNError, match="replace the head first"):
        mnn_torch.replace_head(model, 14, layer=named(model, "cls"))
    assert_matches(model(X), before, 0)


def test_pack_fits_a_detector_to_its_checkpoint(convert, tmp_path):
    model = mnn_torch.load(path := convert(Anchored)[1])
    mnn_torch.replace_head(model, 8, layer=named(model, "cls"))
    save_file(model.state_dict(), tmp_path / "w.safetensors")
    assert cli.main(["pack", str(path), str(tmp_path / "w.safetensors"), str(tmp_path / "m.mnn")]) == 0
    assert_matches(model(X), oracle.run(tmp_path / "m.mnn", {"x": X}), 3e-4)
