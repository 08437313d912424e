import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import houses, read_in_small_parts

from sigmahat.data import limits
from sigmahat.data.catalogue import PUBLISHED
from sigmahat.data.readers import read_splits
from sigmahat.data.settings import Settings
from sigmahat.data.survey import survey
from sigmahat.data.tables.table import Table
from sigmahat.data.tables.values import Values

HOUSES = houses(60)
CLEAN = HOUSES.to_csv(index=False)


def read(folder, content, name="t.csv", likelihood="gaussian", **settings):
    if content is not None:
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_splits(str(folder / name), likelihood, Settings(**{"target": ["price"]} | settings))


def assert_same(first, second):
    for split in ("train", "calibration", "test"):
        for ours, theirs in zip(first.scaled(split), second.scaled(split), strict=True):
            np.testing.assert_array_equal(ours, theirs)


def with_cell(column, value, row=3):
    table = HOUSES.astype({column: object})
    table.loc[row, column] = value
    return table.to_csv(index=False)


def test_columns_are_told_apart(tmp_path):
    table = HOUSES.assign(country="NO", **{"Row": range(1, 61), "customer_id": range(900, 0, -15)})
    splits = read(tmp_path, table.to_csv(index=False))
    assert {column.name: column.kind for column in splits.encoder.columns} == {
        **dict.fromkeys(("id", "Row", "customer_id"), "identifier"),
        **{"sold": "date", "living area": "number", "town": "category", "country": "constant"},
    }
    inputs, targets = splits.scaled("train")
    area = inputs[:, splits.encoder.feature_names.index("living area")]
    assert (area.mean(), targets.mean(), targets.std()) == pytest.approx((0, 0, 1), abs=1e-5)


HEADER, BODY = CLEAN.split("\n", 1)
SPELLINGS = {
    "semicolons and decimal commas": HOUSES.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": HOUSES.to_csv(index=False, decimal=","),
    "tabs": HOUSES.to_csv(index=False, sep="\t"),
    "spaces": HOUSES.to_csv(index=False, sep=" ", na_rep="NA").replace("H0", "   H0"),
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "padded capitals": '" ID" , "SOLD " ,Living_Area,  Town ,PRICE \n' + BODY,
    "title": "Price\nHouses, sold, by town\n,,,,\n\n" + CLEAN,
    "empty rows": CLEAN.replace("\nH01", "\n\n,,,,\nH01") + "\n\n",
    "trailing separators": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "footer": CLEAN + "Total,,7000.5,,99999999\nSource: the registry\n",
    "day first": HOUSES.to_csv(index=False, date_format="%d/%m/%Y"),
    "month first": HOUSES.to_csv(index=False, date_format="%m/%d/%y"),
    "month names": HOUSES.to_csv(index=False, date_format="%b %d, %Y"),
    "money": HOUSES.assign(price=HOUSES.price.map("${:,}".format)).to_csv(index=False),
    "label case": CLEAN.replace("Oslo", "OSLO ", 5),
    "spaces and decimal commas": HOUSES.to_csv(index=False, sep=" ", decimal=",", na_rep="NA"),
    "other separators in text": CLEAN.replace("\nH", "\nH;|"),
    "pandas index": HOUSES.to_csv(),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_another_spelling_gives_the_same_result(tmp_path, spelling):
    assert_same(read(tmp_path, SPELLINGS[spelling]), read(tmp_path, CLEAN))


def test_workbooks_parquet_and_small_parts_give_the_same_result(tmp_path, monkeypatch):
    clean = read(tmp_path, CLEAN)
    read_in_small_parts(monkeypatch)
    HOUSES.to_parquet(tmp_path / "t.parquet")
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        pd.DataFrame({"About": ["Made up"]}).to_excel(book, sheet_name="notes")
        HOUSES.to_excel(book, sheet_name="2024", index=False, startrow=2, startcol=1)
    for name in ("t.csv", "t.parquet", "t.xlsx"):
        assert_same(read(tmp_path, None, name), clean)
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        HOUSES.to_excel(book, sheet_name="2024", index=False)
        HOUSES[:30].to_excel(book, sheet_name="2025")
    with pytest.raises(ValueError, match=r"sheets 2024, 2025. Set sheet"):
        read(tmp_path, None, "t.xlsx")
    assert_same(read(tmp_path, None, "t.xlsx", sheet="2024"), clean)


FEW = "\n".join(f"0{1 + n % 9}/0{1 + n % 7}/2024;{1 + n}.{100 + 7 * n};{n * n}" for n in range(30))


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (with_cell("living area", "big"), {}, r"line 5, column 'living area': 'big' .* missing"),
        (with_cell("living area", "inf"), {}, "line 5, .* not a number"),
        (with_cell("price", "ask"), {}, "line 5, column 'price'"),
        (with_cell("sold", "2024-13-01"), {}, "line 5, .* not a date"),
        (CLEAN.replace("\nH004,", "\nH004,extra,"), {}, "line 6 has 6 values"),
        (CLEAN.replace("H004", '"H004').replace("H009", '"H009'), {}, "line 6: .* quotation"),
        (CLEAN.replace("town", "id"), {}, "2 columns named 'id'"),
        (CLEAN.encode("cp1252"), {}, "set encoding"),
        (CLEAN, {"target": ["prize"]}, "Did you mean 'price'"),
        (CLEAN, {"drop": ["twon"]}, "Did you mean 'town'"),
        (CLEAN, {"target": ["town"]}, "set likelihood to categorical"),
        (CLEAN, {"likelihood": "categorical"}, "too many for classes"),
        (CLEAN, {"drop": ["sold", "town", "living area"]}, "No column is left"),
        (HOUSES.assign(price=7).to_csv(), {}, "nothing to learn"),
        (HOUSES[:2].to_csv(), {}, "too few to split"),
        (HEADER, {}, "no rows"),
        ("", {}, "is empty"),
        ("day;x;price\n" + FEW, {}, "line 2, column 'day'.* Set dates"),
        ("day;x;price\n" + FEW, {"dates": "day-first"}, "line 2, column 'x'.* Set decimal"),
    ],
    ids=range(19),
)
def test_what_is_broken_or_ambiguous_is_named(tmp_path, content, settings, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content, **settings)


def test_settings_settle_what_is_ambiguous(tmp_path):
    for mark, smallest in ((".", 1.1), (",", 1100)):
        (tmp_path / "t.csv").write_text("day;x;price\n" + FEW)
        settings = Settings(target=["price"], dates="month-first", decimal=mark)
        assert survey(str(tmp_path / "t.csv"), settings).values.x.min() == smallest
    stray = read(tmp_path, with_cell("living area", "Big"), missing=["big"])
    assert_same(stray, read(tmp_path, with_cell("living area", None)))
    assert_same(read(tmp_path, CLEAN.encode("cp1252"), encoding="cp1252"), read(tmp_path, CLEAN))


@pytest.mark.parametrize(("separator", "mark"), [(",", "."), (";", ","), (" ", ","), ("\t", ".")])
def test_a_table_without_a_header_loses_no_row(tmp_path, separator, mark):
    rows = "\n".join(separator.join([f"1{mark}{n}", f"{n * n}{mark}25"]) for n in range(30))
    splits = read(tmp_path, f"Measurements\n\n{rows}", target=["-1"])
    assert [len(y) for y in (splits.y_train, splits.y_calibration, splits.y_test)] == [17, 7, 6]
    assert (splits.encoder.feature_names, splits.encoder.target_names) == (["0"], ["1"])


def test_no_row_is_dropped_uncounted(tmp_path):
    splits = read(tmp_path, with_cell("price", "-1,0") + "A remark\n", missing=["-1"])
    assert splits.notes == [
        "Left out 1 row with one cell (t.csv, line 62).",
        "Left out 1 row without a target (t.csv, line 5).",
    ]
    assert len(splits.y_train) + len(splits.y_calibration) + len(splits.y_test) == 59


def test_held_out_rows_leave_no_trace_in_the_encoder(tmp_path):
    table = HOUSES.sort_values("sold", ignore_index=True)
    before = read(tmp_path, table.to_csv(index=False), time="sold")
    table.loc[len(before.y_train) :, ["living area", "town", "price"]] = [1e6, "Paris", 5]
    after = read(tmp_path, table.to_csv(index=False), time="sold")
    assert after.encoder.to_json() == before.encoder.to_json()
    np.testing.assert_array_equal(after.x_train, before.x_train)


def test_a_test_table_is_matched_by_name(tmp_path):
    HOUSES[50:].iloc[:, ::-1].to_csv(tmp_path / "test.csv", sep=";", index=False)
    splits = read(tmp_path, HOUSES[:50].to_csv(index=False), test=str(tmp_path / "test.csv"))
    prices = splits.y_test * splits.encoder.target_scale + splits.encoder.target_mean
    np.testing.assert_allclose(np.sort(prices[:, 0]), np.sort(HOUSES.price[50:]))


@pytest.mark.parametrize(
    ("targets", "likelihood", "classes"),
    [
        ({"a": ["Cat", "cat", "Cat", "dog"]}, "categorical", ["Cat", "dog"]),
        ({"a": ["AA", "Aa", "aa", "aa"]}, "categorical", ["AA", "Aa", "aa"]),
        ({"a": [2, 10, 2, 10]}, "categorical", ["2", "10"]),
        ({"a": [3, 4, 5, 8]}, "heteroscedastic", []),
        ({"a": [0.5, 1, 2, 3], "b": [1, 2, 3, 4]}, "heteroscedastic", []),
        ({"a": ["yes", "no", "no", "no"], "b": [1, 0, 1, 0]}, "bernoulli", []),
    ],
)
def test_the_task_follows_from_the_targets(tmp_path, targets, likelihood, classes):
    HOUSES.assign(**{name: 15 * each for name, each in targets.items()}).to_csv(tmp_path / "t.csv")
    found = survey(str(tmp_path / "t.csv"), Settings(target=list(targets)))
    assert (found.likelihood, found.splits.encoder.class_names) == (likelihood, classes)


@given(st.lists(st.integers(-(10**11), 10**11), min_size=1), st.sampled_from([",.", ".,", " ,"]))
def test_grouped_numbers_read_back(cents, marks):
    texts = [f"{each / 100:,.2f}".translate(str.maketrans(",.", marks)) for each in cents]
    table = Table("t", pd.DataFrame({"x": texts}), separator=";")
    assert Values(Settings()).read(table, "x", "number").tolist() == [c / 100 for c in cents]


def test_too_much_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MOST_BYTES", 1000)
    with pytest.raises(MemoryError, match="the limit is"):
        read(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("name", "shape", "mean"),
    [
        ("concrete", (1030, 8), 35.817836),
        ("energy", (768, 8), 22.307195),
        ("kin8nm", (8192, 8), None),
        ("naval", (11934, 14), 0.975),
        ("protein", (45730, 9), None),
        ("wine", (1599, 11), 5.636023),
        ("yacht", (308, 6), 10.495357),
    ],
)
def test_the_uci_sets(name, shape, mean):
    (path,) = PUBLISHED[name].paths()
    if not path.is_file():
        pytest.skip(f"SIGMAHAT_DATA has no uci/{path.name}")
    splits = read_splits(name, "gaussian", repeat=1)
    train, test = (
        y[:, 0] * splits.encoder.target_scale + splits.encoder.target_mean
        for y in (splits.y_train, splits.y_test)
    )
    assert (len(train) + len(test), *splits.input_shape) == shape
    if mean:
        assert np.concatenate([train, test]).mean() == pytest.approx(mean, abs=1e-6)
    else:
        column = pd.read_csv(path)[splits.encoder.target_names[0]]
        generator = np.random.RandomState(1)
        order = [generator.permutation(len(column)) for _ in range(2)][1]
        np.testing.assert_allclose(test, column[order[round(0.9 * len(column)) :]], atol=1e-9)


@pytest.mark.parametrize(
    ("file", "settings", "lines"),
    [
        ("penguins.csv", {"target": ["body_mass_g"]}, ["used: 342", "2 rows", "4201.754386"]),
        ("penguins.csv", {"target": ["species"]}, ["used: 344", "Chinstrap  68 rows"]),
        ("AirQualityUCI.csv", {"target": ["C6H6(GT)"]}, ["used: 9,357", "--missing=-200"]),
        (
            "AirQualityUCI.csv",
            {"target": ["C6H6(GT)"], "missing": ["-200"]},
            ["8,991", "10.083105"],
        ),
    ],
)
def test_public_tables(file, settings, lines):
    path = Path(os.environ.get("SIGMAHAT_DATA", ""), "tables", file)
    if not path.is_file():
        pytest.skip(f"SIGMAHAT_DATA has no tables/{file}")
    account = str(survey(str(path), Settings(**settings)))
    assert all(line in account for line in lines), account
