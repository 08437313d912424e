"""A study in MLflow, which only mirrors the files."""
