"""Which stages, packs, tables and figures a study has, and the key of each stage."""

import re
from pathlib import Path
from typing import Any

from sigmahat.data.catalogue import SIMULATED
from sigmahat.data.checksums import checksums
from sigmahat.models.sources import locate
from sigmahat.pipeline.code_keys import PACKAGE, WRAPPED_NOISE, code_key, stage_file
from sigmahat.pipeline.config import Study
from sigmahat.pipeline.hardware import pack_size
from sigmahat.pipeline.plan import Plan, digest, members
from sigmahat.pipeline.sections import IDLE, SECOND_SETS
from sigmahat.serving.folder import MANIFEST

_WITHOUT_THE_MODEL = (
    "prepare",
    "second_set",
    "reduce",
    "compare",
    "summarise",
    "draw_figures",
    "write_report",
)


def stage_code(stage: str, study: Study) -> str:
    parts = [code_key(stage_file(stage))]
    if stage not in _WITHOUT_THE_MODEL:
        parts += [code_key(locate(each.model.source)[0]) for each in study.sets() or [study]]
    if stage == "train" and study.model.weights:
        parts.append(code_key(PACKAGE / WRAPPED_NOISE))
    if stage == "write_report":
        parts += [page.read_text("utf-8") for page in sorted(PACKAGE.glob("report/*.html"))]
    return digest(parts)


def make_plan(study: Study) -> Plan:
    plan = Plan(study=study, keys={}, code={})
    (_plan_benchmark if study.benchmark.sets else _plan_comparison)(plan)
    _add(plan, "draw_figures", ["compare", "summarise"])
    _add(plan, "write_report", ["draw_figures"])
    return plan


def exported_methods(study: Study) -> dict[str, str | None]:
    """The method behind each folder of predictors/, if the study has it."""
    choices = {
        "delta": [f"delta_{study.delta.estimators[0]}"],
        "ensemble": ["ensemble_tuned", "ensemble"],
        "bootstrap": ["bootstrap"],
        "hybrid": ["hybrid"],
    }
    return {k: next((m for m in some if m in study.methods), None) for k, some in choices.items()}


def manifests(plan: Plan) -> list[Path]:
    """One for each exported predictor."""
    methods = exported_methods(plan.study) if "export" in plan.keys else {}
    return [plan.folder / "predictors" / name / MANIFEST for name in methods if methods[name]]


def _add(plan: Plan, stage: str, inputs: list[str], *settings: Any) -> None:
    """Inputs that this study lacks are passed over."""
    plan.code[stage] = stage_code(stage, plan.study)
    plan.keys[stage] = digest(plan.code[stage], [plan.keys.get(each) for each in inputs], settings)


def _training_settings(study: Study) -> list[Any]:
    model = study.model
    weights = model.weights and checksums(model.weights)
    return [
        study.seed,
        locate(model.source)[1],
        model.options,
        weights,
        model.variance,
        dict(study.training),
    ]


def _method_settings(study: Study) -> list[Any]:
    """The last is the size of the bootstrap."""
    delta = [study.delta.ranks[-1], study.delta.sketch, study.delta.weights]
    return [study.methods, dict(study.ensemble), delta, study.timing.replicates]


def _plan_comparison(plan: Plan) -> None:
    study, sizes = plan.study, plan.study.population_sizes()
    delta = study.delta
    estimators = sorted(study.delta.estimators)
    methods = _method_settings(study)
    _add(plan, "prepare", [], study.data.fingerprint(), study.likelihood, study.seed)
    if study.cross_validates:
        _add(plan, "tune", ["prepare"], _training_settings(study))
    _add(plan, "train", ["prepare", "tune"], _training_settings(study))
    for population, own in (
        ("ensemble_fgsm", study.ensemble.fgsm),
        ("ensemble_tuned", study.ensemble.members),
    ):
        if population in sizes:
            plan.keys[population] = digest(plan.keys["train"], own)
    if study.bootstrap.kinds:
        _add(plan, "predict_members", ["train"])
        _add(plan, "reduce", ["predict_members"], study.bootstrap.sizes)
    _add(plan, "decompose", ["train"], estimators, delta.max_rank, delta.sketch, delta.weights)
    _add(plan, "predict_delta", ["decompose"], delta.ranks)
    timed = "decompose" if study.times_the_saved_fit else "train"
    _add(plan, "time_delta", [timed], estimators, study.timing.rank, delta.sketch, delta.weights)
    if "hybrid" in study.methods:
        _add(plan, "fit_hybrid", ["train"], study.ensemble.members, delta.max_rank, delta.weights)
    if study.unfamiliar in SECOND_SETS:
        _add(plan, "second_set", ["prepare"], study.unfamiliar, checksums(study.unfamiliar))
    elif study.unfamiliar == "classes":
        _add(plan, "withhold", ["train"], methods[:-1], study.bootstrap.few)
    _add(plan, "assess", ["decompose", "fit_hybrid", "second_set"], methods, study.quality.level)
    exported = exported_methods(study), methods, study.quality.level
    _add(plan, "export", ["decompose", "fit_hybrid", "ensemble_tuned"], exported)
    results = ["reduce", "predict_delta", "time_delta", "assess", "withhold"]
    _add(plan, "compare", results, study.model_dump(exclude=IDLE))
    plan.packs = {population: _packs(plan, population, size) for population, size in sizes.items()}

    compared = bool(study.bootstrap.kinds)
    plan.table_names = [
        *("training", "training_summary", "timing", "spectrum", "quality", "curves"),
        *("regression", "regression_summary") * compared,
        *["variance"] * (compared and "ensemble" in sizes),
    ]
    plan.figure_names = [
        *("spectrum", "calibration", "shift"),
        *("scatter", "by_rank", "by_replicates") * compared,
        *["by_members"] * ("ensemble" in sizes),
        *["extremes"] * study.classifies,
        *["bands"] * (study.data.source == "cubic"),
    ]


def _plan_benchmark(plan: Plan) -> None:
    sets = plan.study.sets()
    plan.code["trial"] = stage_code("trial", plan.study)
    for each in sets:
        source = [each.data.fingerprint(), each.likelihood]
        settings = [source, _training_settings(each), _method_settings(each), each.quality.level]
        key = digest(plan.code["trial"], settings)
        if (label := each.data.source) in plan.trials:
            label += f" ({len(plan.trials) + 1})"
        plan.trials[label] = [f"{key}-{repeat}" for repeat in range(each.repeats)]
    _add(plan, "summarise", [], plan.trials, plan.study.model_dump(exclude=IDLE))
    simulated = any(each.data.source in SIMULATED for each in sets)
    known = simulated and {"network"} < set(plan.study.methods)
    plan.table_names = ["trials", "quality", *["truth"] * known]
    plan.figure_names = ["scores", *["truth"] * known]


def _packs(plan: Plan, population: str, size: int) -> list[str]:
    """Keep the packs that are begun, whatever their size, and fill the gaps with new ones."""
    most = pack_size(plan.study, population)

    def begun(pack: str) -> bool:
        return any(plan.networks(population, pack).parent.glob("[!.]*"))

    names = sorted(path.name for path in plan.population_folder(population).glob("*"))
    kept = {members(n).start: n for n in names if re.fullmatch(r"\d+-\d+", n) and begun(n)}
    packs, first = [], 0
    while first < size:
        stop = min(first + most, size, *(start for start in kept if start > first))
        packs.append(kept.get(first, f"{first}-{stop - 1}"))
        first = members(packs[-1]).stop
    return packs
