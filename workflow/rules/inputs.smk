"""The functions by which rules name their inputs.

`path(RULE, wildcards)` is a rule's output. It fills in {key}, a digest of that job's settings, code
and inputs, so a change in any of them asks for a file that does not exist yet.
"""

from sigmahat.serving.folder import RECOMMENDED
from sigmahat.study.config.sections import SECOND_SETS
from sigmahat.study.population import members
from sigmahat.study.splits import MAIN, tables_and_figures


def everything():
    """Keyed files too: Snakemake looks no further than a report that exists."""
    return [file for study in graph.studies for file in results_of(Wildcards(study=study))]


def results_of(w):
    keyed = [path("mark", w, stage=stage) for stage in ("summarise", "draw", "report")]
    return [report_of(w), *tables(w), *figures(w), *keyed, *predictors(w), path("track", w)]


# ---- Data and networks


def photo_features(w):
    """All splits of the same photos share those of the first."""
    photos = graph.split(w).study.data
    same = (name for name, split in graph.splits[w.study].items() if split.study.data == photos)
    return [path("embed", w, split=next(same))] if photos.backbone else []


def data(w):
    """A benchmark as a whole has none: only its splits do."""
    return [path("prepare", w)] if "split" in w.keys() or not is_benchmark(w) else []


def unfamiliar_images(w):
    split = graph.split(w)
    wanted = split.is_main and split.study.unfamiliar in SECOND_SETS
    return [path("fetch_unfamiliar", w)] if wanted else []


def tuned_l2(w):
    split = graph.split(w)
    if "method" in w.keys() or "population" in w.keys():
        population = split.populations[w.population] if "population" in w.keys() else method_of(w).population
        if not population or population.own_recipe:
            return []
    if split.study.training.l2 != "auto" or not data(w):
        return []
    return [path("tune", w, split=MAIN if split.withholds_classes else split.name)]


def trained(w, population, numbers=None):
    """The packs that hold these members of a population, or all of them."""
    packs = graph.packs(graph.split(w), population)
    return [
        path("train", w, population=population, pack=pack)
        for pack in packs
        if numbers is None or set(members(pack)) & set(numbers)
    ]


def population_networks(w):
    return trained(w, w.population)


def all_networks(w):
    populations = () if is_benchmark(w) else graph.split(w).populations
    return [file for population in populations for file in trained(w, population)]


# ---- Methods


def method_of(w):
    return graph.split(w).methods[w.method]


def method_networks(w, method=None):
    """Those of the repetitions in the job's pack, or else of the first."""
    method, repetitions = method or method_of(w), members(w.get("pack", "0-0"))
    numbers = range(repetitions.start * method.members, repetitions.stop * method.members)
    return trained(w, method.population.name, numbers) if method.population else []


def first_fit(w, method=None):
    """Only the main split's fits are used again, so the others' are not saved."""
    method = method or method_of(w)
    if not (method.fit_folder and graph.split(w).is_main):
        return []
    return [path("fit", w, method=method.name, fit_folder=method.fit_folder)]


def repetition_packs(split, method):
    """Where each network is a repetition, these follow the packs that it was trained in."""
    if method.members > 1:
        return [f"{number}-{number}" for number in range(method.repetitions)]
    packs = map(members, graph.packs(split, method.populations[0].name))
    return [f"{p.start}-{min(p.stop, method.repetitions) - 1}" for p in packs if p.start < method.repetitions]


def all_predictions(w):
    split = graph.split(w)
    return [
        path("predict", w, method=name, pack=pack)
        for name, method in split.methods.items()
        for pack in (repetition_packs(split, method) if data(w) else ())
    ]


def all_probes(w):
    return [path("probe", w, method=name) for name in graph.split(w).methods if data(w)]


def all_spreads(w):
    return [path("reduce", w, population=name) for name in graph.split(w).references if data(w)]


def all_scores(w):
    return [path("score", w, split=split) for split in graph.splits[w.study]]


# ---- Results


def is_benchmark(w):
    return graph.studies[w.study].is_benchmark


def summary(w):
    return path("summarise", w)


def current(stage):
    return lambda w: path("mark", w, stage=stage)


def tables(w):
    return expand(rules.table.output, study=w.study, table=tables_and_figures(graph.studies[w.study])[0])


def figures(w):
    return expand(rules.draw.output, study=w.study, figure=tables_and_figures(graph.studies[w.study])[1])


def report_of(w):
    return rules.report.output.report.format(study=w.study)


def predictors(w):
    if is_benchmark(w):
        return []
    return [path("export", w, predictor=name) for name in [*graph.split(w).exported, RECOMMENDED.name]]


def export_inputs(w):
    """Any method may turn out to be the recommended one."""
    split = graph.split(w)
    if w.predictor != RECOMMENDED.name:
        return [split.exported[w.predictor]]
    return [method for method in split.methods.values() if method.exported_as]


def exported_networks(w):
    return list(dict.fromkeys(file for m in export_inputs(w) for file in method_networks(w, m)))


def exported_fits(w):
    return [file for method in export_inputs(w) for file in first_fit(w, method)]


def refitted_predictors(w):
    """If one of these is recommended, it need not be fitted once more."""
    exported = graph.split(w).exported
    return [path("export", w, predictor=name) for name in exported if exported[name].refits_for_export]


def if_recommended(inputs):
    return lambda w: inputs(w) if w.predictor == RECOMMENDED.name else []
