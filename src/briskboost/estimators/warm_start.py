"""Continue a fitted model, and check that the new fit is compatible with its trees."""

import math
from dataclasses import replace

from briskboost.boosting.config import TrainingConfig
from briskboost.features.categories import find_unused_categories, relearn_labels
from briskboost.features.imported import ImportedSchema
from briskboost.features.schema import AnyTable, Schema
from briskboost.losses import Loss
from briskboost.model.ensemble import Ensemble
from briskboost.model.model import Model
from briskboost.utils.dtypes import Integers


def relearn_schema(schema: Schema, table: AnyTable, rows: slice | Integers) -> Schema:
    """Return `schema` as a first fit on `rows` would learn it, with the labels that it dropped."""
    if isinstance(schema, ImportedSchema):
        raise ValueError(f"warm_start cannot continue a model that {schema.library} trained.")
    return relearn_labels(schema, table, rows)


def restore_unused_columns(model: Model, relearned: Schema) -> Schema:
    """Return the schema of `model`, with the `relearned` encoders of categories it never reads."""
    encoders = list(model.schema.encoders)
    for column in find_unused_categories(model.schema, model.ensemble.find_used_features()):
        encoders[column] = relearned.encoders[column]
    return replace(model.schema, encoders=encoders)


def restore_ensemble(model: Model, schema: Schema) -> Ensemble:
    """Return the ensemble as training left it, with the feature indices of `schema`.

    A restored column may have a different number of features than it had in `model.schema`.
    """
    ensemble = model.ensemble
    if model.unadjusted_baseline is not None:
        ensemble = replace(ensemble, baseline_prediction=model.unadjusted_baseline)
    old_indices, new_indices = model.schema.transformer_indices, schema.transformer_indices
    shifts = new_indices.searchsorted(old_indices) - old_indices.searchsorted(old_indices)
    if not shifts.any():
        return ensemble
    nodes = ensemble.nodes.copy()
    nodes["feature"] += shifts[nodes["feature"]]
    return replace(ensemble, nodes=nodes)


def get_score_history(model: Model | None) -> tuple[list[float], list[float]]:
    """Return the training and validation scores of the rounds that `model` has."""
    if model is None:
        return [], []
    n_rounds = model.ensemble.n_rounds
    unknown = [math.nan] * n_rounds
    if model.members:  # Its scores are those of one trial, not of the rounds that it kept.
        return unknown, list(unknown)
    return list(model.train_scores[:n_rounds]), list(model.validation_scores[:n_rounds]) or unknown


def check_same_loss(model: Model, loss: Loss) -> None:
    if model.requested_loss not in (None, repr(loss)):
        raise ValueError(f"warm_start cannot change the loss {model.requested_loss} to {loss!r}.")


def check_same_holdout(model: Model, holdout_digest: str | None) -> None:
    if holdout_digest not in (None, model.holdout_digest):
        raise ValueError(
            "warm_start would stop early on rows that the model may have been fitted to. "
            "Hold out the same rows as before, or give X_val and y_val, or set n_estimators "
            "above n_estimators_ and leave n_iter_no_change unset."
        )


def check_compatible(model: Model, max_rounds: int, schema: Schema, config: TrainingConfig) -> None:
    ensemble = model.ensemble
    if max_rounds < ensemble.n_rounds:
        raise ValueError(
            f"n_estimators is {max_rounds}, but warm_start continues a model "
            f"that has {ensemble.n_rounds} rounds already."
        )
    if not schema.has_same_statistics(model.schema, ensemble.find_used_features()):
        raise ValueError(
            "warm_start needs the same training rows as before, because the trees so far "
            "read target statistics of a column with many categories. A model from a file of "
            "format version 1 or 2 has other statistics, and must be refitted."
        )
    if ensemble.leaf_width != config.tree_params.leaf_width:
        raise ValueError("warm_start cannot change vector_leaves.")
    if config.constraints_digest != model.constraints_digest:
        raise ValueError("warm_start cannot change monotonic_cst or interaction_cst.")
