"""Record the scores of each round, decide on early stopping, and report progress."""

import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from briskboost.utils.dtypes import Floats

_LONG_FIT_SECONDS = 1.0
_REDRAW_INTERVAL_SECONDS = 0.1
_LOG_INTERVAL_SECONDS = 5.0


@dataclass(frozen=True)
class Progress:
    """The state of a fit after one round, which is passed to each of `callbacks`.

    If a callback returns True, the fit stops after that round.

    Parameters
    ----------
    n_rounds : int
        The number of completed rounds.
    max_rounds : int
        The maximum number of rounds. Early stopping can end the fit sooner.
    train_score : float
        The loss on the training rows, as in `train_score_`.
    validation_score : float or None
        The loss on the validation rows, or the value of `scoring` if that is set. None if there
        are no validation rows.
    stage : str, default=""
        The model that an automatic fit is training, such as "trial" or "member 1 of 3". Rounds are
        counted separately for each model. Empty in a fit of a single model.

    Examples
    --------
    >>> def stop_at_low_loss(progress):
    ...     return progress.train_score < 0.01
    >>> stop_at_low_loss(Progress(5, 100, train_score=0.2, validation_score=None))
    False
    """

    n_rounds: int
    max_rounds: int
    train_score: float
    validation_score: float | None
    stage: str = ""


Callback = Callable[[Progress], bool | None]
Scorer = Callable[[Floats], float]
"""Maps the validation rows' raw predictions to a score. Higher is better."""
RawPredictionsGetter = Callable[[], Floats]
"""Returns the validation rows' current raw predictions. It is called only for a `Scorer`."""


class TrainingMonitor:
    """Records the scores of one model, calls the callbacks, and decides on early stopping.

    `train_scores` and `validation_scores` hold the history of any existing rounds, and are appended
    to. `score_factor` converts a loss to its reported score. Early stopping is disabled if
    `n_iter_no_change` is None.
    """

    def __init__(
        self,
        max_rounds: int,
        n_iter_no_change: int | None,
        score_factor: float,
        callbacks: Sequence[Callback],
        train_scores: list[float],
        validation_scores: list[float],
        scorer: Scorer | None = None,
    ) -> None:
        self.max_rounds, self.scorer = max_rounds, scorer
        self.train_scores, self.validation_scores = train_scores, validation_scores
        self.rounds_to_keep = len(train_scores)
        self.validation_losses: list[float] = []
        """The value that early stopping minimizes, for each new round."""
        self._n_iter_no_change, self._score_factor = n_iter_no_change, score_factor
        self._callbacks, self._best_loss = callbacks, math.inf

    @property
    def best_validation_score(self) -> float:
        return self.validation_scores[self.rounds_to_keep - 1]

    def record_initial_loss(
        self, validation_loss: float, get_raw_predictions: RawPredictionsGetter
    ) -> None:
        """Under a warm start, set the loss that new rounds must improve on to be kept."""
        if self.train_scores:
            self._best_loss, _ = self._evaluate_validation(validation_loss, get_raw_predictions)

    def record_round(
        self, train_loss: float, validation_loss: float, get_raw_predictions: RawPredictionsGetter
    ) -> bool:
        """Record a round's losses and call the callbacks. Return whether training should stop."""
        if not math.isfinite(train_loss):
            raise FloatingPointError("The training loss overflowed. Try a lower learning_rate.")
        validation_loss, score = self._evaluate_validation(validation_loss, get_raw_predictions)
        self.train_scores.append(self._score_factor * train_loss)
        n_iter_no_change = self._n_iter_no_change
        if n_iter_no_change is not None and math.isnan(score):
            raise ValueError("The validation score is NaN, so early stopping cannot use it.")
        self.validation_scores.append(score)
        self.validation_losses.append(validation_loss)
        n_rounds = len(self.train_scores)
        if n_iter_no_change is None or validation_loss < self._best_loss:
            self._best_loss, self.rounds_to_keep = validation_loss, n_rounds
        should_stop = (
            n_iter_no_change is not None and n_rounds - self.rounds_to_keep >= n_iter_no_change
        )
        if self._callbacks:
            validation_score = None if math.isnan(score) else score
            progress = Progress(n_rounds, self.max_rounds, self.train_scores[-1], validation_score)
            for callback in self._callbacks:
                should_stop |= bool(callback(progress))
        return should_stop

    def _evaluate_validation(
        self, validation_loss: float, get_raw_predictions: RawPredictionsGetter
    ) -> tuple[float, float]:
        """Return the value that early stopping minimizes, and the score that is reported."""
        if self.scorer is None:
            return validation_loss, self._score_factor * validation_loss
        score = self.scorer(get_raw_predictions())
        return -score, score


@contextmanager
def open_progress_display(verbose: int | None) -> Iterator[list[Callback]]:
    """Yield the callbacks that display progress for `verbose`.

    If `verbose` is None, only long fits are displayed, and only in a terminal or notebook.
    """
    is_interactive = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if is_interactive and (verbose or verbose is None):
        with ExitStack() as stack:
            yield [_ProgressBar(stack, 0.0 if verbose else _LONG_FIT_SECONDS)]
    elif verbose:
        logger = _ProgressLogger()
        yield [logger]
        logger.flush()
    else:
        yield []


class _ProgressBar:
    """A progress bar that appears after `delay_seconds`, and is closed by `stack`."""

    def __init__(self, stack: ExitStack, delay_seconds: float) -> None:
        self._stack = stack
        self._next_draw_time = time.monotonic() + delay_seconds
        self._draw_bar: Callback | None = None

    def __call__(self, progress: Progress) -> None:
        if time.monotonic() >= self._next_draw_time:
            self._draw_bar = self._draw_bar or self._open_bar(progress.max_rounds)
            self._draw_bar(progress)
            self._next_draw_time = time.monotonic() + _REDRAW_INTERVAL_SECONDS

    def _open_bar(self, max_rounds: int) -> Callback:
        """Start the bar, and return the function that redraws it."""
        import rich.console
        import rich.progress

        bar = rich.progress.Progress(
            rich.progress.BarColumn(),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TimeRemainingColumn(),
            rich.progress.TextColumn("{task.description}"),
            console=rich.console.Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        task = self._stack.enter_context(bar).add_task("", total=max_rounds)
        return lambda progress: bar.update(
            task,
            total=progress.max_rounds,
            completed=progress.n_rounds,
            description=_format_scores(progress),
            refresh=True,
        )


class _ProgressLogger:
    """Logs one line for the first round, one every few seconds, and one for the last round."""

    def __init__(self) -> None:
        self._next_log_time = 0.0
        self._pending: Progress | None = None

    def __call__(self, progress: Progress) -> None:
        self._pending = progress
        if time.monotonic() >= self._next_log_time:
            self.flush()

    def flush(self) -> None:
        if progress := self._pending:
            scores = _format_scores(progress)
            print(f"round {progress.n_rounds}/{progress.max_rounds}: {scores}", file=sys.stderr)
        self._next_log_time, self._pending = time.monotonic() + _LOG_INTERVAL_SECONDS, None


def _format_scores(progress: Progress) -> str:
    text = f"train {progress.train_score:.5g}"
    if progress.validation_score is not None:
        text += f", validation {progress.validation_score:.5g}"
    return f"{text} ({progress.stage})" if progress.stage else text
