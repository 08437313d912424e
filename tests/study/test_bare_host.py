"""A study without Snakemake or MLflow has the jobs, the keys and the tables of one with them."""

import shutil
import subprocess
import sys
import zipfile

ABSENT = "snakemake", "mlflow", "pooch", "python_calamine", "xlsxwriter"


def test_it_goes_on_from_snakemakes_results_in_pieces(finished, tmp_path):
    def run(*options):
        command = [sys.executable, "-m", "sigmahat.bare", "study.yaml", "--out", tmp_path, *options]
        variables = finished.environment
        variables["PYTHONPATH"] += f":{tmp_path}"
        given = {"cwd": finished.folder, "env": variables, "text": True}
        return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **given)

    (tmp_path / "sitecustomize.py").write_text(
        f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))"
    )
    shutil.rmtree(summary := next(finished.results.glob("work/summary-*")))
    next(finished.results.glob("work/train-*/drwi/0-5/statistics.npz")).unlink()

    stopped = run("--minutes", "0")
    assert (stopped.returncode, "2 jobs to go" in stopped.stdout) == (75, True), stopped.stdout
    done = run()
    assert done.returncode == 0, done.stdout
    assert "1/2 train drwi 0-5\n2/2 summarise\n" in done.stdout
    assert summary.exists()
    with zipfile.ZipFile(next(tmp_path.glob("*-tables.zip"))) as archive:
        for name in ("tables/regression.csv", "tables/timing.csv", "tables/training.csv"):
            assert archive.read(name) == (finished.results / name).read_bytes()
