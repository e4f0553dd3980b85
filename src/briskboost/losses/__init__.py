"""Loss functions for gradient boosting. See docs/losses.md."""

from briskboost.losses.base import ArrayLoss, BoundLoss, LinkOnly, Loss, PointwiseLoss
from briskboost.losses.classification import BinaryLogLoss, Exponential, MulticlassLogLoss
from briskboost.losses.custom import Custom
from briskboost.losses.gaussian import Gaussian
from briskboost.losses.multi_output import SeveralTargets
from briskboost.losses.ranking import LambdaMART, Pairwise, RankingLoss
from briskboost.losses.regression import AbsoluteError, Huber, Quantile, SquaredError
from briskboost.losses.survival import AcceleratedFailureTime, Cox, LogLogistic, LogNormal, Weibull
from briskboost.losses.tweedie import Gamma, Poisson, Tweedie

__all__ = [
    "AbsoluteError",
    "AcceleratedFailureTime",
    "ArrayLoss",
    "BinaryLogLoss",
    "BoundLoss",
    "Cox",
    "Custom",
    "Exponential",
    "Gamma",
    "Gaussian",
    "Huber",
    "LambdaMART",
    "LinkOnly",
    "LogLogistic",
    "LogNormal",
    "Loss",
    "MulticlassLogLoss",
    "Pairwise",
    "PointwiseLoss",
    "Poisson",
    "Quantile",
    "RankingLoss",
    "SeveralTargets",
    "SquaredError",
    "Tweedie",
    "Weibull",
]
