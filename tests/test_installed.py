"""The package as a user gets it, in a folder outside the checkout."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from workbench import ROOT

from sigmahat.cli import main

MODULE = """
from sigmahat.cli import snakefile

module study:
    snakefile: str(snakefile())
    config: {"name": "inner", "data": "digits", "bootstrap": {"replicates": 2}}

use rule * from study as study_*
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Installs from a git URL, for which pip builds the wheel. Runs commands in an empty folder."""
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    repository, site, home = (tmp_path_factory.mktemp(name) for name in ("git", "site", "home"))

    def run(*command, cwd=home):
        environment = os.environ | {"PYTHONPATH": str(site)}
        done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
        assert not done.returncode, done.stdout + done.stderr
        return done.stdout + done.stderr

    for name in ("src", "workflow", "profiles", "config"):
        shutil.copytree(ROOT / name, repository / name)
    for name in ("Snakefile", "pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    author = ("-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=0")
    for step in (["init"], ["add", "."], ["commit", "-m", "All"]):
        run("git", *author, *step, cwd=repository)
    offline = ("--no-deps", "--no-index", "--no-build-isolation", "--no-compile")
    url = f"git+{repository.as_uri()}"
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, url)
    run.site, run.home = site, home
    return run


def test_the_installed_command_plans_the_default_study(run):
    planned = run(run.site / "bin" / "sigmahat", "run", "--dry-run")
    assert str(run.site / "sigmahat" / "bundled" / "profiles") in planned
    assert "results/digits/report.html" in planned


def test_the_installed_command_tells_its_version(run):
    _, version = run(run.site / "bin" / "sigmahat", "--version").split()
    assert (run.site / f"sigmahat-{version}.dist-info").is_dir()
    assert f"## {version}\n" in (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("names", "message"),
    [(["typo.yaml"], "no config typo.yaml in"), ([__file__, "adopt"], "target before")],
)
def test_a_config_that_does_not_exist_is_named(names, message, monkeypatch):
    monkeypatch.setattr("sys.argv", ["sigmahat", "run", "--cores", "1", "--configfile", *names])
    with pytest.raises(SystemExit, match=message):
        main()


def test_the_workflow_loads_as_a_module(run):
    (run.home / "outer.smk").write_text(MODULE)
    snakemake = (sys.executable, "-m", "snakemake", "--snakefile", "outer.smk", "--cores", "1")
    assert "results/inner/report.html" in run(*snakemake, "--dry-run", "study_all")
    finished = run(*snakemake, "--until", "study_prepare", "--", "study_all")
    assert re.search(r"Finished .*study_prepare", finished)
