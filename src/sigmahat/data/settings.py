"""How a data source is read and split. The config's `data` section describes each setting."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    target: Sequence[str] = ()
    drop: Sequence[str] = ()
    identifier: Sequence[str] = ()
    categorical: Sequence[str] = ()
    numeric: Sequence[str] = ()
    missing: Sequence[str] = ()
    bounds: Sequence[float | None] | None = None
    separator: str | None = None
    decimal: str | None = None
    dates: str | None = None
    header: int | None = None
    sheet: str | None = None
    encoding: str = "utf-8-sig"
    image_size: int | None = None
    backbone: str | None = None
    standardise: bool | None = None
    test: str | None = None
    group: str | None = None
    time: str | None = None
    block: int | None = None
    weight: str | None = None
    class_weight: str | Mapping[str, float] | None = None
    test_share: float | None = None
    calibration_share: float | None = None
