"""The `data` section of a config."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, NonNegativeFloat, field_validator, model_validator

from sigmahat.core.choices import FOR_CLASSES, require_choice
from sigmahat.data.backbone_files import local_folder
from sigmahat.data.catalogue import NAMED, REGRESSION, SIMULATED
from sigmahat.data.limits import require_room
from sigmahat.data.settings import Settings
from sigmahat.data.sources import source_kind, source_path
from sigmahat.study.config.sections import Names, Section

_EVERYWHERE = {"source", "calibration_share", "class_weight", "watch"}
_APPLIES_TO = {
    "images": {"test", "test_share", "image_size", "backbone"},
    "npz": {"test_share", "standardise"},
    "function": {"test_share", "standardise"},
}


def _setting(description: str, default: Any = None, **limits: Any) -> Any:
    return Field(default=default, description=description, **limits)


class Data(Section):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    source: str = Field(
        description="A table, an `.npz`, a folder of images per class, `FILE.py:FUNCTION`, or one "
        f"of {', '.join(f'`{name}`' for name in NAMED)}. `data: mnist` is short for this"
    )
    target: Names = _setting("The column or columns to predict", [])
    drop: Names = _setting("Columns to ignore", [])
    identifier: Names = _setting("Columns that are not inputs, and are copied to predictions", [])
    categorical: Names = _setting("Columns whose values are labels, whatever they look like", [])
    numeric: Names = _setting("Columns that are numeric inputs, whatever they look like", [])
    missing: Names = _setting("More values that mean missing, such as `-200`", [])
    bounds: tuple[float | None, float | None] | None = _setting(
        "The least and the most that a table's numeric targets can be, such as `[1, 5]`, where "
        "`null` is no limit. By default [what their values suggest](tables.md#bounds)"
    )
    separator: str | None = _setting("One character, `tab` or `whitespace`. Found if not given")
    decimal: Literal[".", ","] | None = _setting("The decimal mark. Found if not given")
    dates: Literal["day-first", "month-first"] | None = _setting(
        "`day-first` or `month-first`, for dates such as 01/02/2024. Found if not given"
    )
    header: int | None = _setting(
        "The line with the column names, or 0 if there is none. Found if not given", ge=0
    )
    sheet: str | None = _setting("The sheet of a workbook. Needed if several hold the target")
    encoding: str = _setting("Of a text file, such as `cp1252`", Settings.encoding)
    image_size: int | None = _setting(
        "The side that images are scaled to. By default their own size, or 32 if that is above 64",
        ge=1,
    )
    backbone: str | None = _setting(
        "A [pretrained network](data.md#photos) whose features take the place of the images' "
        "pixels: a name on the Hugging Face hub, or a folder"
    )
    standardise: bool | None = _setting(
        "Scale inputs and regression targets by the training rows' mean and deviation. By default "
        "for tables and for an `.npz` of `x` and `y`"
    )
    test: str | None = _setting("A second table or folder of images to test on")
    group: str | None = _setting(
        "A column whose [groups](data.md#groups-time-and-weights) are split, resampled and "
        "cross-validated whole"
    )
    time: str | None = _setting(
        "A column to split by: the latest rows are the test set, and the others are resampled in "
        "blocks"
    )
    block: int | None = _setting(
        "How many consecutive times make a block. By default the square root of their number, or "
        "fewer so that there are 20 blocks",
        ge=1,
    )
    weight: str | None = _setting("A column that says how much each training row counts")
    class_weight: Literal["balanced"] | dict[str, NonNegativeFloat] | None = _setting(
        "`balanced`, or weights by the names of classes, such as `{fraud: 10}`"
    )
    test_share: float | None = _setting("By default 0.2, up to 10,000 rows", gt=0, lt=1)
    calibration_share: float | None = _setting(
        "Rows held out to calibrate on. By default 0.15, up to 5,000 rows; none for the public "
        "sets and an `.npz` that comes split",
        ge=0,
        lt=1,
    )
    watch: Names = _setting("More files or folders that are read. Changing one retrains", [])

    @model_validator(mode="before")
    @classmethod
    def _allow_bare_source(cls, value: Any) -> Any:
        return {"source": value} if isinstance(value, str) else value

    @field_validator("class_weight", mode="before")
    @classmethod
    def _check_class_weight(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            if value is not None:
                require_choice("class_weight", value, ["balanced"])
            return value
        if any(isinstance(name, bool) for name in value):
            raise ValueError("YAML reads yes, no, true and false as booleans. Put them in quotes.")
        return value

    @model_validator(mode="after")
    def _check_split(self) -> Self:
        if self.group and self.time:
            raise ValueError("Split by group or by time, not both.")
        if self.backbone and self.image_size:
            raise ValueError("A backbone scales images in its own way. Remove image_size.")
        if self.block and not self.time:
            raise ValueError("block is a number of times, so name their column under time.")
        if self.test and self.test_share:
            raise ValueError("Give a test set or a test_share, not both.")
        if (self.test_share or 0) + (self.calibration_share or 0) >= 1:
            raise ValueError("test_share and calibration_share leave no rows to train on.")
        return self

    @property
    def settings(self) -> Settings:
        return Settings(**self.model_dump(exclude={"source", "watch"}))

    def check_likelihood(self, likelihood: str) -> None:
        if self.class_weight and likelihood not in FOR_CLASSES:
            raise ValueError("data.class_weight is for classes. For numbers, use data.weight.")
        if self.bounds and likelihood in FOR_CLASSES:
            raise ValueError(
                "data.bounds is for numeric targets, and these are classes. Remove it."
            )
        if self.source in REGRESSION:
            if likelihood not in ("gaussian", "heteroscedastic"):
                raise ValueError(
                    f"{self.source} has numeric targets. Set likelihood to heteroscedastic or "
                    "gaussian."
                )
        elif likelihood != "categorical" and (self.source in NAMED or Path(self.source).is_dir()):
            raise ValueError(f"{self.source} has class labels, so its likelihood is categorical.")

    def check(self) -> None:
        """Catch what can be seen without reading the data."""
        kind = source_kind(self.source)
        usable = _EVERYWHERE | _APPLIES_TO.get(kind, set())
        if kind == "table":
            usable = set(Data.model_fields) - {"image_size", "backbone"}
            if not self.target:
                raise ValueError(
                    "Name the column to predict, as in `data: {source: FILE, target: COLUMN}`."
                )
        if idle := sorted(set(self.model_dump(exclude_defaults=True)) - usable):
            raise ValueError(f"data.{idle[0]} does not apply to {self.source}. Remove it.")
        for path in self.files:
            if not path.exists():
                raise ValueError(f"The data file {path} does not exist in {Path.cwd()}.")
            try:
                require_room(path, path.stat().st_size)
            except MemoryError as error:
                raise ValueError(str(error)) from None

    @property
    def is_simulated(self) -> bool:
        return self.source in SIMULATED

    @property
    def files(self) -> list[Path]:
        own = [] if self.source in NAMED else [self.source]
        files = [source_path(file) for file in (*own, self.test, *self.watch) if file]
        folder = self.backbone and local_folder(self.backbone)
        return [*files, folder] if folder else files
