"""The docstring sections that the estimators share. docs/parameters.md is the full reference."""

PARAMETERS = """\
A fit with `n_estimators` trains one model, in which None stands for the value in brackets below.
A fit without it is automatic: it chooses the parameters that are None, and averages a few models.

Parameters
----------
loss : str or briskboost.losses.Loss, default=None
    One of the names above, or a loss object. [The first name]
n_estimators : int, default=None
    Train exactly this many rounds on all rows, unless `n_iter_no_change` is set.
effort : {"fast", "balanced", "best"}, default=None
    How much an automatic fit tries. ["balanced"]
learning_rate : float, default=None
    The factor that each tree is multiplied by. [0.1]
subsample : float, default=None
    Each row's probability of being used in a round. [1.0]
sampling : {"uniform", "gradient"}, default=None
    "gradient" draws rows with large gradients more often, and weights them less. ["uniform"]
max_depth : int, default=None
    The maximum depth of a tree. [6, or unlimited with `max_leaf_nodes`]
max_leaf_nodes : int, default=None
    Grow trees best split first, up to this many leaves.
symmetric : bool, default=None
    Use one split for all nodes of a depth. Not allowed with `max_leaf_nodes`. [False]
random_thresholds : bool, default=None
    Try one random threshold per feature at each split. Not allowed with `symmetric`. [False]
min_samples_leaf : int, default=None
    The minimum number of rows in a leaf, whatever their weights. [10]
max_features : int, float or {"sqrt", "log2"}, default=None
    The number or fraction of features that are drawn for each split. [1.0]
l1_regularization : float, default=None
    The penalty on the absolute leaf values. [0]
l2_regularization : float, default=None
    The penalty on the squared leaf values. [1]
min_split_gain : float, default=None
    The minimum gain of a split. [0]
max_bins : int, default=None
    The number of bins per feature, besides one for missing values. [255]
step : {"newton", "gradient"}, default="newton"
    "gradient" chooses splits by least squares on the gradients, and ignores the hessians.
line_search : bool, default=False
    Minimize the loss in each leaf, instead of taking one Newton step. Not allowed for more than
    two classes, ranking, Cox and Gaussian.
vector_leaves : bool, default=None
    Grow one tree per round for all outputs, instead of one for each output. [False]
monotonic_cst : dict or array-like, default=None
    1, 0 or -1 for each column, or a dict of those by column name or index.
interaction_cst : list of groups or {"pairwise", "no_interactions"}, default=None
    The groups of columns, by name or index, that one branch may combine.
class_weight : dict or "balanced", default=None
    Classifier only. Multiplies the weights of the training and validation rows, by label.
intervals : bool, default=False
    Regressor only. Also fit what `predict_interval` needs.
categorical_features : array-like, default=None
    The names, indices or mask of numeric columns to read as categories. Text and categorical
    columns are detected by their type.
on_unseen : {"neutral", "warn", "raise"}, default="neutral"
    What prediction does with a category or a null that training did not have.
n_iter_no_change : int, default=None
    Stop after this many rounds without a better validation score, and keep the best rounds.
validation_fraction : float, default=None
    The fraction of the rows, or of the `groups`, to hold out for early stopping. [0.1]
scoring : str or callable, default=None
    The scikit-learn scorer for early stopping. Higher is better. [The loss]
cv : int, splitter or list of splits, default=None
    Hold out the test rows of the last split, instead of `validation_fraction`.
time_column : str, int or False, default=None
    The date or numeric column whose latest rows are held out. False ignores the order of the
    rows. [Detected]
warm_start : bool, default=False
    Continue from the fitted model, up to `n_estimators` rounds in total.
n_jobs : int, default=None
    The number of threads. Results do not depend on it. [All cores]
device : {"cpu", "cuda"}, default="cpu"
    Where to train and predict.
random_state : int, RandomState or None, default=0
    The seed of all sampling and of the holdout.
verbose : int, default=None
    0 is silent, and 1 always shows progress. [Progress of long fits, in a terminal or notebook]
callbacks : list of callable, default=None
    Each is called with a `briskboost.Progress` after every round. Returning True ends the fit.
"""

ATTRIBUTES = """\
Attributes
----------
n_estimators_ : int
    The number of rounds that were kept.
plan_ : Plan
    What an automatic fit chose. Other fits do not have it.
expected_value_ : float or ndarray of shape (n_outputs,)
    The raw prediction that SHAP values start from.
train_score_ : ndarray
    The loss's score after each round that was trained, kept or not. Lower is better.
validation_score_ : ndarray
    The same on the validation rows, or the values of `scoring`. Empty without such rows.
feature_importances_ : ndarray of shape (n_features_in_,)
    Each column's fraction of the total split gain.
n_features_in_ : int
    The number of columns.
feature_names_in_ : ndarray of shape (n_features_in_,)
    The column names, if all are strings.
model_ : Model
    The fitted state as one immutable object. Its fields are not a stable interface.
"""
