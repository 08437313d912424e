"""What the tables' codes are called in figures and on the page."""

LABELS = {
    "opg": "OPG",
    "hessian": "Hessian",
    "sandwich": "Sandwich",
    "ggn": "GGN",
    "jackknife": "Jackknife",
    "drwi": "DRWI bootstrap",
    "srwi": "SRWI bootstrap",
    "delta": "Delta networks",
    "train_accuracy": "Training accuracy",
    "test_accuracy": "Test accuracy",
    "train_rmse": "Training RMSE",
    "test_rmse": "Test RMSE",
    "cost": "Cost",
    "gradient_norm": "Gradient norm",
    "r2": "R²",
    "slope": "Slope",
    "intercept": "Intercept",
    "max_error": "Largest error ε",
    "rank": "Eigenpairs K",
    "replicates": "Bootstrap replicates B",
}
