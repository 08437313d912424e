"""Put the findings, the tables and the figures on one self-contained page."""

import pandas as pd

from sigmahat.core import storage
from sigmahat.pipeline.plan import Plan
from sigmahat.pipeline.sections import IDLE
from sigmahat.report.page import benchmark_page, comparison_page
from sigmahat.report.paper import paper_for


def run(plan: Plan) -> None:
    study = plan.study
    plan.remove_outdated()
    settings = study.model_dump(mode="json", exclude=IDLE)
    settings["data"] = study.data.model_dump(exclude_defaults=True)
    tables = {path.stem: pd.read_csv(path) for path in plan.tables}
    figures = {path.stem: path.read_bytes() for path in plan.figures}
    if plan.trials:
        storage.write_text(plan.report, benchmark_page(settings, tables, figures))
        return
    del settings["benchmark"]
    trained = storage.read_header(plan.trained(*plan.all_packs[0]))
    facts = storage.read_header(plan.result("assess")) | trained["examples"]
    withheld = [
        name for path in plan.results("withhold") for name in storage.read_header(path)["classes"]
    ]
    facts |= {"weights": trained["weights"], "withheld": withheld, "unfamiliar": study.unfamiliar}
    paper = paper_for(study.data.source, study.model.source)
    storage.write_text(plan.report, comparison_page(settings, tables, figures, facts, paper))
