"""Put the finding, the tables and the figures on one self-contained page."""

import pandas as pd

from sigmahat.core import storage
from sigmahat.pipeline.plan import Plan
from sigmahat.report.page import render
from sigmahat.report.paper import paper_for


def run(plan: Plan) -> None:
    study, header = plan.study, storage.read(plan.statistics(*plan.all_packs[0])).header
    page = render(
        settings=study.model_dump(mode="json", exclude={"compute", "tracking"}),
        sizes={"weights": header["weights"], **header["examples"]},
        tables={path.stem: pd.read_csv(path) for path in plan.tables},
        figures={path.stem: path.read_bytes() for path in plan.figures},
        paper=paper_for(study.data.source, study.model.source),
    )
    storage.write_text(plan.report, page)
