"""Train and evaluate a classifier on the handwritten digits that scikit-learn bundles."""

from sklearn.datasets import load_digits
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split

from briskboost import GradientBoostingClassifier

X, y = load_digits(return_X_y=True)
X_train, X_test, y_train, y_test = train_test_split(X, y, stratify=y, random_state=0)

print("Fitting. The first fit after an install also compiles, which takes a few seconds.")
model = GradientBoostingClassifier().fit(X_train, y_train)

print(model.plan_)
print(f"Test accuracy: {model.score(X_test, y_test):.3f}")
print(f"Test log loss: {log_loss(y_test, model.predict_proba(X_test)):.3f}")
