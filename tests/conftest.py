import os

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

torch.set_num_threads(1)  # the models are tiny, and spinning threads crawl on a busy machine
os.environ.pop("MLFLOW_TRACKING_URI", None)  # tests never write to a real server
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
if not torch.cuda.device_count():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _keep_subnormal_floats():
    """A study's stages turn them off for the process, and hypothesis then draws no floats."""
    yield
    torch.set_flush_denormal(False)
