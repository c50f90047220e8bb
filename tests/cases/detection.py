import numpy as np

from mnn_torch.format.schema import (
    DetectionOutput,
    DetectionPostProcessParam,
    OpType,
    PriorBox,
    Proposal,
)
from mnn_torch.format.weights import make_blob
from tests.cases.case import Case, floats

C4 = "NC4HW4"
VARIANCES = (0.1, 0.1, 0.2, 0.2)


def corners(*shape, seed=0):
    low = floats(*shape, 2, low=0, high=0.6, seed=seed)
    return np.concatenate([low, low + floats(*shape, 2, low=0.2, high=0.4, seed=seed + 1)], -1)


def shares(*shape, seed=0):
    return floats(*shape, low=0, seed=seed)


def prior_box(label, layout=C4, parity_only=True, **fields):
    table = PriorBox(**{"min_sizes": (8.0, 13.0), "variances": VARIANCES, "offset": 0.5} | fields)
    shapes = [[(1, 2, 3, 5), (1, 3, 20, 33)], [(1, 2, 4, 7), (1, 3, 30, 41)]]
    first, second = ([floats(*shape) for shape in pair] for pair in shapes)
    options = {"resized": second, "parity_only": parity_only, "no_gradient": True}
    return Case(OpType.PriorBox, table, first, layout, label=label, **options)


PRIOR_BOX = [
    prior_box("flip", parity_only=False, max_sizes=(12.0, 20.0), aspect_ratios=(2, 1, 0.5, 3), flip=True),
    prior_box("clip", aspect_ratios=(2.0, 0.5), clip=True),
    prior_box("steps", step_width=8, step_height=6, offset=0.25),
    prior_box("stored-size", image_width=50, image_height=40),
    prior_box("stored-width", "NCHW", image_width=50),
    prior_box("channels-last", "NHWC"),
]


def ssd_inputs(count, images=1, refine=False):
    priors = np.stack([corners(count), np.broadcast_to(np.float32(VARIANCES), (count, 4))])
    inputs = [floats(images, count * 4, 1, 1), shares(images, count * 3, 1, 1), priors.reshape(1, 2, -1, 1)]
    return inputs + [shares(1, count * 2, 1, 1), floats(1, count * 4, 1, 1, seed=1)] * refine


def ssd(label, inputs, *, parity_only=True, resized=None, reference=None, **fields):
    defaults = {"class_count": 3, "nms_thresholdold": 0.3, "keep_top_k": 100, "confidence_threshold": 0.4}
    options = {"parity_only": parity_only, "resized": resized, "reference": reference}
    table = DetectionOutput(**defaults | fields)
    return Case(OpType.DetectionOutput, table, inputs, C4, label=label, data_dependent=True, **options)


def ssd_by_image(locations, confidences, priors):
    found = [
        ssd("", [x[None], y[None], priors]).expected()[0] for x, y in zip(locations, confidences, strict=True)
    ]
    most = max(rows.shape[2] for rows in found)
    assert most > min(rows.shape[2] for rows in found)
    pads = [((0, 0), (0, 0), (0, most - rows.shape[2]), (0, 0)) for rows in found]
    return np.concatenate([np.pad(x, pad, constant_values=-1) for x, pad in zip(found, pads, strict=True)])


DETECTION_OUTPUT = [
    ssd("", ssd_inputs(20), parity_only=False, resized=ssd_inputs(31)),
    ssd("limited", ssd_inputs(20), keep_top_k=5),
    ssd("thousands", ssd_inputs(1500), nms_thresholdold=0.6, keep_top_k=400),
    ssd("nothing", ssd_inputs(20), confidence_threshold=1.0),
    ssd("ignored-fields", ssd_inputs(20), nms_top_k=2, background_lable=1, code_type=1),
    ssd("refine", ssd_inputs(20, refine=True), objectness_score=0.3),
    ssd("unlimited", ssd_inputs(20), keep_top_k=-1, reference=lambda *x: ssd("", x).expected()),
    ssd("batch", ssd_inputs(20, images=3), reference=ssd_by_image),
]


def tflite_inputs(count, images=1, columns=4):
    anchors = np.concatenate([shares(count, 2), floats(count, 2, low=0.3, high=0.6)], 1)
    return [floats(images, count, 4), shares(images, count, columns, seed=1), anchors]


def tflite(label, inputs, *, parity_only=True, resized=None, reference=None, **fields):
    defaults = {"max_detections": 5, "max_classes_per_detection": 1, "num_classes": 3, "iou_threshold": 0.3}
    table = DetectionPostProcessParam(**defaults | fields, center_size_encoding=(10.0, 9.0, 5.0, 4.0))
    options = {"parity_only": parity_only, "resized": resized, "reference": reference, "data_dependent": True}
    return Case(OpType.DetectionPostProcess, table, inputs, "NHWC", label=label, outputs=4, **options)


def tflite_zero_padded(*inputs, **fields):
    """MNN leaves the rows after the last box unwritten."""
    *tables, count = tflite("", inputs, **fields).expected()
    for table in tables:
        table[:, int(count[0]) :] = 0
    return [*tables, count]


def tflite_by_image(encodings, scores, anchors):
    found = [
        tflite("", [x[None], y[None], anchors]).expected() for x, y in zip(encodings, scores, strict=True)
    ]
    return [np.concatenate(parts) for parts in zip(*found, strict=True)]


def tflite_by_class(encodings, scores, anchors):
    """TFLite's regular mode, from one run of MNN for each class."""
    runs = [
        tflite("", [encodings, scores[..., [label]], anchors], num_classes=1, max_detections=2).expected()
        for label in (1, 2, 3)
    ]
    boxes, _, best = (np.concatenate(parts, 1) for parts in zip(*(run[:3] for run in runs), strict=True))
    order = np.argsort(-best[0])[:5]
    return boxes[:, order], np.float32([order // 2]), best[:, order], np.float32([5])


def tflite_two_classes(encodings, scores, anchors):
    """TFLite lists each box once for each of its best classes."""
    boxes, _, best, count = tflite("", [encodings, scores, anchors]).expected()
    rows = scores[0, [np.flatnonzero(scores[0, :, 1:].max(1) == score)[0] for score in best[0]], 1:]
    labels = np.argsort(-rows)[:, :2]
    second = np.take_along_axis(rows, labels, 1).reshape(1, -1)
    return boxes.repeat(2, 1), np.float32(labels.reshape(1, -1)), second, count


FEW = {"max_detections": 30, "nms_score_threshold": 0.8}
ENCODINGS, SCORES, ANCHORS = tflite_inputs(60)
POST_PROCESS = [
    tflite("", tflite_inputs(20), parity_only=False, resized=tflite_inputs(31)),
    tflite("no-background", tflite_inputs(20, columns=3)),
    tflite("keypoints", [floats(1, 60, 6), SCORES, ANCHORS]),
    tflite("quantised-scores", [ENCODINGS, np.ceil(SCORES * 4) / 4, ANCHORS], max_detections=10),
    tflite("few", tflite_inputs(20), reference=lambda *x: tflite_zero_padded(*x, **FEW), **FEW),
    tflite("batch", tflite_inputs(20, images=2), reference=tflite_by_image),
    tflite(
        "regular", tflite_inputs(20), reference=tflite_by_class, use_regular_nms=True, detections_per_class=2
    ),
    tflite("two-classes", tflite_inputs(20), reference=tflite_two_classes, max_classes_per_detection=2),
]


def rpn_inputs(height, width, images=1):
    info = np.float32([[height * 8, width * 8, 1.5]] * images)[..., None, None]
    return [shares(images, 12, height, width), floats(images, 24, height, width) / 2, info]


def rpn(label, inputs, *, outputs=2, parity_only=True, resized=None, reference=None, **fields):
    anchors = {"ratios": make_blob(np.float32([0.5, 1, 2])), "scales": make_blob(np.float32([1, 2]))}
    defaults = {"feat_stride": 8, "base_size": 9, "after_nms_top_n": 10, "nms_threshold": 0.5, "min_size": 6}
    options = {"parity_only": parity_only, "resized": resized, "reference": reference, "outputs": outputs}
    table = Proposal(**anchors | defaults | fields)
    return Case(OpType.Proposal, table, inputs, C4, label=label, data_dependent=True, **options)


def rpn_by_image(*inputs):
    found = [rpn("", [x[[image]] for x in inputs]).expected() for image in range(2)]
    found[1][0][:, 0] = 1
    return [np.concatenate(parts) for parts in zip(*found, strict=True)]


PROPOSAL = [
    rpn("", rpn_inputs(3, 5), parity_only=False, resized=rpn_inputs(6, 4)),
    rpn("few", rpn_inputs(3, 5), outputs=1, pre_nms_top_n=7),
    rpn("small", rpn_inputs(2, 1), after_nms_top_n=20),
    rpn("batch", rpn_inputs(3, 5, images=2), reference=rpn_by_image),
]

CASES = [*PRIOR_BOX, *DETECTION_OUTPUT, *POST_PROCESS, *PROPOSAL]
