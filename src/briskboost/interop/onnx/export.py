"""Write a `Model` in the ONNX format. docs/serving.md lists its inputs and outputs."""

from pathlib import Path

import numpy as np

from briskboost.interop.onnx.features import OnnxFeatureBuilder
from briskboost.interop.onnx.graph import OnnxGraphBuilder, OnnxTensor
from briskboost.interop.onnx.links import add_inverse_link, add_offset_input
from briskboost.losses import Gaussian, Loss
from briskboost.model.model import Model
from briskboost.utils.atomic_write import write_atomically


def write_onnx(model: Model, path: Path) -> None:
    graph = OnnxGraphBuilder()
    raw_predictions = OnnxFeatureBuilder(graph, model.schema).add_raw_predictions(model.ensemble)
    if model.has_offset:
        raw_predictions += add_offset_input(model.loss, graph)
    if model.is_classifier:
        _add_classes(model, raw_predictions)
    else:
        _add_predictions(model.loss, raw_predictions)
    write_atomically(path, [graph.to_bytes()])


def _add_predictions(loss: Loss, raw_predictions: OnnxTensor) -> None:
    graph, predictions = raw_predictions.graph, add_inverse_link(loss, raw_predictions)
    if loss.n_outputs > 1 and not isinstance(loss, Gaussian):
        graph.add_output("prediction", predictions, np.float64, loss.n_outputs)
        return
    for index, name in enumerate(["prediction", "std"][: loss.n_outputs]):
        graph.add_output(name, predictions.select_columns(index), np.float64)


def _add_classes(model: Model, raw_predictions: OnnxTensor) -> None:
    graph, classes = raw_predictions.graph, model.classes
    is_binary = model.loss.n_outputs == 1
    if is_binary or model.is_multilabel:
        class_indices = raw_predictions.apply("Greater", model.decision_threshold).cast(np.int64)
    else:
        class_indices = raw_predictions.apply("ArgMax", axis=1)
    if is_binary:
        raw_predictions *= [-1.0, 1.0]
    if model.is_multilabel:
        graph.add_output("label", class_indices, np.int64, len(classes))
    else:
        is_text = all(isinstance(label, str) for label in classes)
        classes = np.array(classes.tolist(), object if is_text else None)
        if not (is_text or classes.dtype.kind in "biuf"):
            raise ValueError("ONNX cannot hold these classes: they must be text or numbers.")
        labels = graph.add_node("Gather", classes, class_indices.select_columns(0))
        graph.add_output("label", labels, classes.dtype)
    graph.add_output(
        "probabilities", add_inverse_link(model.loss, raw_predictions), np.float64, len(classes)
    )
