"""SHAP values of a `Model`, in the user's units and in the column order of `X`."""

from weakref import WeakKeyDictionary

import numpy as np

from briskboost.data.matrix import RowSubset
from briskboost.data.table import TableLike
from briskboost.explain.explainer import Explainer
from briskboost.losses import AcceleratedFailureTime, Gaussian
from briskboost.model.model import Model
from briskboost.predictor.predictor import Predictor, squeeze_outputs
from briskboost.utils.dtypes import Floats

# Creating an Explainer takes longer than explaining a row. This cache is never pickled or copied.
_EXPLAINERS: WeakKeyDictionary[Model, Explainer] = WeakKeyDictionary()


def get_explainer(model: Model) -> Explainer:
    explainer = _EXPLAINERS.get(model)
    if explainer is None:
        explainer = _EXPLAINERS[model] = Explainer(model.ensemble, model.schema)
    return explainer


def compute_shap_values(predictor: Predictor, X: TableLike, interactions: bool = False) -> Floats:
    """Return shape (n_rows, n_columns[, n_columns][, n_outputs]), for the columns of `X`."""
    model = predictor.model
    if (features := predictor.encode_small_batch(X)) is not None:
        indices = predictor.row_encoder.locate_columns(X)
        n_columns = len(indices) if type(X) is list else X.shape[1]
    else:
        table = predictor.read_table(X)
        features, indices = predictor.encode_table(table), model.schema.locate_columns(table)
        n_columns = table.shape[1]
    explainer = get_explainer(model)
    values = explainer.explain(
        RowSubset(features), interactions, indices, n_columns, predictor.n_jobs
    )
    return squeeze_outputs(_scale_outputs(model, values))


def explain_features(model: Model, features: RowSubset, n_jobs: int | None) -> Floats:
    """Return the SHAP values of encoded rows, of shape (n_rows, model.n_columns, n_outputs)."""
    n_columns = model.n_columns
    values = get_explainer(model).explain(features, False, range(n_columns), n_columns, n_jobs)
    return _scale_outputs(model, values)


def compute_expected_values(model: Model) -> Floats:
    """Return the mean raw prediction of the training rows without offsets, for each output."""
    means, loss = get_explainer(model).expected_value.copy(), model.loss
    if isinstance(loss, Gaussian):
        means[1] += np.log(loss.scale or 1.0)
    elif isinstance(loss, AcceleratedFailureTime):
        # The prediction is the median time, which includes the median of the noise.
        means += loss.median_noise * loss.parameters
    return _scale_outputs(model, means)


def _scale_outputs(model: Model, values: Floats) -> Floats:
    if isinstance(model.loss, Gaussian):
        values *= model.output_scales
    return values
