"""The run, its wildcards, and what rules ask of the machines."""

import re
from pathlib import Path

from sigmahat.study import hardware
from sigmahat.study.graph import Wildcards
from sigmahat.study.method import method_kinds
from sigmahat.study.snakemake_run import Run

run = Run(workflow, config, rules, Path(str(workflow.current_basedir)).parents[1] / "config")
graph = run.graph
path, command = graph.path, graph.command


wildcard_constraints:
    study="|".join(map(re.escape, graph.studies)),
    split=r"([\w.]+(-\d+)?/)?",  # nothing for the main split, or a folder: withheld/, wine-3/
    key="[0-9a-f]{12}",
    method=r"\w+",
    population=r"\w+",
    pack=r"\d+-\d+",  # the first and last of its networks
    fit_folder="|".join(kind.fit_folder for kind in method_kinds() if kind.fit_folder),
    predictor=r"\w+",
    table=r"\w+",
    figure=r"\w+",


# ---- Upkeep


def adoptable():
    return [each for study in graph.studies for each in graph.adoptable(study)]


def data_of_saved_networks(wildcards):
    return list({path("prepare", graph.at(split)) for split, _ in adoptable()})


def adopt_saved_networks():
    from sigmahat.study.adoption import adopt

    count = 0
    for split, population in adoptable():
        w = Wildcards(graph.at(split), population=population.name)
        tuned = next(map(Path, tuned_l2(w)), None)
        folder = graph.population_folder(split, population.name)
        count += adopt(split, population, Path(path("prepare", w)), tuned, folder)
    print(f"Adopted {count:,} networks. Now run the study as usual.")


# ---- Resources. On a cluster, memory and time grow with each attempt.


def fits_wait_for_it(w):
    """A priority. The longest chains of jobs begin with these networks."""
    methods = graph.split(w).methods.values()
    return 7 if any(m.fit_folder and m.population and m.population.name == w.population for m in methods) else 3


def environment(wildcards):
    """The one that environment.yml makes. Snakemake would call conda even where it is not used."""
    return "sigmahat" if run.uses_conda else None


def threads_per_job(w):
    return graph.studies[w.study].compute.threads


def requests(minutes, runs_networks=True, holds_fits=False):
    def memory(w, attempt):
        return attempt * hardware.megabytes(graph.studies[w.study], holds_fits)

    def gpu(w):
        return 1 if runs_networks and graph.studies[w.study].compute.device == "cuda" else None

    return {"mem_mb": memory, "runtime": lambda w, attempt: attempt * minutes, "gpu": gpu}
