"""The losses' inverse links and offsets as ONNX operators."""

import numpy as np

from briskboost import losses
from briskboost.interop.onnx.graph import OnnxGraphBuilder, OnnxTensor
from briskboost.jit.math import MAX_EXPONENT
from briskboost.losses import Loss
from briskboost.losses.gaussian import LOG_STD_LIMIT
from briskboost.losses.links import MIN_EXPECTILE_GAP


def add_inverse_link(loss: Loss, raw_predictions: OnnxTensor) -> OnnxTensor:
    """Add the nodes that map `raw_predictions` to predictions.

    Dispatch is on the method `inverse_link` and not on the class, because a subclass may override
    it.
    """
    if isinstance(loss, losses.SeveralTargets):
        return add_inverse_link(loss.losses[0], raw_predictions)
    method = type(loss).inverse_link
    if method is Loss.inverse_link:
        return _invert_link(loss.link, raw_predictions, loss.n_outputs)
    if method is losses.MulticlassLogLoss.inverse_link:
        return raw_predictions.apply("Softmax", axis=1)
    if method is losses.Exponential.inverse_link:
        return _invert_link("logit", raw_predictions * 2.0)
    if method is losses.Quantile.inverse_link:
        return _invert_link("quantiles", raw_predictions, loss.n_outputs)
    if method is losses.Gaussian.inverse_link and isinstance(loss, losses.Gaussian):
        log_std = raw_predictions.select_columns([1]).apply("Clip", -LOG_STD_LIMIT, LOG_STD_LIMIT)
        columns = [raw_predictions.select_columns([0]), log_std.apply("Exp")]
        return raw_predictions.graph.concatenate_columns(columns) * loss.unit
    if method is losses.AcceleratedFailureTime.inverse_link:
        return _invert_link("log", raw_predictions + np.log(loss.inverse_link(np.zeros((1, 1)))))
    raise ValueError(f"{loss!r} overrides inverse_link, so it cannot be exported to ONNX.")


def _invert_link(link: str, raw_predictions: OnnxTensor, n_outputs: int = 1) -> OnnxTensor:
    """Add the operators of `INVERSE_LINKS[link]`."""
    match link:
        case "identity":
            return raw_predictions
        case "log":
            return raw_predictions.apply("Min", MAX_EXPONENT).apply("Exp")
        case "logit":  # ONNX Runtime's Sigmoid rounds small probabilities to zero.
            return (_invert_link("log", raw_predictions * -1.0) + 1.0).apply("Reciprocal")
        case "log1p":
            return _invert_link("log", raw_predictions) - 1.0
        case "signed_sqrt":
            return raw_predictions * raw_predictions.apply("Abs")
        case "log_expm1":  # ONNX Runtime's Softplus has no float64 kernel.
            positive_part = raw_predictions.apply("Max", 0.0)
            exponential = (raw_predictions.apply("Abs") * -1.0).apply("Exp")
            return positive_part + (exponential + 1.0).apply("Log")
        case "quantiles":
            if n_outputs == 1:
                return raw_predictions
            return raw_predictions.apply("TopK", [n_outputs], largest=0)
        case "expectiles":
            gaps = _invert_link("log_expm1", raw_predictions) + MIN_EXPECTILE_GAP
            is_first_output = np.arange(n_outputs) == 0
            increments = raw_predictions.graph.add_node(
                "Where", is_first_output, raw_predictions, gaps
            )
            return increments.apply("CumSum", 1)
        case "step":
            return raw_predictions.apply("Greater", 0.0).cast(np.float64)
        case "binary_step":
            is_positive = _invert_link("step", raw_predictions.select_columns([1]))
            return is_positive * [-1.0, 1.0] + [1.0, 0.0]
    raise ValueError(f"link={link!r} cannot be exported to ONNX.")


def add_offset_input(loss: Loss, graph: OnnxGraphBuilder) -> OnnxTensor:
    """Declare the input `offset`, and return the term that it adds to the raw predictions."""
    supported_classes = Loss, losses.MulticlassLogLoss, losses.Gaussian
    if type(loss).raw_offset not in [cls.raw_offset for cls in supported_classes]:
        raise ValueError(f"{loss!r} overrides raw_offset, so it cannot be exported to ONNX.")
    if loss.n_outputs > 1 and not isinstance(loss, losses.Gaussian):
        return graph.add_input("offset", np.float64, loss.n_outputs)
    offset = graph.add_input("offset", np.float64).apply("Unsqueeze", [1])
    return offset * loss.raw_offset(np.ones((1, 1)))
