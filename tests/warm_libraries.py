"""What `warm.py` loads once for all its commands. Nothing of sigmahat belongs here."""

import gc
import os
from importlib import import_module

LIBRARIES = """
    snakemake.cli snakemake.report.html_reporter pydantic torch torch._dynamo lightning.pytorch
    pandas pyarrow.parquet scipy.stats sklearn.datasets sklearn.metrics matplotlib.figure
    matplotlib.backends.backend_agg mlflow.store.tracking.sqlalchemy_store mlflow.pyfunc
    snakemake.benchmark smart_open pooch xlsxwriter safetensors.torch filelock platformdirs
"""

# As a study sets them before it loads these. Thread pools would not survive a fork.
os.environ |= dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
os.environ |= {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", "MLFLOW_LOGGING_LEVEL": "WARNING"}
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
gc.disable()
for name in LIBRARIES.split():
    import_module(name)
gc.freeze()
gc.enable()
