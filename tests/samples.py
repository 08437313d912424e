"""Small made-up data, as a user would bring it."""

import numpy as np
import pandas as pd
from PIL import Image

TOWNS = {"Oslo": 90_000, "Bergen": 30_000, "Tromsø": 0}


def houses(rows, seed=0):
    generator = np.random.default_rng(seed)
    area, town = generator.normal(120, 30, rows).round(1), generator.choice(list(TOWNS), rows)
    price = 2000 * area + [TOWNS[name] for name in town] + generator.normal(0, 10_000, rows)
    return pd.DataFrame(
        {
            "id": [f"H{row:03}" for row in range(rows)],
            "sold": np.datetime64("2023-01-01") + generator.integers(0, 700, rows).astype("m8[D]"),
            "living area": np.where(np.arange(rows) % 25 == 7, np.nan, area),
            "town": town,
            "price": price.round().astype(int),
        }
    )


def save_stripes(folder, count, side=20):
    """Noisy images in the classes `across` and `down`."""
    generator = np.random.default_rng(0)
    for name in ("across", "down"):
        (folder / name).mkdir(parents=True)
        for number in range(count):
            pixels = generator.integers(0, 100, (side, side), np.uint8)
            pixels[generator.integers(4) :: 4] += 150
            Image.fromarray(pixels if name == "across" else pixels.T).save(
                folder / name / f"{number}.png"
            )


def read_in_small_parts(monkeypatch):
    monkeypatch.setattr("sigmahat.data.tables.files._PART_CELLS", 1)
    monkeypatch.setattr("sigmahat.data.tables.files._LEAST_ROWS", 7)
