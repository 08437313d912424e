"""New rows are read as the encoder says, and written whole or not at all."""

import errno
import gc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from sigmahat.data.encoder import Column, Encoder
from sigmahat.data.readers import read_splits
from sigmahat.data.settings import Settings
from sigmahat.serving import outputs
from sigmahat.serving.inputs import Inputs


def trained_on(folder, **columns):
    table = pd.DataFrame(columns)
    table.assign(y=np.sqrt(range(len(table)))).to_csv(folder / "t.csv", index=False)
    settings = Settings(target=["y"], standardise=False, test=str(folder / "t.csv"))
    encoder = read_splits(str(folder / "t.csv"), "gaussian", settings).encoder
    return Encoder.from_json(encoder.to_json())


def read(encoder, path, text=None):
    if text is not None:
        path.write_text(text)
    inputs = Inputs(encoder)
    (batch,) = inputs.of_path(path)
    return batch, inputs.notices


def test_new_rows_get_the_units_and_codes_of_training(tmp_path):
    encoder = trained_on(
        tmp_path, mass=["1 kg", "2 kg"] * 9, wait=["5 min", "9 min"] * 9, zip=["01001", "60614"] * 9
    )
    text = "mass,wait,zip\n3 KG,1h 5m,1001\n4,7,01001\n"
    assert read(encoder, tmp_path / "new.csv", text)[0].inputs.tolist() == [
        [3, 65, 1, 0],
        [4, 7, 1, 0],
    ]
    with pytest.raises(ValueError, match="'3 lb' is not a number of kg"):
        read(encoder, tmp_path / "new.csv", text.replace("KG", "lb"))


def test_an_earlier_encoder_keeps_its_rules(tmp_path):
    columns = [Column("wait", "number"), Column("code", "category", ["#ref!", "007"])]
    earlier = Encoder((3,), ["y"], columns=columns, reading={"missing": [], "dates": None})
    waits = pd.to_timedelta([1, 2], unit="s").as_unit("ms")
    pd.DataFrame({"wait": waits, "code": ["#REF!", "007"]}).to_parquet(new := tmp_path / "n.pq")
    assert read(earlier, new)[0].inputs.tolist() == [[1000, 1, 0], [2000, 0, 1]]
    with pytest.raises(ValueError, match="is a duration, where a plain number is needed"):
        read(replace(earlier, reading={"edition": 2}), new)


def test_rare_values_empty_rows_and_errors_are_each_named(tmp_path):
    towns = [f"town {n:03}" for n in range(400)]
    encoder = trained_on(tmp_path, town=towns[:100] * 20 + towns[100:], x=np.arange(2300) / 7)
    text = f"town,x\n{encoder.columns[0].rare[0]},1\n,\nParis,2\ntown 001,#VALUE!\n"
    batch, notices = read(encoder, tmp_path / "new.csv", text)
    assert list(batch.notes) == ["rare town", "unseen town", "missing x"]
    assert "Rows of empty cells left out: 1, such as line 3." in notices
    assert "Spreadsheet errors read as missing: 1, such as line 5." in notices


def test_new_images_have_the_depth_of_training(tmp_path):
    Image.fromarray(np.full((2, 2), 4095, np.uint16)).save(tmp_path / "scan.png")
    encoder = Encoder((1, 2, 2), ["class"], ["a", "b"], divisor=255, deep_bits=12)
    assert (read(encoder, tmp_path / "scan.png")[0].inputs == 1).all()


def test_many_classes_make_small_batches():
    encoder = Encoder((2,), ["y"], [str(n) for n in range(200)])
    batches = list(Inputs(encoder).of_array(np.zeros((20_000, 2)), "x"))
    assert max(len(batch.inputs) for batch in batches) < 2000


def test_text_too_long_for_a_sheet_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"40,000 characters.* Write .csv"):
        outputs.write_table(tmp_path / "o.xlsx", [pd.DataFrame({"a": ["a" * 40_000], "b": 1})])
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("full", ["the workbook", "its parts"])
def test_a_full_disk_under_a_workbook_is_named(tmp_path, monkeypatch, full):
    def no_room(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    if full == "its parts":
        monkeypatch.setattr("xlsxwriter.packager.Packager._create_package", no_room)
    elif Path("/dev/full").exists():
        opened = outputs._Patient
        monkeypatch.setattr(outputs, "_Patient", lambda _, mode: opened("/dev/full", mode))
    else:
        pytest.skip("There is no /dev/full")
    with pytest.raises(OSError, match=r"The disk is full, so .*o.xlsx was not written"):
        outputs.write_table(tmp_path / "o.xlsx", [pd.DataFrame({"a": [1.5]})])
    gc.collect()
    assert not list(tmp_path.iterdir())
