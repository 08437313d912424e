"""Read the data once, downloading it if need be, for all later jobs."""

from sigmahat.core import storage
from sigmahat.data.readers import read_splits
from sigmahat.pipeline.plan import Plan


def run(plan: Plan) -> None:
    arrays = dict(vars(read_splits(plan.study.data, plan.study.likelihood == "categorical")))
    header = plan.header("prepare") | {"divisor": arrays.pop("divisor")}
    storage.write(plan.data, header, arrays)
