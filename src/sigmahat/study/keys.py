"""What each job depends on besides its input files: settings, code, and the user's own files.

A job's key digests all that and the paths of its inputs, and is part of its outputs' paths. A stale
result therefore has another path: it is never used, and never overwritten.
"""

import hashlib
import inspect
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sigmahat.data.catalogue import NAMED
from sigmahat.data.checksums import checksums
from sigmahat.data.sources import READERS, source_kind
from sigmahat.data.user_code import user_files
from sigmahat.models.sources import BUILT_IN, locate
from sigmahat.study.code_keys import PACKAGE, code_key, users_code_key
from sigmahat.study.config.sections import IDLE
from sigmahat.study.config.study import Study
from sigmahat.study.method import Method
from sigmahat.study.population import Population
from sigmahat.study.splits import Split
from sigmahat.study.tracking import local_store

THE_DATA, THE_SETTINGS, OUR_CODE = "the data", "the training settings", "sigmahat's code"
THE_RESAMPLING = "the resampling"  # which before 0.6.0 was by row in every study
# An ensemble imports the Delta method only for networks that were trained elsewhere.
_WITHOUT_DELTA = ("ensemble/wrapped_noise.py", "study/method.py")


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:12]


def fingerprint(stage: str, split: Split, wildcards: Mapping[str, str]) -> str:
    study, methods = split.study, list(split.methods.values())
    match stage:
        case "embed":
            data = study.data
            contents = [checksums(str(file)) for file in data.files]
            return digest(contents, bool(data.test), data.backbone, _code(stage))
        case "prepare":
            return digest(data_digest(split), _reader_code(study))
        case "fetch_unfamiliar":
            return digest(study.unfamiliar, checksums(study.unfamiliar), _code(stage))
        case "tune" | "train":
            return digest(provenance(split, split.populations.get(wildcards.get("population", ""))))
        case "reduce":
            return digest(
                study.bootstrap.sizes, _model(study), code_key([_file(stage)], _WITHOUT_DELTA)
            )
        case "fit" | "predict" | "probe":
            method = split.methods[wildcards["method"]]
            fit = [method.name, method.members, method.fit_settings, sorted(method.chosen)]
            ranks = {"predict": method.ranks, "probe": [method.ranks[-1:], study.timing.rank]}
            return digest(fit, ranks.get(stage), _model(study), _code(stage, method))
        case "score":
            return digest(study.quality.level, _code(stage))
        case "export":
            if exported := split.exported.get(wildcards["predictor"]):
                methods = [exported]
            choices = [[m.chosen[0], m.members, m.fit_settings, m.ranks[-1:]] for m in methods]
            return digest(choices, study.quality.level, _model(study), _code(stage, *methods))
        case "summarise":
            labels = [[m.variants, [each.label for each in m.populations]] for m in methods]
            settings = study.model_dump(mode="json", exclude=IDLE)
            return digest(settings, labels, _code(stage, *methods))
        case "draw" | "report":  # here the wording is the result
            pages = sorted(PACKAGE.glob("report/*.html")) if stage == "report" else []
            return digest(
                [page.read_text("utf-8") for page in pages], code_key([_file(stage)], wording=True)
            )
    return digest(local_store.place(), study.tracking.experiment)  # for track and its follower


def provenance(split: Split, population: Population | None) -> dict[str, str]:
    """All but the data that decides a population's networks, or else λ, by the names users see."""
    study, own = split.study, population or Population("", 0)
    files = [_file("train" if population else "tune"), *_source_files(study.model.source)]
    if own.train:
        files.append(Path(inspect.getfile(own.train)))
    further = {THE_RESAMPLING: "by group"} if _heeds_groups(study, own) else {}
    if loop := study.training.loop:
        files += user_files(loop[0])
        further["the training loop"] = digest(users_code_key(loop[0]))
    readers = [f"data/{reader}" for reader in READERS.values()]  # the one in use is added below
    code = code_key(files, [*readers, *(() if study.model.weights else _WITHOUT_DELTA)])
    return further | {
        "the model": digest(_model(study)),
        THE_SETTINGS: training_digest(split, own),
        OUR_CODE: digest(code, _reader_code(study)),
    }


def _heeds_groups(study: Study, population: Population) -> bool:
    """Whether its networks are resampled, or something of them is cross-validated, by group."""
    if not (study.data.group or study.data.time):
        return False
    chooses = population.own_recipe or study.training.l2 == "auto" or study.likelihood == "gaussian"
    return population.is_reference or chooses


def training_digest(split: Split, population: Population) -> str:
    recipe = None if population.own_recipe else split.study.training.in_use()
    return digest(split.seed, recipe, dict(population.options))


def _source_files(source: str) -> list[Path]:
    file = locate(source)[0]
    return [file] if source in BUILT_IN else user_files(file)


def _file(stage: str) -> Path:
    return PACKAGE / "study" / "stages" / f"{stage}.py"


def _code(stage: str, *methods: Method) -> str:
    return code_key([_file(stage), *(Path(inspect.getfile(type(m))) for m in methods)])


def data_digest(split: Split) -> str:
    """Changes with the files' contents, but not with their names."""
    study, data = split.study, split.study.data
    contents = [checksums(str(file)) for file in data.files]
    if data.source in NAMED:
        contents.append([data.source, *checksums(data.source)])
    elif source_kind(data.source) == "function":
        contents[0] = [users_code_key(data.files[0]), data.source.rpartition(":")[2]]
    settings = data.model_dump(exclude={"source", "test", "watch"}, exclude_defaults=True)
    choices = study.likelihood, study.seed, split.repeat, split.withholds_classes
    return digest(contents, settings, bool(data.test), choices)


def _reader_code(study: Study) -> str:
    """Editing one reader retrains only the studies that use it."""
    used = READERS[source_kind(study.data.source)]
    others = [f"data/{reader}" for reader in READERS.values() if reader != used]
    own = user_files(study.data.files[0]) if source_kind(study.data.source) == "function" else []
    if study.data.backbone:
        own = [_file("embed")]
    return code_key([_file("prepare")], others) + code_key([PACKAGE / "data" / used, *own])


def _model(study: Study) -> list[Any]:
    model = study.model
    file, function = locate(model.source)
    code = None if model.source in BUILT_IN else users_code_key(file)
    contents = [checksums(each) for each in (model.weights, *model.watch) if each]
    return [function, code, contents, model.options, model.variance]
