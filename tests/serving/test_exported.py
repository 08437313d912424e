import ast
import json
import os
import re
import shutil
import sys
import zipfile
from base64 import b64encode
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from python_calamine import CalamineWorkbook
from samples import houses, read_in_small_parts, save_stripes

import sigmahat as sh
from sigmahat.cli import main
from sigmahat.data.readers import read_splits
from sigmahat.data.settings import Settings
from sigmahat.models.sources import model_factory
from sigmahat.serving.export import export as export_as
from sigmahat.serving.exported import Exported, open_predictor
from sigmahat.serving.folder import FORMAT_VERSION, replacing
from sigmahat.serving.mlflow_files import DEPENDENCIES, LIBRARY

NEW = houses(40, seed=1)


def fitted(source, likelihood, model="mlp", method="delta", **settings):
    splits = read_splits(str(source), likelihood, Settings(**settings))
    described = {"source": model, "options": {}, "outputs": splits.outputs(likelihood)}
    make, train = model_factory(**described, input_shape=splits.input_shape), splits.scaled("train")
    common = {"likelihood": likelihood, "l2": 0.02}
    predictor = sh.Ensemble.fit(make, train, members=2, steps=150, learning_rate=0.03, **common)
    if method == "delta":
        predictor = sh.Delta.fit(predictor.networks[0], train, rank=30, **common)
    calibrated = sh.calibrate(predictor, splits.scaled("calibration"), 0.9)
    return Exported(calibrated, splits.encoder, described), splits


def export(exported, folder, **more):
    sample = exported.encoder.divided(np.ones((3, *exported.encoder.input_shape)))
    return export_as(exported, folder, method="mine", label="My method", sample=sample, **more)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    path = tmp_path_factory.mktemp("houses") / "houses.csv"
    houses(400).to_csv(path, index=False, date_format="%d/%m/%Y")
    return path


@pytest.fixture(scope="module")
def folder(table):
    export(fitted(table, "gaussian", target=["price"])[0], table.with_name("it's a predictor"))
    return table.with_name("it's a predictor")


@pytest.fixture
def predict(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(content, out="out.csv", *options, predictor=folder):
        (tmp_path / "new.csv").write_text(content, encoding="utf-8")
        arguments = ["predict", str(predictor), "new.csv", "--out", out, *options]
        monkeypatch.setattr("sys.argv", ["sigmahat", *arguments])
        main()
        return capsys.readouterr().err

    return run


def test_predictions_are_in_the_users_units_and_order(predict, monkeypatch):
    read_in_small_parts(monkeypatch)
    new = NEW.assign(ref=[f"{n:03}" for n in range(40)]).iloc[:, ::-1].rename(columns=str.upper)
    assert "Wrote 40 rows" in predict(new.to_csv(index=False, sep=";", decimal=","))
    out = pd.read_csv("out.csv", dtype={"REF": str})
    assert (out.ID.tolist(), out.REF[7]) == (NEW.id.tolist(), "007")
    errors = (out.price_mean - NEW.price)[NEW["living area"].notna()]
    assert errors.std() < 0.3 * NEW.price.std()
    assert 0.4 < errors.std() / out.price_total_std.median() < 2
    assert NEW.price.between(out.price_lower, out.price_upper).mean() > 0.75


def test_the_export_predicts_what_the_study_did(table, tmp_path):
    exported, splits = fitted(
        table, "heteroscedastic", method="ensemble", target=["price"], test=str(table)
    )
    export(exported, tmp_path / "p")
    out = open_predictor(tmp_path / "p").predict(table)
    p = exported.predictor.predict(splits.x_test)
    expected = p.epistemic_std[:, 0].numpy() * splits.encoder.target_scale
    np.testing.assert_allclose(np.sort(out.price_epistemic_std), np.sort(expected), rtol=1e-4)


def test_one_row_is_read_as_in_training(folder, predict):
    predict("sold,living area,town\n01/02/2024,100.125,oslo \n")
    row = {"sold": pd.Timestamp("2024-02-01"), "living area": 100.125, "town": "Oslo"}
    direct = open_predictor(folder).predict(pd.DataFrame(row, index=["mine"]))
    assert pd.read_csv("out.csv").price_mean[0] == pytest.approx(direct.price_mean["mine"])


def test_what_training_never_saw_is_reported(predict):
    new = NEW.assign(town=["Paris", "Paris", None, *NEW.town[3:]])
    said = predict(new.to_csv(index=False))
    assert "unseen category of 'town': 2, such as 'Paris'" in said
    assert "without 'town', which training always had: 1, such as line 4" in said
    notes = pd.read_csv("out.csv", keep_default_na=False).note
    assert notes[1:4].tolist() == ["unseen town", "missing town", ""]


@pytest.mark.parametrize(
    ("content", "out", "message"),
    [
        (NEW.rename(columns={"town": "twon"}).to_csv(), "out.csv", "lacks 'town'.*'twon'"),
        (NEW.to_csv(index=False) + "H,2024-01-01,large,Oslo,1", "out.csv", "line 42.*'large'"),
        (NEW.to_csv(), "new.csv", "is the input"),
        (NEW.to_csv(), "out.doc", "Valid choices: .csv"),
    ],
    ids=range(4),
)
def test_a_refusal_leaves_files_as_they_were(predict, tmp_path, monkeypatch, content, out, message):
    read_in_small_parts(monkeypatch)
    (tmp_path / "out.csv").write_text("earlier")
    with pytest.raises(SystemExit, match=message):
        predict(content, out)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "out.csv": "earlier",
        "new.csv": content,
    }


def test_text_stays_text(predict):
    ids = ["=1+1", "@SUM(A1)", "-2+3", "{=A1}", "-5", 'a,"b"\nc']
    for out in ("out.csv", "out.xlsx", "out.parquet"):
        predict(NEW[:6].assign(id=ids).to_csv(index=False), out)
    assert pd.read_csv("out.csv").id.tolist() == [f"'{each}" for each in ids[:3]] + ids[3:]
    rows = CalamineWorkbook.from_path("out.xlsx").get_sheet_by_index(0, load_merged_cells=False)
    assert (
        [row[0] for row in rows.to_python()[1:]]
        == pd.read_parquet("out.parquet").id.tolist()
        == ids
    )


def cut(path):
    path.write_bytes(path.read_bytes()[:-20])


@pytest.mark.parametrize(
    ("file", "harm", "message"),
    [
        ("predictor.npz", cut, "predictor.npz is cut short"),
        ("network.safetensors", lambda path: path.unlink(), "network.safetensors is missing"),
        ("sigmahat.json", cut, "sigmahat.json is cut short"),
        ("sigmahat.json", lambda path: path.unlink(), "sigmahat.load"),
        ("sigmahat.json", lambda path: path.write_text(json.dumps({"format": 99})), "Upgrade"),
    ],
)
def test_a_damaged_or_foreign_predictor_is_refused(folder, predict, tmp_path, file, harm, message):
    harm(shutil.copytree(folder, tmp_path / "copy") / file)
    with pytest.raises(SystemExit, match=message):
        predict(NEW.to_csv(), predictor=tmp_path / "copy")


@pytest.mark.parametrize("likelihood", ["categorical", "bernoulli"])
def test_classes_have_their_names(tmp_path, likelihood):
    def labelled(table):
        return table.assign(price=np.where(table.price > 280_000, "dear", "cheap"))

    labelled(houses(300)).to_csv(tmp_path / "t.csv", index=False)
    out = fitted(tmp_path / "t.csv", likelihood, target=["price"])[0].predict(NEW)
    assert (out.price_predicted == labelled(NEW).price).mean() > 0.8
    assert ((out.price_probability_dear > 0.5) == (out.price_predicted == "dear")).all()
    assert all(one in some for one, some in zip(out.price_predicted, out.price_set, strict=True))


def test_a_table_without_a_header_goes_by_position(tmp_path):
    x = np.random.default_rng(0).normal(size=(200, 3))
    np.savetxt(tmp_path / "all.txt", np.column_stack([x.sum(1), x]))
    np.savetxt(tmp_path / "inputs.txt", x)
    np.savetxt(tmp_path / "few.txt", x[:, :2])
    exported = fitted(tmp_path / "all.txt", "gaussian", target=["0"])[0]
    pd.testing.assert_frame_equal(
        *(exported.predict(tmp_path / f"{n}.txt") for n in ("all", "inputs"))
    )
    with pytest.raises(ValueError, match="needs the 3 columns"):
        exported.predict(tmp_path / "few.txt")


MODEL = """
from torch import nn
from parts import Bend

def make(outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 8), Bend(), nn.Linear(8, outputs))
"""


def test_a_users_model_travels_with_its_predictor(tmp_path, monkeypatch):
    home = tmp_path / "home"
    save_stripes(tmp_path / "stripes", 40, side=8)
    home.mkdir()
    (home / "net.py").write_text(MODEL)
    (home / "parts.py").write_text("from torch.nn import Tanh as Bend")
    exported = fitted(tmp_path / "stripes", "categorical", f"{home}/net.py:make")[0]
    export(exported, tmp_path / "p")
    shutil.rmtree(home)
    monkeypatch.setattr("parts.Bend", torch.nn.ReLU)  # another module of that name
    out = open_predictor(tmp_path / "p").predict(tmp_path / "stripes")
    pd.testing.assert_frame_equal(out, exported.predict(tmp_path / "stripes"))
    assert (out.class_predicted == out.file.str.split("/").str[0]).all()
    with pytest.raises(ValueError, match=r"takes images, or arrays \[n, 1, 8, 8\], not a table"):
        exported.predict(NEW)


@pytest.fixture
def load_model(monkeypatch):
    from mlflow.pyfunc import load_model

    monkeypatch.setattr(sys, "path", sys.path[:])  # which MLflow adds to
    return load_model


def test_mlflow_opens_the_folder(folder, load_model):
    new = NEW.assign(sold=NEW.sold.astype(str))
    pd.testing.assert_frame_equal(
        load_model(str(folder)).predict(new), open_predictor(folder).predict(new)
    )
    whole = new.dropna().astype({"living area": int}).drop(columns="id")
    out = (model := load_model(str(folder))).predict(whole)
    assert len(out) == len(whole)
    assert model.metadata.get_output_schema().input_names() == list(out)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_predictor_exported_earlier_gives_what_it_gave(version):
    sample = Path(__file__).parents[1] / "stored" / "exported" / str(version)
    expected = pd.read_csv(sample / "expected.csv", keep_default_na=False)
    out = open_predictor(sample / "predictor").predict(sample / "new.csv")
    pd.testing.assert_frame_equal(out[expected.columns], expected)


def test_mlflow_takes_images_as_bytes(tmp_path, load_model):
    save_stripes(tmp_path / "stripes", 40, side=8)
    export(fitted(tmp_path / "stripes", "categorical")[0], tmp_path / "p")
    files = [(tmp_path / "stripes" / name / "0.png").read_bytes() for name in ("down", "across")]
    model = load_model(str(tmp_path / "p"))
    for column in files, [b64encode(file).decode() for file in files]:
        out = model.predict(pd.DataFrame({"image": column}))
        assert out.class_predicted.tolist() == ["down", "across"]
    assert len(model.predict(np.full((3, 1, 8, 8), 200))) == 3
    with pytest.raises(ValueError, match="numeric array"):  # a client may not name files
        model.predict(str(tmp_path / "stripes"))


@pytest.fixture(scope="module")
def on_arrays(tmp_path_factory):
    path = tmp_path_factory.mktemp("arrays") / "data.npz"
    x = np.random.default_rng(0).normal(size=(200, 3))
    np.savez(path, x=x, y=x.sum(1))
    return fitted(path, "gaussian")[0]


def test_mlflow_takes_arrays_of_any_type(on_arrays, tmp_path, load_model):
    export(on_arrays, tmp_path / "p")
    model, x = load_model(str(tmp_path / "p")), np.arange(6).reshape(2, 3)
    for each in x, x.astype(np.float32), x.astype(np.float64), pd.DataFrame(x):
        np.testing.assert_allclose(model.predict(each).y_mean, on_arrays.predict(x).y_mean, 1e-5)


def test_the_folder_carries_our_code_and_requires_what_that_imports(folder):
    archive, others = zipfile.ZipFile(folder / LIBRARY), set()
    seen = ["sigmahat.serving.pyfunc", "sigmahat.data.tables.workbooks"]  # the latter on first use
    assert not any("/study/" in name or "/report/" in name for name in archive.namelist())
    files = {re.sub(r"(/__init__)?\.py$", "", n).replace("/", "."): n for n in archive.namelist()}
    for module in seen:
        for node in ast.parse(archive.read(files[module])).body:
            names = [a.name for a in node.names] if isinstance(node, ast.Import) else []
            if isinstance(node, ast.ImportFrom):
                names = [
                    node.module,
                    *files.keys() & (f"{node.module}.{a.name}" for a in node.names),
                ]
            others |= {name.partition(".")[0] for name in names}
            seen += {name for name in names if name.startswith("sigmahat.")} - set(seen)
    assert others - sys.stdlib_module_names - {"sigmahat"} | {"mlflow"} == set(DEPENDENCIES)
    required = (folder / "requirements.txt").read_text()
    assert {line.split("==")[0] for line in required.split()} == set(DEPENDENCIES.values())
    assert "+" not in required


def test_the_requirements_may_be_mended(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / "requirements.txt").write_text("torch")
    open_predictor(copy)
    manifest = json.loads((copy / "sigmahat.json").read_text())
    manifest["files"]["requirements.txt"] = "as format 1 had it"
    (copy / "sigmahat.json").write_text(json.dumps(manifest))
    open_predictor(copy)


def test_exports_are_the_same_each_time_and_follow_the_umask(on_arrays, folder, tmp_path):
    one, two, before = tmp_path / "one", tmp_path / "two", os.umask(0o027)
    try:
        assert export(on_arrays, one) == []
        export(on_arrays, two, twins=[f / "predictor.npz" for f in (tmp_path, folder, one)])
    finally:
        os.umask(before)
    assert (one / "predictor.npz").samefile(two / "predictor.npz")
    for file in filter(Path.is_file, one.rglob("*")):
        assert file.read_bytes() == (two / file.relative_to(one)).read_bytes()
        assert file.stat().st_mode & 0o777 == 0o640


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere it takes two renames")
def test_there_is_no_moment_without_a_folder(tmp_path, monkeypatch):
    (tmp_path / "p" / "old").mkdir(parents=True)
    monkeypatch.delattr(Path, "rename")
    with replacing(tmp_path / "p") as scratch:
        (scratch / "new").touch()
    assert [path.name for path in tmp_path.rglob("*")] == ["p", "new"]


def test_a_studys_results_stand_for_its_recommended_predictor(folder, predict, tmp_path):
    other = shutil.copytree(folder, tmp_path / "houses/predictors/delta")
    with pytest.raises(SystemExit, match=r"Choose one: houses/predictors/delta\."):
        predict(NEW.to_csv(), predictor="houses")
    other.rename(other.with_name("recommended"))
    assert "Method: My method." in predict(NEW.to_csv(), predictor="houses")
    assert open_predictor("houses").method == "mine"
