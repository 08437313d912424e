"""Only what changed is run again, and nothing stale is used."""

import shutil

import numpy as np
import pandas as pd
import pytest
from workbench import SETTINGS, make_model

import sigmahat as sh
from sigmahat.core import storage

SOURCE = "tool/src/sigmahat"
PAGE = {"mark", "report", "track"}
FIGURES = PAGE | {"draw"}
TABLES = FIGURES | {"summarise", "table", "export"}
SCORES = TABLES | {"score"}
PREDICTION = SCORES | {"predict"}
FITS = PREDICTION | {"fit", "probe"}
TRAINING = FITS | {"train", "reduce"}


def reword(bench):
    bench.edit(f"{SOURCE}/ensemble/recipe.py", '"""How a network', '# A remark.\n\n"""How one')
    bench.edit(f"{SOURCE}/ensemble/recipe.py", "must be a whole number of", "should be, {name}, of")
    bench.edit(f"{SOURCE}/delta/request.py", "lower rank to", "reduce the rank to")
    bench.edit("net.py", "def make", "# A remark.\ndef make")
    bench.edit("study.yaml", "name:", "# A remark.\nname:")
    bench.edit("tool/workflow/rules/train.smk", "Train a pack", "Train one pack")
    bench.edit(f"{SOURCE}/study/tracking/local_store.py", "timeout=60", "timeout=61")
    bench.edit(f"{SOURCE}/data/uci.py", "\nfrom", "\nUNUSED_BY_ARRAYS = 1\nfrom")
    (bench.folder / SETTINGS["data"]).touch()
    bench.configure("compute", threads=2, device="auto", pack_size=1)


def change_data(bench):
    arrays = dict(np.load(bench.folder / SETTINGS["data"]))
    arrays["x_train"][7, 0] += 0.1
    np.savez(bench.folder / SETTINGS["data"], **arrays)


def add_code(file):
    def change(bench):
        with (bench.folder / SOURCE / file).open("a") as source:
            source.write("{# more #}" if file.endswith("html") else "MORE = 1\n")

    return change


def configure(section, **changes):
    return lambda bench: bench.configure(section, **changes)


CHANGES = {
    "nothing": (lambda bench: None, set(), "no networks to train"),
    "comments, messages, dates, threads": (reword, set(), "no networks to train"),
    "a figure's code": (add_code("report/figures.py"), FIGURES, ""),
    "the page": (add_code("report/layout.html"), PAGE, ""),
    "the level": (configure("quality", level=0.8), SCORES, ""),
    "the list of K": (configure("delta", ranks=[5, 10, 20]), PREDICTION, ""),
    "the largest K": (configure("delta", max_rank=25), FITS, ""),
    "Delta's code": (add_code("delta/eigensolver.py"), FITS, "no networks to train"),
    "a method's file": (add_code("study/methods/hybrid.py"), FITS, "no networks to train"),
    "B lowered": (configure("bootstrap", replicates=4), PREDICTION | {"reduce", "probe"}, ""),
    "FGSM added": (
        configure("ensemble", fgsm=True),
        PREDICTION | {"train", "probe"},
        "training 6 networks, because they are not saved yet",
    ),
    "λ": (configure("training", l2=0.02), TRAINING, "29 networks, because the training settings"),
    "the model's code": (lambda b: b.edit("net.py", "Tanh", "ReLU"), TRAINING, "the model changed"),
    "the trainer's code": (add_code("ensemble/steps.py"), TRAINING, "sigmahat run adopt"),
    "the readers' code": (add_code("data/readers.py"), TRAINING | {"prepare"}, "sigmahat's code"),
    "the data file": (change_data, TRAINING | {"prepare"}, "because the data changed"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_only_what_changed_reruns_and_the_run_says_why(finished, name):
    change, rules, reason = CHANGES[name]
    change(finished)
    output = finished.run("--dry-run")
    assert set(finished.jobs_in(output)) == rules
    assert reason in output


def test_changes_are_noticed_without_snakemakes_records(finished):
    shutil.rmtree(finished.folder / ".snakemake")
    assert finished.pending() == {}
    finished.configure("training", l2=0.02)
    assert set(finished.pending()) == TRAINING


def test_raising_b_trains_the_missing_packs_and_going_back_restores_the_tables(finished):
    before = finished.table("regression")
    finished.configure("bootstrap", replicates=8)
    assert "training 6 networks" in finished.run_to("regression")  # two more in three populations
    assert finished.table("regression").replicates.max() == 8
    finished.configure("bootstrap", replicates=6)
    shutil.rmtree(finished.folder / ".snakemake")
    assert set(finished.pending()) == {"mark", "table", "report", "track"}
    finished.run()
    pd.testing.assert_frame_equal(finished.table("regression"), before, check_exact=True)


def test_without_hooks_or_kept_fits_the_results_are_the_same(finished):
    """No job is then forked, so only the Delta networks' training and fit go without hooks."""
    before = finished.table("quality").query("method == 'delta_opg' and metric == 'score_right'")
    (fit,) = finished.results.glob("work/decompose-*/delta.npz")
    shutil.rmtree(finished.results)
    finished.shorten()
    finished.configure("compute", fits_gb=0)
    finished.run("--no-hooks", str(fit.relative_to(finished.folder)))
    assert "no networks to train" in finished.run_to("quality")
    assert [path.parent.name for path in finished.results.glob("work/decompose-*/*/*")] == ["0"]
    after = finished.table("quality").query("method == 'delta_opg' and metric == 'score_right'")
    assert after.value.item() == before.value.item()


def test_a_network_that_is_trained_again_gets_a_new_fit_and_lost_data_cost_no_training(finished):
    (path,) = finished.results.glob("work/train-*/delta/0-1/predictor.npz")
    header, arrays = storage.read(path)
    storage.write(path, header, arrays | {"weights/1/0.bias": arrays["weights/1/0.bias"] + 0.01})
    shutil.rmtree(next(finished.results.glob("work/prepare-*")))
    finished.shorten()
    assert "no networks to train" in finished.run(
        f"results/{SETTINGS['name']}/tables/quality.csv", "--forcerun", "train"
    )
    (fit,) = finished.results.glob("work/decompose-*/1")
    changed = sh.load(path.parent, make_model).networks[1]
    assert changed[0].bias.tolist() == pytest.approx(arrays["weights/1/0.bias"] + 0.01)
    assert sh.load(fit, changed).rank == 20


def test_tidy_deletes_superseded_results_only(finished):
    def folders():
        return {path.name for path in finished.results.glob("work/*-*")}

    before = folders()
    finished.configure("delta", ranks=[4, 20])
    expected = finished.pending()
    finished.run("tidy")
    assert sorted(name.split("-")[0] for name in before - folders()) == [
        "predict",
        "score",
        "summary",
    ]
    assert finished.pending() == expected


def test_another_config_of_the_same_name_loses_nothing(finished):
    shutil.copy(finished.folder / SETTINGS["data"], finished.folder / "other.npz")
    text = (finished.folder / "study.yaml").read_text()
    (finished.folder / "other.yaml").write_text(text.replace("<iris>", "other"))
    for target in ("all", "tidy"):
        output = finished.start("run", target, "--configfile", "other.yaml").communicate()[0]
        assert "Give it another name" in output

    (finished.folder / "other.yaml").write_text(text.replace("l2: 0.01", "l2: 0.5"))
    output = finished.start("run", "tidy", "--configfile", "other.yaml").communicate()[0]
    assert "which study.yaml trained" in output
    assert "no networks to train" in finished.run("--dry-run")
