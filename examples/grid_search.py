"""A scikit-learn script in which only the estimator's import has changed."""

import time

from sklearn.datasets import make_regression
from sklearn.metrics import mean_squared_error
from sklearn.model_selection import GridSearchCV, train_test_split

from briskboost import GradientBoostingRegressor  # Was: from sklearn.ensemble import ...

X, y = make_regression(n_samples=500, n_features=10, n_informative=5, noise=20, random_state=42)
X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.2, random_state=42)

grid = {
    "n_estimators": [100, 200, 500],
    "learning_rate": [0.01, 0.05, 0.1],
    "max_depth": [3, 4, 5],
    "subsample": [0.8, 1.0],
}
start = time.perf_counter()
search = GridSearchCV(GradientBoostingRegressor(random_state=42), grid, cv=3, n_jobs=-1)
search.fit(X_train, y_train)

print(f"Searched in {time.perf_counter() - start:.1f} s. Best: {search.best_params_}")
print(f"Test MSE: {mean_squared_error(y_test, search.predict(X_test)):.1f}")
print(f"Feature importances: {search.best_estimator_.feature_importances_.round(3)}")
