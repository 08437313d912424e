"""Exported predictors: their folders, and predictions in the user's terms."""
