"""Search for parameters by cross-validation, with shared work cached between the candidates."""

import itertools
import math
import time
from collections.abc import Iterator, Mapping
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import joblib
import numpy as np
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.callback import with_callbacks
from sklearn.model_selection import ParameterGrid, ParameterSampler, check_cv
from sklearn.utils import indexable
from sklearn.utils.parallel import Parallel, delayed

from briskboost.data.arguments import warn_if_index_permuted
from briskboost.data.dataframes import make_indexable
from briskboost.estimators.base import BaseGradientBoosting
from briskboost.estimators.fit_cache import CacheKey, FitCache
from briskboost.utils.sklearn_private import (
    BaseSearchCV,
    Interval,
    check_method_params,
    fit_and_score,
    get_parameter_constraints,
    insert_error_scores,
    unwrap_multimetric_scorer,
    warn_or_raise_about_fit_failures,
)

Candidate = dict[str, Any]
Result = dict[str, Any]
_MAX_DRAWS = 100_000


class BoostingSearchCV(BaseSearchCV):
    """Search for parameters as `GridSearchCV` does, with the same scores, in less time.

    Each fold is encoded and binned once, and candidates that differ only in `n_estimators` share
    one fit.

    Parameters
    ----------
    estimator : estimator
        One of the four estimators, or a pipeline that contains one.
    param_grid : dict or list of dict
        The values of each parameter. With `n_iter` or `time_budget`, also SciPy distributions.
    scoring : str, callable, list or dict, default=None
        The metric or metrics. None uses the estimator's `score`.
    n_jobs : int, default=None
        The number of processes that fit candidates. None means 1.
    refit : bool, str or callable, default=True
        Whether to fit the best candidate on all rows. With several metrics, the one to rank by.
    cv : int, splitter or iterable of splits, default=None
        The cross-validation. None means 5 folds.
    verbose : int, default=0
        How much to print about each fit.
    pre_dispatch : int or str, default="2*n_jobs"
        The number of tasks that are dispatched ahead.
    error_score : float or "raise", default=np.nan
        The score of a candidate whose fit fails.
    return_train_score : bool, default=False
        Whether `cv_results_` includes the scores on the training rows.
    n_iter : int, default=None
        Draw this many candidates at random, instead of trying the whole grid.
    time_budget : float, default=None
        Draw candidates at random for about this many seconds, not counting the refit.
    random_state : int, RandomState or None, default=0
        The seed of those draws.

    Attributes
    ----------
    cv_results_ : dict of ndarray
        The parameters, scores and times of each candidate.
    best_estimator_ : estimator
        The best candidate fitted on all rows, if `refit` is set.
    best_params_ : dict
        The parameters of the best candidate.
    best_score_ : float
        Its mean test score.
    best_index_ : int
        Its index in `cv_results_`.
    scorer_ : callable or dict
        The scorer, or the scorers by name.
    n_splits_ : int
        The number of splits.
    refit_time_ : float
        The duration of the refit, in seconds.
    multimetric_ : bool
        Whether there are several metrics.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = get_parameter_constraints(BaseSearchCV) | {
        "param_grid": [dict, list],
        "n_iter": [Interval(Integral, 1, None, closed="left"), None],
        "time_budget": [Interval(Real, 0, None, closed="neither"), None],
        "random_state": ["random_state"],
    }

    def __init__(
        self,
        estimator: BaseEstimator,
        param_grid: Mapping[str, Any] | list[Mapping[str, Any]],
        *,
        scoring: Any = None,
        n_jobs: int | None = None,
        refit: Any = True,
        cv: Any = None,
        verbose: int = 0,
        pre_dispatch: int | str = "2*n_jobs",
        error_score: float | str = np.nan,
        return_train_score: bool = False,
        n_iter: int | None = None,
        time_budget: float | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        super().__init__(
            estimator,
            scoring=scoring,
            n_jobs=n_jobs,
            refit=refit,
            cv=cv,
            verbose=verbose,
            pre_dispatch=pre_dispatch,
            error_score=error_score,
            return_train_score=return_train_score,
        )
        self.param_grid = param_grid
        self.n_iter = n_iter
        self.time_budget = time_budget
        self.random_state = random_state

    @with_callbacks
    def fit(self, X: Any, y: Any = None, **params: Any) -> Self:
        """Evaluate the candidates on each split, and refit the best one.

        Parameters
        ----------
        X : table of shape (n_rows, n_columns)
            The rows.
        y : array-like, default=None
            The targets.
        **params
            Passed to the estimator's `fit`, the scorer and the splitter, as in `GridSearchCV`.

        Returns
        -------
        self
            The fitted search.
        """
        self._validate_params()
        scorer, refit_metric = self._get_scorers()
        context = self._init_callback_context(max_subtasks=1 + bool(self.refit))
        row_arguments = {name: params.get(name) for name in ("sample_weight", "offset", "groups")}
        warn_if_index_permuted(X=X, y=y, **row_arguments)
        X, y = indexable(make_indexable(X), y)
        routed = self._get_routed_params_for_fit(check_method_params(X, params=params))
        hook_arguments = {"estimator": self, "X": X, "y": y}
        begin_arguments = hook_arguments | {"metadata": routed.callback.on_fit_task_begin}
        end_arguments = hook_arguments | {"metadata": routed.callback.on_fit_task_end}
        context.call_on_fit_task_begin(**begin_arguments)
        splitter = check_cv(self.cv, y, classifier=is_classifier(self.estimator))
        splits = list(splitter.split(X, y, **routed.splitter.split))
        options = {
            "scorer": scorer,
            "fit_params": routed.estimator.fit,
            "score_params": routed.scorer.score,
            "return_train_score": self.return_train_score,
            "return_times": True,
            "error_score": self.error_score,
            "verbose": self.verbose,
            "caller": self,
            "callback_params": routed.callback,
        }
        candidates, results = self._search_candidates(context, splits, X, y, options)
        if not results:
            raise ValueError("Nothing was fitted: param_grid or cv is empty.")
        warn_or_raise_about_fit_failures(results, self.error_score)
        if callable(self.scoring):
            insert_error_scores(results, self.error_score)

        self.multimetric_ = isinstance(results[0]["test_scores"], dict)
        if callable(self.scoring) and self.multimetric_:
            self._check_refit_for_multimetric(results[0]["test_scores"])
            refit_metric = self.refit
        self.n_splits_ = len(splits)
        self.cv_results_ = self._format_results(candidates, len(splits), results)
        self.scorer_ = unwrap_multimetric_scorer(scorer)
        if self.refit or not self.multimetric_:
            self.best_index_ = self._select_best_index(self.refit, refit_metric, self.cv_results_)
            self.best_params_ = candidates[self.best_index_]
            if not callable(self.refit):
                self.best_score_ = self.cv_results_[f"mean_test_{refit_metric}"][self.best_index_]
        if self.refit:
            start = time.perf_counter()
            best = clone(self.estimator).set_params(**clone(self.best_params_, safe=False))
            refit_context = context.subcontext(task_name="refit-with-best-params")
            with refit_context.propagate_callback_context(best):
                refit_context.call_on_fit_task_begin(**begin_arguments)
                self.best_estimator_ = best.fit(X, y, **routed.estimator.fit)
            self.refit_time_ = time.perf_counter() - start
            if hasattr(best, "feature_names_in_"):
                self.feature_names_in_ = best.feature_names_in_
            refit_context.call_on_fit_task_end(**end_arguments)
        context.call_on_fit_task_end(**end_arguments)
        return self

    def _search_candidates(
        self, root_context: Any, splits: list[Any], X: Any, y: Any, options: Any
    ) -> tuple[list[Candidate], list[Result]]:
        """Evaluate every batch, with the same callback tasks as `GridSearchCV`."""
        context = root_context.subcontext(
            task_name="search",
            max_subtasks=None if self.time_budget else self._count_candidates() * len(splits),
            sequential_subtasks=False,
        ).call_on_fit_task_begin(estimator=self)
        candidates: list[Candidate] = []
        results: list[Result] = []
        for batch in self._generate_batches():
            candidates += batch
            contexts = [
                context.subcontext(task_name="candidate-split-evaluation", task_id=task_id)
                for task_id in range(len(results), len(candidates) * len(splits))
            ]
            results += self._evaluate_batch(batch, splits, contexts, X, y, options)
        context.call_on_fit_task_end(estimator=self)
        return candidates, results

    def _count_candidates(self) -> int:
        if self.n_iter is None and self.time_budget is None:
            return len(ParameterGrid(self.param_grid))
        return len(ParameterSampler(self.param_grid, self.n_iter or _MAX_DRAWS))

    def _generate_batches(self) -> Iterator[list[Candidate]]:
        """Under a time budget, each batch's size is estimated from the elapsed time."""
        if self.n_iter is None and self.time_budget is None:
            yield list(ParameterGrid(self.param_grid))
            return
        n_iter = self._count_candidates()
        draws = iter(ParameterSampler(self.param_grid, n_iter, random_state=self.random_state))
        start, n_done, batch_size = time.perf_counter(), 0, 1 if self.time_budget else n_iter
        while batch := list(itertools.islice(draws, batch_size)):
            yield batch
            n_done, elapsed = n_done + len(batch), time.perf_counter() - start
            n_remaining = n_done * max(0, (self.time_budget or 0) - elapsed) / elapsed
            batch_size = min(n_done, round(n_remaining / 2))

    def _evaluate_batch(
        self,
        candidates: list[Candidate],
        splits: list[Any],
        contexts: list[Any],
        X: Any,
        y: Any,
        options: Any,
    ) -> list[Result]:
        """Return a result for each candidate on each split, in that order, as in `contexts`."""
        groups = _group_candidates(candidates)
        n_jobs = joblib.effective_n_jobs(self.n_jobs)
        n_chunks = min(len(groups), n_jobs // math.gcd(n_jobs, len(splits)))
        chunks = [list(itertools.chain(*groups[i::n_chunks])) for i in range(n_chunks)]
        tasks = list(itertools.product(chunks, range(len(splits))))
        task_results = Parallel(n_jobs=self.n_jobs, pre_dispatch=self.pre_dispatch)(
            delayed(_fit_sequentially)(
                self.estimator,
                [(candidates[i], contexts[i * len(splits) + split]) for i in chunk],
                X,
                y,
                splits[split],
                options,
            )
            for chunk, split in tasks
        )
        results_by_task = {
            (index, split): result
            for (chunk, split), results in zip(tasks, task_results, strict=True)
            for index, result in zip(chunk, results, strict=True)
        }
        return [results_by_task[key] for key in sorted(results_by_task)]


def _group_candidates(candidates: list[Candidate]) -> list[list[int]]:
    """Group the indices of candidates that differ only in rounds, longest first.

    Groups with the same bins are adjacent.
    """

    def count_rounds(index: int) -> int:
        values = (
            value for name, value in candidates[index].items() if name.endswith("n_estimators")
        )
        return sum(int(value) for value in values if isinstance(value, Integral))

    groups: dict[CacheKey, list[int]] = {}
    for index in sorted(range(len(candidates)), key=count_rounds, reverse=True):
        groups.setdefault(CacheKey.from_candidate(candidates[index]), []).append(index)
    return [groups[key] for key in sorted(groups)]


def _fit_sequentially(
    estimator: BaseEstimator,
    tasks: list[tuple[Candidate, Any]],
    X: Any,
    y: Any,
    split: Any,
    options: Any,
) -> list[Result]:
    cache, rows = FitCache(), {"train": split[0], "test": split[1]}
    results = []
    for candidate, context in tasks:
        candidate_estimator, key = clone(estimator), CacheKey.from_candidate(candidate)
        for path, step in {"": candidate_estimator, **candidate_estimator.get_params()}.items():
            if isinstance(step, BaseGradientBoosting):
                step.attach_fit_cache(cache, key._replace(path=path))
        results.append(
            fit_and_score(
                candidate_estimator,
                X,
                y,
                parameters=candidate,
                callback_ctx=context,
                **rows,
                **options,
            )
        )
    return results
