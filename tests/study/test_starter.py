import pytest
import yaml
from samples import houses, save_stripes

from sigmahat.cli import main
from sigmahat.study.config.study import parse_study


@pytest.fixture
def init(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["sigmahat", "init", *arguments])
        main()
        return capsys.readouterr().out

    return run


def test_init_says_what_it_read_and_never_overwrites(tmp_path, init):
    table, target = houses(100), "no: {it's} #1"
    table.rename(columns={"price": target}).to_csv('Bob\'s "sales".csv', index=False)
    arguments = ('Bob\'s "sales".csv', "--target", target, "--missing", "-200")
    printed = init(*arguments)
    for line in ("Rows used: 100", "identifier", "4 missing", f"mean {table.price.mean()}"):
        assert line in printed
    written = (tmp_path / "Bob-s-sales.yaml").read_text()
    study = parse_study(yaml.safe_load(written))
    assert (study.data.target, study.data.missing) == ([target], ["-200"])
    assert study.likelihood == "heteroscedastic"
    with pytest.raises(SystemExit, match="already exists"):
        init(*arguments[:3])
    assert (tmp_path / "Bob-s-sales.yaml").read_text() == written


@pytest.mark.parametrize(("side", "model"), [(20, "lenet"), (8, "mlp")])
def test_the_model_suits_the_images(tmp_path, init, side, model):
    save_stripes(tmp_path / "stripes", 10, side)
    assert "across  10 rows" in init("stripes")
    assert (
        parse_study(yaml.safe_load((tmp_path / "stripes.yaml").read_text())).model.source == model
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["t.csv"], "--target. t.csv has: id, sold"),
        (["t.csv", "--target", "price", "--name", "../up"], "names a folder"),
        (["t.csv", "--target", "price", "--image-size", "9"], "does not apply"),
        (["gone.csv", "--target", "price"], "does not exist"),
    ],
)
def test_a_refusal_writes_nothing(tmp_path, init, arguments, message):
    houses(30).to_csv("t.csv", index=False)
    with pytest.raises(SystemExit, match=message):
        init(*arguments)
    assert [path.name for path in tmp_path.iterdir()] == ["t.csv"]
