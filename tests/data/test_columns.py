"""Columns that are not what they look like: units, durations, codes, counts and serial dates."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from sigmahat.data import limits
from sigmahat.data.settings import Settings
from sigmahat.data.survey import survey
from sigmahat.data.tables import parquet
from sigmahat.data.tables.files import table_parts

ROWS = 30
X = np.random.default_rng(0).permutation(ROWS) + 10
BASE = pd.DataFrame({"x": X / 4, "y": np.sqrt(X).round(2)})


@pytest.fixture
def look(tmp_path):
    def at(content=None, name="t.csv", **settings):
        if isinstance(content, dict):
            table = BASE.assign(**{k: np.resize(v, ROWS) for k, v in content.items()})
            content = table.to_csv(index=False)
        if content is not None:
            (tmp_path / name).write_text(content, encoding="utf-8")
        return survey(str(tmp_path / name), Settings(**{"target": ["y"]} | settings))

    return at


@pytest.mark.parametrize(
    ("name", "texts", "numbers"),
    [
        ("c", ["23.4 kmpl", "9 KMPL", "0"], [23.4, 9, 0]),
        ("c", ["1,200.5 sq. ft", "80sq ft"], [1200.5, 80]),
        ("c", ["-3,5 °C", "12,25\u00a0°C"], [-3.5, 12.25]),
        ("c", ["1 year", "2 years"], [1, 2]),
        ("c", ["5 m", "7 m"], [5, 7]),
        ("c", ["2h 50m", "45 mins", "1 Hour, 5 seconds", "PT100M"], [10200, 2700, 3605, 6000]),
        ("c", ["2:50:00", "26:30:00", "1 day, 0:00:01"], [10200, 95400, 86401]),
        ("Duration", ["2:50:00", "0:01:30"], [10200, 90]),
        ("sale_date", ["45292", "45293.5", "2024-01-03", "20240104"], [19723, 19724.5, 19725]),
        ("sales to date", ["45292", "45293"], [45292, 45293]),
    ],
)
def test_quantities_and_dates_are_read(look, name, texts, numbers):
    assert look({name: texts}).values[name][: len(numbers)].tolist() == numbers


@pytest.mark.parametrize(
    ("name", "texts", "kind"),
    [
        ("c", ["1st", "2nd", "3rd", "3rd", "3rd"], "category"),
        ("c", ["2WD", "4WD"], "category"),
        ("c", ["2 years", "3 years", "10+ years"], "category"),
        ("c", [f"{n}{'ABC'[n % 3]}" for n in X], "identifier"),
        ("c", ["2:50:00", "18:01:30"], "time"),
        ("c", ["007", "120"], "category"),
        ("c", [f"0{n}00" for n in X], "identifier"),
        ("ZipCode", ["60614", "10001", "10001-1234"], "category"),
        ("store_id", ["3", "8"], "category"),
        ("customer_no", X + 5000, "identifier"),
        ("lines of code", X, "number"),
        ("number of rooms", X, "number"),
        ("month", ["01", "12"], "number"),
        ("__index_level_0__", X, "identifier"),
    ],
)
def test_codes_are_no_quantities(look, name, texts, kind):
    assert look({name: texts}).splits.encoder.columns[-1].kind == kind


@pytest.mark.parametrize(
    ("usual", "odd", "message"),
    [
        ("{} kg", "900 g", "'900 g' is not a number of kg"),
        ("{} mW", "3 MW", "'3 MW' is not a number of mW"),
        ("{} m", "2 km", "'2 km' is not a number of m"),
        ("1h {}m", "90", "'90' is not a duration"),
        ("1h {}m", "1,5 h", "'1,5 h' is not a duration"),
    ],
)
def test_another_unit_is_named(look, usual, odd, message):
    with pytest.raises(ValueError, match=f"line 3, column 'c': {message}"):
        look({"c": [usual.format(1), odd, *map(usual.format, X[2:])]})


def test_a_target_may_have_a_unit(look, tmp_path):
    found = look({"y": [f"{n} kg" for n in X]})
    assert "y  mean 24.5," in str(found)
    assert "y is predicted in kg." in str(found)
    (tmp_path / "test.csv").write_text("x,y\n1,20 lb\n2,30 lb\n")
    with pytest.raises(ValueError, match=r"'20 lb' .* is not a number of kg"):
        look(test=str(tmp_path / "test.csv"))


@pytest.mark.parametrize(
    ("name", "rows", "likelihood"),
    [
        ("sold", [2, 6, 9, 7, 4, 1, 1], "poisson"),
        ("label", [2, 6, 9, 7, 4, 1, 1], "categorical"),
        ("sold", [5, 5, 5, 5, 5, 5], "categorical"),
        ("n_children", [10, 10, 10], "heteroscedastic"),
    ],
)
def test_a_count_is_told_from_numbered_classes(look, name, rows, likelihood):
    found = look({name: np.repeat(range(len(rows)), rows)}, target=[name])
    assert found.likelihood == likelihood
    assert "start again with --likelihood" in str(found)


def test_na_among_classes_is_a_question(look):
    regions = {"y": ["EU", "NA", "APAC"]}
    with pytest.raises(ValueError, match=r"line 3, .* may be a class or a missing value"):
        look(regions)
    assert look(regions, categorical=["y"]).splits.encoder.class_names == ["EU", "NA", "APAC"]
    assert look(regions, missing=["NA"]).splits.encoder.class_names == ["EU", "APAC"]
    assert "If NA is a class" in str(look({"y": ["Europe", "NA", "Asia"]}))
    assert look({"y": ["NO", "NA", "YES"]}, categorical=["y"]).splits.classes == 2


def test_every_column_and_every_fault_is_shown_at_once(look):
    assert "  c69  number" in str(look({f"c{n}": X + n for n in range(70)}))
    with pytest.raises(ValueError, match=r"(?s)'y': 'ask'.*'a': 'B'.*'d': 'soon'"):
        look({"y": [1, 2, "ask"], "a": [1, 2, "B"], "d": ["2024-01-01", "2024-02-01", "soon"]})


def test_spreadsheet_errors_are_missing_and_counted_in_any_format(look, tmp_path):
    table = BASE.astype(object)
    table.loc[3, "x"] = "#DIV/0!"
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        table.to_excel(book, sheet_name="s", index=False)
        book.sheets["s"].write_formula("A5", "=1/0", None, "#DIV/0!")
    for found in look(table.to_csv(index=False)), look(name="t.xlsx"):
        assert found.values.x.isna().tolist() == [row == 3 for row in range(ROWS)]
        assert found.splits.notes[0].startswith("Read 1 cell with a spreadsheet error as missing")


@pytest.mark.parametrize("units", ["m2,EUR", "[kg/m3],", ",(1000 USD)", "-,$"])
def test_a_row_of_units_is_left_out_and_counted(look, units):
    found = look(BASE.to_csv(index=False).replace("\n", f"\n{units}\n", 1))
    assert found.splits.notes == ["Left out 1 row of units (t.csv, line 2)."]
    assert found.values.x.tolist() == BASE.x.tolist()


def test_parquet_durations_are_seconds_and_lists_can_be_dropped(look, tmp_path):
    for tick in ("us", "ns"):
        waits = pd.to_timedelta(X, unit="min").as_unit(tick)
        BASE.assign(wait=waits, Tags=[[1]] * ROWS).to_parquet(tmp_path / "t.parquet")
        assert look(name="t.parquet", drop=["tags"]).values.wait.tolist() == list(60 * X)
    with pytest.raises(ValueError, match="Did you mean 'Tags'"):
        look(name="t.parquet", drop=["tags", "Tagz"])


@pytest.mark.parametrize("repeats_once", [True, False])
def test_long_text_in_parquet_is_measured_before_it_is_read(
    look, tmp_path, monkeypatch, repeats_once
):
    path, table = tmp_path / "t.parquet", pa.table(BASE.assign(text="a" * 10_000))
    pq.write_table(table, path, use_dictionary=repeats_once)
    monkeypatch.setattr(limits, "MOST_BYTES", 500_000)
    monkeypatch.setattr(parquet, "_PART_BYTES", 50_000)
    with pytest.raises(MemoryError, match="Drop its columns of long text"):
        look(name="t.parquet")
    assert len(look(name="t.parquet", drop=["text"]).values) == ROWS
    sizes = [len(part.cells) for part in table_parts(path, Settings(), [])]
    assert (sum(sizes), max(sizes) <= 5) == (ROWS, True)


def test_a_stray_cell_far_from_the_table_is_named(look, tmp_path, monkeypatch):
    monkeypatch.setattr("sigmahat.data.tables.workbooks._MOST_EMPTY_CELLS", 1000)

    def save(stray):
        with xlsxwriter.Workbook(tmp_path / "t.xlsx") as book:
            sheet = book.add_worksheet()
            for row, values in enumerate([list(BASE), *BASE.to_numpy()]):
                sheet.write_row(row, 0, values)
            sheet.write("CL2000", stray, book.add_format({"bold": True}))

    save("x")
    with pytest.raises(ValueError, match=r"reaches to CL2000.* Delete the stray cells"):
        look(name="t.xlsx")
    save(None)
    assert len(look(name="t.xlsx").values) == ROWS
