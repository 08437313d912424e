from pathlib import Path

import pytest
import yaml

from sigmahat.pipeline import hardware
from sigmahat.pipeline.code_keys import code_key
from sigmahat.pipeline.compute import first_free
from sigmahat.pipeline.config import ConfigError, parse_study
from sigmahat.pipeline.planning import make_plan

CONFIGS = Path(__file__).parents[2] / "config"


def study(text):
    return parse_study({"name": "a", "data": "digits"} | yaml.safe_load(text))


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SIGMAHAT_DATA", str(tmp_path))


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.stem)
def test_shipped_configs_are_valid(path):
    assert make_plan(parse_study(yaml.safe_load(path.read_text()))).study.name == path.stem


@pytest.mark.parametrize(
    ("name", "steps", "drops", "max_rank", "timed"),
    [
        ("mnist", 90_000, [60_000, 70_000, 80_000], 1500, 600),
        ("cifar10", 115_000, [55_000, 85_000, 95_000, 105_000], 2500, 1000),
    ],
)
def test_the_papers_settings(name, steps, drops, max_rank, timed):
    paper = parse_study(yaml.safe_load((CONFIGS / f"{name}.yaml").read_text()))
    recipe = paper.training.recipe(paper.training.l2)
    assert (recipe.steps, recipe.l2, recipe.batch_size) == (steps, 0.01, 100)
    assert (recipe.shuffle, recipe.drop_dead_units, recipe.warmup) == (False, False, 0)
    for count, step in enumerate(drops):
        rates = recipe.rate(step - 1), recipe.rate(step)
        assert rates == pytest.approx((10.0 ** (-3 - count), 10.0 ** (-4 - count)))
    assert paper.population_sizes().items() >= {"drwi": 100, "srwi": 100, "delta": 16}.items()
    assert (paper.delta.ranks[-1], paper.timing.rank, paper.timing.replicates) == (
        max_rank,
        timed,
        50,
    )
    assert (paper.delta.estimators, paper.model.options) == (["opg"], {"init": "normal"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("bootstap: {}", "Unknown key 'bootstap'. Did you mean 'bootstrap'"),
        ("training: {batchsize: 5}", "Did you mean 'batch_size'"),
        ("delta: {Max_Rank: 5}", "Did you mean 'max_rank'"),
        ("training: {lr: 0.1}", "Did you mean 'learning_rate'"),
        ("l2: 0.1", "Did you mean 'training.l2'"),
        ("delta: {max_rank: 100, ranks: [50, 200]}", "200, above max_rank = 100. Use at most 100"),
        ("timing: {rank: 601}", "Use at most 600"),
        ("bootstrap: {replicates: 10, sizes: [20]}", "Use at most 10"),
        ("bootstrap: {replicates: 1}", "bootstrap.replicates: .* 2, not 1"),
        ("training: {schedule: cosin}", "Did you mean 'cosine'"),
        ("training: {schedule: [[5, 0.1]]}", "start at step 0"),
        ("training: {schedule: [[0, 0.1], [9, 0.1], [4, 0.1]]}", r"as in \[0, 4, 9\]"),
        ("training: {steps: 10, schedule: [[0, 0.1], [10, 0.01]]}", "last step is 9"),
        ("training: {schedule: [[0, -1]]}", "must be positive"),
        ("training: {schedule: [0.1, 0.2]}", "pairs of a whole step and a rate"),
        ("training: {l2: 0}", "training.l2 must be positive"),
        ("delta: {estimators: [hesian]}", "Did you mean 'hessian'"),
        ("data: cifar-10", "Did you mean 'cifar10'"),
        ("data: absent.npz", "absent.npz does not exist"),
        ("model: LeNet", "Did you mean 'lenet'"),
        ("model: {options: {hiden: [3]}}", "Did you mean 'hidden'"),
        ("model: {options: {init: norml}}", "Did you mean 'normal'"),
        ("model: absent.py:make", "absent.py does not exist"),
        ("name: ../up", "names a folder"),
        ("name:", "name is missing"),
        ("training: {l2: automatic}", "positive number, or auto"),
        ("bootstrap: {kinds: [srwi]}", "kinds must be"),
        ("ensemble: {members: 1}", "no spread"),
        ("ensemble: {tuned: true}", "needs likelihood: heteroscedastic"),
        ("training: {fgsm: true}", "Did you mean 'ensemble.fgsm'"),
        ("model: {weights: absent.pt}", "absent.pt does not exist"),
        ("benchmark: {sets: [digits], methods: [delta_og]}", "Did you mean 'delta_opg'"),
        ("benchmark: {sets: [{data: digits, seed: 1}]}", "Valid choices: data, likelihood"),
        ("benchmark: {methods: [paper]}", "needs benchmark.sets"),
        ("benchmark: {sets: [yacht]}", "yacht has numeric targets"),
        ("compute: {device: gpu}", "Valid choices: auto, cpu, cuda"),
    ],
)
def test_mistakes_are_named_with_the_nearest_valid_choice(text, message):
    with pytest.raises(ConfigError, match=message):
        study(text)


def test_settings_typed_another_way_are_the_same_study():
    plain = study("{training: {l2: 0.001, schedule: [[0, 0.01]]}, model: {options: {hidden: [8]}}}")
    typed = study(
        "{training: {schedule: [['0', 1e-2]], l2: 1e-3, shuffle: 'True'}, delta: null,"
        " model: {source: mlp, options: {hidden: ['8']}}}"
    )
    assert make_plan(typed).keys == make_plan(plain).keys


def test_packs_fill_the_gaps_between_those_that_are_trained():
    first = make_plan(study("{bootstrap: {replicates: 3}, compute: {pack_size: 1}}"))
    assert first.packs["drwi"] == ["0-0", "1-1", "2-2"]
    first.networks("drwi", "2-6").parent.mkdir(parents=True)
    first.networks("drwi", "2-6").touch()
    later = make_plan(study("{bootstrap: {replicates: 12}, compute: {pack_size: 4}}"))
    assert later.packs["drwi"] == ["0-1", "2-6", "7-10", "11-11"]


def test_a_models_key_covers_the_files_that_it_imports(tmp_path):
    keys = set()
    for width in (1, 2):
        (tmp_path / f"{width}/parts").mkdir(parents=True)
        (tmp_path / f"{width}/net.py").write_text("from parts import body")
        (tmp_path / f"{width}/parts/body.py").write_text("from .sizes import WIDTH")
        (tmp_path / f"{width}/parts/sizes.py").write_text(f"WIDTH = {width}")
        keys.add(code_key(tmp_path / f"{width}/net.py"))
    assert len(keys) == 2


def test_jobs_take_a_gpu_each():
    with first_free("ab") as first, first_free("ab") as second:
        assert (first, second) == (0, 1)
    with first_free("ab") as again:
        assert again == 0


@pytest.mark.parametrize(
    ("settings", "gpus", "size"),
    [
        ("{}", 0, 50),
        ("{model: lenet, data: mnist}", 0, 5),
        ("{model: lenet, data: mnist}", 1, 50),
        ("{model: lenet, data: mnist}", 8, 13),
        ("{model: lenet, data: mnist, compute: {device: cpu}}", 8, 5),
        ("{model: lenet, data: mnist, compute: {device: cuda}}", 0, 50),
        ("{compute: {pack_size: 7}}", 8, 7),
    ],
)
def test_pack_size_follows_the_device(monkeypatch, settings, gpus, size):
    monkeypatch.setattr(hardware, "gpus_here", lambda: gpus)
    assert make_plan(study(settings)).packs["drwi"][0] == f"0-{size - 1}"


def test_a_rule_asks_a_cluster_for_what_it_needs():
    on_gpus = study("{compute: {device: cuda, memory_gb: 10}}")
    fit, table = (hardware.requests(on_gpus, stage) for stage in ("decompose", "compare"))
    assert (fit["gpu"], "gpu" in table) == (1, False)
    assert "gpu" not in hardware.requests(study("{}"), "train")
    assert table["mem_mb"](None, 1) < 10_000 < fit["mem_mb"](None, 1)
    assert fit["runtime"](None, 2) == 2 * fit["runtime"](None, 1)


def test_the_estimator_is_refit_unless_the_config_names_another():
    def estimators(**settings):
        study = parse_study({"name": "some", "data": "digits"} | settings)
        return [each.delta.estimators for each in study.sets() or [study]]

    assert estimators() == [["refit"]]
    benchmark = {"sets": ["digits"], "methods": ["network", "delta_opg"]}
    assert estimators(data={}, benchmark=benchmark) == [["opg"]]
