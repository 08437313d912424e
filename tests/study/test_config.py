from pathlib import Path

import pytest
import yaml

from sigmahat.study import hardware
from sigmahat.study.config.errors import ConfigError
from sigmahat.study.config.study import parse_study
from sigmahat.study.keys import fingerprint
from sigmahat.study.saved_networks import packs_in
from sigmahat.study.splits import Split, splits_of

CONFIGS = Path(__file__).parents[2] / "config"


def study(text):
    return parse_study({"name": "a", "data": "digits"} | yaml.safe_load(text))


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SIGMAHAT_DATA", str(tmp_path))


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.stem)
def test_shipped_configs_are_valid(path):
    Path("config").symlink_to(path.parent)  # as in a checkout
    splits = splits_of(parse_study(yaml.safe_load(path.read_text()))).values()
    assert {(split.study.name, "network" in split.methods) for split in splits} == {
        (path.stem, True)
    }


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
    sizes = {name: each.size for name, each in Split(paper).populations.items()}
    assert sizes.items() >= {"drwi": 100, "srwi": 100, "delta": 16}.items()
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
        ("training: {steps: 9, trainer: {max_epochs: 3}}", "steps would be ignored"),
        ("training: {trainer: {}}", "how long to train"),
        ("{training: {trainer: {max_epochs: 3}}, ensemble: {fgsm: true}}", "Remove them"),
        ("{training: {trainer: {max_epochs: 3}}, benchmark: {sets: [digits]}}", "Remove training"),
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
        ("model: {watch: arch.json}", "watched file arch.json does not exist"),
        ("tracking: http://me:secret@127.0.0.1", r"me:\*\*\*@"),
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
    assert typed.model_dump() == plain.model_dump()


def packs(text, folder=Path("none")):
    split = Split(study(text))
    return packs_in(folder, split, split.populations["drwi"])


def test_packs_fill_the_gaps_between_those_that_are_begun(tmp_path):
    assert packs("{bootstrap: {replicates: 3}, compute: {pack_size: 1}}") == ["0-0", "1-1", "2-2"]
    for file in ("2-6/predictor.npz", "2-9/unfinished.npz", "7-8/unfinished.npz"):
        (tmp_path / file).parent.mkdir()
        (tmp_path / file).touch()
    later = packs("{bootstrap: {replicates: 14}, compute: {pack_size: 4}}", tmp_path)
    assert later == ["0-1", "2-6", "7-8", "9-12", "13-13"]


def test_auto_means_cross_validation_and_weights_from_elsewhere_have_no_l2(tmp_path):
    (tmp_path / "mine.pt").touch()
    for training, l2 in (("{}", None), ("{l2: auto}", None), ("{l2: 0.5}", 0.5)):
        assert study(f"{{model: {{weights: mine.pt}}, training: {training}}}").training.l2 == l2


def test_a_benchmarks_sets_get_folders_of_their_own():
    sets = "[digits, {data: digits, model: {options: {hidden: [3]}}}]"
    splits = splits_of(study(f"{{data: {{}}, benchmark: {{repeats: 2, sets: {sets}}}}}"))
    assert list(splits) == ["digits-0/", "digits-1/", "digits.2-0/", "digits.2-1/"]
    assert [split.data_set for split in splits.values()][1:3] == ["digits", "digits (2)"]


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
    assert packs(settings)[0] == f"0-{size - 1}"


def test_the_estimator_is_refit_unless_the_config_names_another():
    def estimators(**settings):
        study = parse_study({"name": "some", "data": "digits"} | settings)
        return [each.delta.estimators for each in study.sets() or [study]]

    assert estimators() == [["refit"]]
    benchmark = {"sets": ["digits"], "methods": ["network", "delta_opg"]}
    assert estimators(data={}, benchmark=benchmark) == [["opg"]]


def test_the_timing_table_has_the_fit_at_its_own_rank():
    def timed(delta):
        method = Split(study(f"delta: {delta}")).methods["delta"]
        return (method.timed_alone("delta_refit") or method).ranks[-1]

    assert timed("{max_rank: 10}") == timed("{max_rank: 10, ranks: [3]}") == 10


def test_a_methods_settings_are_in_its_predictors_key():
    splits = [Split(study(f"delta: {{sketch: {sketch}}}")) for sketch in (True, False)]
    assert len({fingerprint("export", split, {"predictor": "delta"}) for split in splits}) == 2
