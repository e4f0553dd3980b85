from sklearn.base import clone
from sklearn.utils.estimator_checks import parametrize_with_checks

from briskboost import GradientBoostingClassifier, GradientBoostingRegressor


def get_expected_failures(estimator):
    if estimator.min_samples_leaf == 1:
        return {}
    reason = "min_samples_leaf counts rows, so a repeated row is not equivalent to a weighted one"
    return {
        f"check_sample_weight_equivalence_on_{layout}_data": reason
        for layout in ("dense", "sparse")
    }


@parametrize_with_checks(
    [
        estimator_class(**parameters)
        for estimator_class in (GradientBoostingRegressor, GradientBoostingClassifier)
        for parameters in ({}, {"n_estimators": 30, "min_samples_leaf": 1})
    ],
    expected_failed_checks=get_expected_failures,
    xfail_strict=False,  # On the check's 15 rows of noise, both fits may equal the baseline.
)
def test_estimator_passes_scikit_learn_check(estimator, check):
    if "sample_weight_equivalence" in check.func.__name__:
        # The check sets `cv`, which is rejected without early stopping.
        estimator = clone(estimator).set_params(n_iter_no_change=30)
    check(estimator)
