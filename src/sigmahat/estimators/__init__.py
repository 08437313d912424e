"""The table ensemble as scikit-learn estimators."""
