"""The default predictor for tables: its networks, their training, and its folds."""
