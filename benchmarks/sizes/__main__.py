"""Do the error bars have the size of a real bootstrap's?   python benchmarks/sizes [STUDY …]

Trains what is missing, scores the studies, and sums up all that have been scored so far. Networks,
scores and the figure are kept in results/sizes.
"""

import argparse

import large_studies
import ordinary_studies
import own_studies
import pandas as pd
import torch
import uneven_studies
from scoring import METHODS, scores
from summary import figure, summary
from trained import FOLDER

from sigmahat.core import storage

HALVES = {
    "design": ordinary_studies.DESIGN + own_studies.DESIGN + uneven_studies.DESIGN,
    "held-out": ordinary_studies.HELD_OUT + own_studies.HELD_OUT + uneven_studies.HELD_OUT,
    "large design": large_studies.DESIGN,
    "large held-out": large_studies.HELD_OUT,
}


def main():
    studies = {study.name: (half, study) for half, some in HALVES.items() for study in some}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="STUDY", help=f"of {', '.join(studies)}")
    parser.add_argument("--half", choices=HALVES, help="design on the first alone")
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=METHODS)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(studies):
        parser.error(f"unknown studies: {', '.join(unknown)}")
    torch.set_num_threads(1)
    for name in arguments.names or studies:
        half, study = studies[name]
        if arguments.methods and arguments.half in (None, half):
            trained = study.trained()
            for row in scores(trained, arguments.methods):
                line = pd.DataFrame([{"study": name, "half": half, **row}])
                storage.write_text(_file(name, row["method"]), line.to_csv(index=False))
                print(line.round(3).to_string(header=False, index=False), flush=True)
    files = (_file(name, method) for name in studies for method in METHODS)
    results = pd.concat(pd.read_csv(file) for file in files if file.exists())
    print(summary(results).round(3).to_string())
    storage.write_text(FOLDER / "sizes.csv", results.to_csv(index=False))
    if len(small := results[~results.half.str.startswith("large")]):
        figure(small).savefig(FOLDER / "sizes.png", dpi=110)


def _file(name, method):
    return FOLDER / "scores" / f"{name}-{method}.csv"


main()
