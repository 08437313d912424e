"""One split of one of a benchmark's data sets: train every method, and score it."""

import sigmahat.ensemble.trainer  # noqa: F401 (loads Lightning before the job is forked)
from sigmahat.core import storage
from sigmahat.pipeline.compute import claimed_device
from sigmahat.pipeline.materials import Materials
from sigmahat.pipeline.methods import NEED_NO_CALIBRATION, FreshMethods
from sigmahat.pipeline.plan import Plan


def run(plan: Plan, trial: str) -> None:
    study, repeat = plan.set_of(trial), int(trial.split("-")[1])
    splits, quality = study.data.read(study.likelihood, study.seed, repeat), {}
    arrays: dict[str, storage.Array] = {}
    study.seed = study.seed * 1000 + repeat  # new initial weights are part of a repeat
    with claimed_device(study.compute) as device:
        materials = Materials(study, splits, device, study.training.l2)
        methods = FreshMethods(materials)
        for method in study.methods:
            predictor = methods[method]
            p = predictor.predict(materials.test.inputs)
            if splits.truth is not None:
                own = materials.in_own_units(p)
                arrays |= {
                    f"mean/{method}": own.mean.numpy(),
                    f"std/{method}": own.epistemic_std.numpy(),
                }
            if methods.can_calibrate and method not in NEED_NO_CALIBRATION:
                p = methods.calibration(predictor).apply(p, predictor.likelihood)
            quality[method] = methods.test_scores(p, predictor)
    if splits.truth is not None:
        arrays["truth"] = splits.encoder.in_own_units(splits.truth)
    header = {"study": study.model_dump(), "repeat": repeat, "quality": quality}
    storage.write(plan.trial(trial), header, arrays)
