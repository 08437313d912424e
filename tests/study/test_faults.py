"""After any fault the same command finishes, with the results of an unbroken run."""

import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
from workbench import SETTINGS, stopped_afterwards, wait_until

import sigmahat as sh
from sigmahat.core import storage

pytestmark = pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux")
TABLE = f"results/{SETTINGS['name']}/tables/regression.csv"
OPTIONS = ("--cores", "2", "--configfile", "study.yaml")
PACK, FITS = "train-*/srwi/0-5", "decompose-*"  # the pack takes 300 steps, saved at 100 and 200
CHECKPOINT = r"unfinished\.npz"


def start(bench, what, pattern, number=1, target="all"):
    paths = bench.folder / "tool" / "src", Path(__file__).with_name("faults")
    variables = {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    variables["FAULT"] = json.dumps([what, pattern, number])
    return bench.start("run", target, *OPTIONS, variables=variables)


def finish(process):
    with stopped_afterwards(process):
        return process.communicate()[0], process.returncode


class Scene:
    """A finished study that has lost some results, and meets a fault while making them again."""

    def __init__(self, bench, lost, target=TABLE):
        self.target = target
        self.bench, self.table = bench, bench.table("regression")
        (self.folder,) = bench.results.glob(f"work/{lost}")
        self.expected = self.arrays()
        shutil.rmtree(self.folder)
        for later in ("summary-*", "score-*", *(["reduce-*/srwi.npz"] if lost == PACK else [])):
            path = next(bench.results.glob(f"work/{later}"))
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        shutil.rmtree(bench.results / "work/current")
        (bench.folder / TABLE).unlink()
        if lost == FITS:
            next(bench.results.glob("work/predict-*/delta-*")).unlink()

    def arrays(self):
        files = self.folder.rglob("predictor.npz")
        return {path.parent.name: storage.read(path).arrays for path in files}

    def start(self, *fault):
        return start(self.bench, *fault, target=self.target)

    def meet(self, *fault):
        return finish(self.start(*fault))

    def recover(self):
        """Returns how many of the pack's two checkpoints had to be reached again."""
        counted = self.bench.folder / "writes"
        output, status = self.meet("count", r"srwi.*unfinished\.npz", 0)
        assert status == 0, output
        self.assert_whole()
        return len(counted.read_text()) if counted.exists() else 0

    def assert_whole(self):
        np.testing.assert_equal(self.arrays(), self.expected)
        pd.testing.assert_frame_equal(self.bench.table("regression"), self.table, check_exact=True)
        left = (f".{'[0-9a-f]' * 32}*", "*unfinished*")
        assert not [path for pattern in left for path in self.bench.results.rglob(pattern)]
        assert self.bench.query("SELECT DISTINCT status FROM runs") == [("FINISHED",)]


def test_sigkill_during_training_loses_one_interval(finished):
    scene = Scene(finished, PACK, "all")
    assert scene.meet("kill", CHECKPOINT, 2)[1] == -signal.SIGKILL
    assert scene.recover() == 1


def test_sigkill_while_the_networks_are_written_and_then_a_truncated_checkpoint(finished):
    scene = Scene(finished, PACK)
    assert scene.meet("kill while writing", "srwi.*predictor")[1] == -signal.SIGKILL
    assert [path.name[-14:] for path in scene.folder.glob("*predictor*")] == [".predictor.npz"]
    os.truncate(scene.folder / "unfinished.npz", 500)
    assert scene.recover() == 1


def test_sigkill_during_decomposition_keeps_the_finished_fits(finished):
    scene = Scene(finished, FITS)
    assert scene.meet("kill", "decompose-.*/1/.*predictor")[1] == -signal.SIGKILL
    written = (scene.folder / "0" / "predictor.npz").stat().st_mtime_ns
    scene.recover()
    assert (scene.folder / "0" / "predictor.npz").stat().st_mtime_ns == written


def test_a_full_disk_is_named_and_costs_no_training(finished):
    scene = Scene(finished, PACK)
    output, status = scene.meet("full disk", "srwi.*statistics")
    assert (status, "The disk is full" in output, "Traceback" in output) == (1, True, False)
    written = (scene.folder / "predictor.npz").stat().st_mtime_ns
    assert scene.recover() == 0
    assert (scene.folder / "predictor.npz").stat().st_mtime_ns == written


def test_a_diverging_member_is_named_and_spoils_no_checkpoint(finished):
    scene = Scene(finished, PACK)
    output, status = scene.meet("nan", CHECKPOINT)
    assert (status, "Member 5 of 'srwi' diverged by step 200" in output) == (1, True)
    assert scene.arrays() == {}
    assert scene.recover() == 1


def test_a_second_run_in_the_folder_is_refused_and_the_first_goes_on(finished):
    scene, paused = Scene(finished, PACK), finished.folder / "paused"
    with stopped_afterwards(first := scene.start("pause", CHECKPOINT)):
        wait_until(paused.exists)
        assert "Another run is working on" in finished.run(succeeds=False)
        paused.unlink()
        output = first.communicate()[0]
    assert first.returncode == 0, output
    scene.assert_whole()


def test_jobs_end_with_a_run_that_is_killed_alone(finished):
    with stopped_afterwards(run := Scene(finished, PACK).start("pause", CHECKPOINT)):
        wait_until((finished.folder / "paused").exists)
        jobs = psutil.Process(run.pid).children(recursive=True)
        run.kill()
        wait_until(lambda: not any(map(is_at_work, jobs)), 20)


@pytest.mark.parametrize("fault", ["full disk", "interrupt"])
def test_an_export_that_fails_leaves_the_earlier_predictors_whole(finished, fault):
    finished.configure("quality", level=0.8)
    output, status = finish(start(finished, fault, "predictors/.*predictor.npz"))
    assert status, output
    assert ("Stopped. To go on" if fault == "interrupt" else "The disk is full") in output
    assert "Error in rule" not in output
    folders = list(finished.results.glob("predictors/[!.]*"))
    assert len(folders) == 5
    for folder in folders:
        assert len(sh.open_predictor(folder).predict(np.zeros((2, 4)))) == 2
    assert finished.pending()["export"] > 0


def test_data_that_are_replaced_during_a_run_are_not_stored_under_the_others_key(finished):
    file, paused = finished.folder / SETTINGS["data"], finished.folder / "paused"
    original, arrays = file.read_bytes(), dict(np.load(file))
    finished.configure("training", steps=200)
    finished.shorten()
    shutil.rmtree(next(finished.results.glob("work/prepare-*")))
    with stopped_afterwards(run := start(finished, "pause while reading", "iris")):
        wait_until(paused.exists)
        np.savez(file, **arrays | {"y_train": 2 - arrays["y_train"]})
        paused.unlink()
        assert "changed after this run began" in run.communicate()[0]
    file.write_bytes(original)
    assert finished.pending()["prepare"] >= 1
    assert not list(finished.results.glob("work/prepare-*/*"))


def is_at_work(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
