"""What MLflow calls to open an exported predictor."""

from base64 import b64decode
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from sigmahat.serving.exported import IMAGE_COLUMN, Exported, open_predictor
from sigmahat.serving.inputs import takes_images


@dataclass(frozen=True)
class Served:
    """Takes only data, never the name of a file: a server's clients must not read its disk."""

    exported: Exported

    def predict(self, data: Any) -> pd.DataFrame:
        if isinstance(data, dict):
            data = pd.DataFrame(
                {name: np.atleast_1d(cells).tolist() for name, cells in data.items()}
            )
        elif isinstance(data, list) and data and isinstance(data[0], dict):
            data = pd.DataFrame(data)
        if not isinstance(data, pd.DataFrame):
            data = np.atleast_1d(data)
        elif takes_images(self.exported.encoder) and IMAGE_COLUMN in data:
            files = [
                f if isinstance(f, bytes | bytearray) else b64decode(str(f))
                for f in data[IMAGE_COLUMN]
            ]
            data = data.assign(**{IMAGE_COLUMN: files})
        return self.exported.predict(data)


def _load_pyfunc(folder: str) -> Served:
    return Served(open_predictor(folder))
