"""Write a method's predictor as a folder that needs nothing else from the study."""

from dataclasses import replace
from pathlib import Path

from sigmahat.core import storage
from sigmahat.core.prediction import Predictor
from sigmahat.data.backbone import FOLDER
from sigmahat.delta.delta import Delta
from sigmahat.evaluate.calibration import Calibrated
from sigmahat.report.summary import Summary
from sigmahat.serving.export import export
from sigmahat.serving.exported import Exported, without_backbone
from sigmahat.study.fits import fit_file, fitted
from sigmahat.study.job import Job
from sigmahat.study.method import Method
from sigmahat.study.problem import LearningProblem, on_a_device


def run(
    job: Job,
    data: Path,
    features: Path | None,
    tuned: Path | None,
    networks: list[Path],
    fits: list[Path],
    summary: Path | None,
    refitted: list[Path],
    receipt: Path,
) -> None:
    folder = receipt.parent
    if summary:
        variant = Summary.load(summary).facts["recommended"]
    else:
        variant = job.split.exported[folder.name].chosen[0]
    method = job.split.variants[variant]
    record = next((path for path in fits if path.stem == method.name), None)
    twin = next((path.parent for path in refitted if path.parent.name == method.exported_as), None)
    with on_a_device(job.study, data, tuned) as problem:
        if twin and variant == method.chosen[0]:
            predictor = without_backbone(twin).predictor
        elif method.refits_for_export:
            final = replace(problem, data=problem.data.calibrating_on_test_rows())
            predictor = _calibrated(method, variant, final, networks, None)
        else:
            predictor = _calibrated(method, variant, problem, networks, record)
        source, options, _, outputs = problem.architecture
        model = {"source": source, "options": options, "outputs": outputs}
        job.confirm()
        copied = export(
            Exported(predictor, problem.data.encoder, model if method.population else {}),
            folder,
            method=variant,
            label=method.variants[variant].label,
            sample=problem.data.encoder.divided(problem.data.x_test[:8]),
            watched=problem.watched,
            backbone=features and features.with_name(FOLDER),
            twins=[*map(fit_file, fits), *folder.parent.glob(f"*/{storage.PREDICTOR_FILE}")],
        )
    job.confirm()
    if copied and summary:
        job.tell(f"Each predictor holds a copy of {', '.join(copied)}.")
    receipt.touch()


def _calibrated(
    method: Method,
    variant: str,
    problem: LearningProblem,
    networks: list[Path],
    record: Path | None,
) -> Predictor:
    predictor = method.using(fit := fitted(method, problem, networks, record), variant)
    predictor = predictor.alone() if isinstance(predictor, Delta) else predictor
    if not method.can_calibrate(problem):
        return predictor
    (p,) = method.predict_calibration_rows(fit, [predictor], problem)
    return Calibrated(predictor, method.calibration(p, problem))
