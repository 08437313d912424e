"""Draw the figures from the tables and the stored predictions."""

import pandas as pd

from sigmahat.core import storage
from sigmahat.pipeline.plan import Plan
from sigmahat.report import figures
from sigmahat.report.paper import paper_for


def run(plan: Plan) -> None:
    study, tables = plan.study, {path.stem: pd.read_csv(path) for path in plan.tables}
    paper, regression = paper_for(study.data.source, study.model.source), tables["regression"]
    bootstrap = storage.read(plan.bootstrap("drwi")).arrays[str(study.bootstrap.replicates)]
    first = storage.read(plan.delta_predictions(plan.packs["delta"][0]), "0/std/").group("0/std")
    stds = {name: first[f"{name}/{study.delta.ranks[-1]}"] for name in study.delta.estimators}
    figures.use_style()
    drawn = {
        "scatter": figures.scatter(bootstrap, stds, regression, paper),
        "by_rank": figures.by_rank(regression, paper),
        "by_replicates": figures.by_replicates(regression, paper),
        "spectrum": figures.spectrum(tables["spectrum"], study.training.l2),
    }
    for path in plan.figures:
        with storage.atomic(path) as scratch:
            drawn[path.stem].savefig(scratch, dpi=130)
