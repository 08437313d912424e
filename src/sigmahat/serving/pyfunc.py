"""What MLflow calls to open an exported predictor."""

from sigmahat.serving.exported import open_predictor

_load_pyfunc = open_predictor
