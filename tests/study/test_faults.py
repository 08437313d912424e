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
from workbench import stopped_afterwards, wait_until

from sigmahat.core import storage

pytestmark = pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux")
COMMAND = ("run", "--cores", "2", "--configfile", "study.yaml")
PACK, FITS = "train-*/srwi/0-5", "decompose-*"  # the pack takes 300 steps, saved at 100 and 200


class Scene:
    """A finished study that has lost some results, and meets a fault while making them again."""

    def __init__(self, bench, lost):
        self.bench, self.table = bench, bench.table("regression")
        (self.folder,) = bench.results.glob(f"work/{lost}")
        self.expected = self.arrays()
        shutil.rmtree(self.folder)
        for later in ("predict_delta-*", "stamps/compare", "stamps/draw_*", "stamps/write_report"):
            shutil.rmtree(next(bench.results.glob(f"work/{later}")))

    def arrays(self):
        files = self.folder.rglob("predictor.npz")
        return {path.parent.name: storage.read(path).arrays for path in files}

    def start(self, what, pattern, number=1):
        paths = self.bench.folder / "tool" / "src", Path(__file__).with_name("faults")
        variables = {"PYTHONPATH": os.pathsep.join(map(str, paths))}
        variables["FAULT"] = json.dumps([what, pattern, number])
        return self.bench.start(*COMMAND, variables=variables, start_new_session=True)

    def meet(self, *fault):
        with stopped_afterwards(process := self.start(*fault)):
            return process.communicate()[0], process.returncode

    def recover(self):
        """Returns how many of the pack's two checkpoints had to be reached again."""
        counted = self.bench.folder / "writes"
        output, status = self.meet("count", "srwi.*unfinished", 0)
        assert status == 0, output
        self.assert_whole()
        return len(counted.read_text()) if counted.exists() else 0

    def assert_whole(self):
        np.testing.assert_equal(self.arrays(), self.expected)
        pd.testing.assert_frame_equal(self.bench.table("regression"), self.table, check_exact=True)
        assert not [*self.bench.results.rglob(".*"), *self.bench.results.rglob("*unfinished*")]
        statuses = self.bench.query("SELECT status, count(*) FROM runs GROUP BY status")
        assert statuses == [("FINISHED", 19)]


def test_sigkill_during_training_loses_one_interval(finished):
    scene = Scene(finished, PACK)
    assert scene.meet("kill", "unfinished", 2)[1] == -signal.SIGKILL
    assert scene.recover() == 1


def test_sigkill_while_the_networks_are_written_and_then_a_truncated_checkpoint(finished):
    scene = Scene(finished, PACK)
    assert scene.meet("kill while writing", "srwi.*predictor")[1] == -signal.SIGKILL
    assert [path.name[-14:] for path in scene.folder.glob("*predictor*")] == [".predictor.npz"]
    os.truncate(scene.folder / "unfinished.npz", 500)
    assert scene.recover() == 1


def test_sigkill_during_decomposition_keeps_the_finished_fits(finished):
    scene = Scene(finished, FITS)
    assert scene.meet("kill", "decompose.*predictor", 2)[1] == -signal.SIGKILL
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
    output, status = scene.meet("nan", "unfinished")
    assert (status, "Member 5 of 'srwi' diverged by step 200" in output) == (1, True)
    assert scene.arrays() == {}
    assert scene.recover() == 1


def test_a_second_run_in_the_folder_is_refused_and_the_first_goes_on(finished):
    scene, paused = Scene(finished, PACK), finished.folder / "paused"
    with stopped_afterwards(first := scene.start("pause", "unfinished")):
        wait_until(paused.exists)
        assert "Another run is working on" in finished.run(succeeds=False)
        paused.unlink()
        output = first.communicate()[0]
    assert first.returncode == 0, output
    scene.assert_whole()


def test_jobs_end_with_a_run_that_is_killed_alone(finished):
    with stopped_afterwards(run := Scene(finished, PACK).start("pause", "unfinished")):
        wait_until((finished.folder / "paused").exists)
        jobs = psutil.Process(run.pid).children(recursive=True)
        run.kill()
        wait_until(lambda: not any(map(is_at_work, jobs)), 20)


def is_at_work(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
