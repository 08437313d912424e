"""A study's splits, and the methods and networks that each has.

Every study is run on splits of its data: the main one, one that withholds some classes from
training, or a benchmark's repeats. They all pass through the same stages.
"""

import re
from dataclasses import dataclass
from functools import cached_property

from sigmahat.data.sources import source_kind
from sigmahat.study.config.study import Study
from sigmahat.study.method import Method, method_kinds
from sigmahat.study.population import Population

MAIN, WITHHELD = "", "withheld/"
_TABLES = ("training", "training_summary", "timing", "quality", "curves")
_OF_A_TABLE = ("coverage", "baselines")


@dataclass(frozen=True)
class Split:
    study: Study
    """For a benchmark, with its set's own data, model and training."""
    name: str = MAIN
    """Its folder under `work/`."""
    data_set: str = ""
    """A benchmark's name for its set."""
    repeat: int = 0

    @property
    def is_main(self) -> bool:
        return self.name == MAIN

    @property
    def withholds_classes(self) -> bool:
        return self.name == WITHHELD

    @property
    def seed(self) -> int:
        """Of the networks. New initial weights are part of a benchmark's repeat."""
        return self.study.seed * 1000 + self.repeat if self.data_set else self.study.seed

    @cached_property
    def methods(self) -> dict[str, Method]:
        every, named = [kind(self) for kind in method_kinds()], self.study.benchmark.methods
        return {m.name: m for m in every if (m.variants.keys() & named if named else m.wanted)}

    @cached_property
    def variants(self) -> dict[str, Method]:
        """The rows of the tables, in their order."""
        found = {name: method for method in self.methods.values() for name in method.chosen}
        return {name: found[name] for name in self.study.benchmark.methods or found}

    @cached_property
    def populations(self) -> dict[str, Population]:
        needed = [each for method in self.methods.values() for each in method.populations]
        largest = {each.name: each for each in sorted(needed, key=lambda each: each.size)}
        return {each.name: largest[each.name] for each in needed}

    @property
    def references(self) -> list[str]:
        """The populations that the methods are compared with. The first sets the scores."""
        return [
            name for name, each in self.populations.items() if each.is_reference and self.is_main
        ]

    @property
    def exported(self) -> dict[str, Method]:
        """By folder. Of two methods that name the same one, the later has it."""
        return {m.exported_as: m for m in self.methods.values() if m.exported_as and self.is_main}


def splits_of(study: Study) -> dict[str, Split]:
    found = [] if study.is_benchmark else [Split(study)]
    if found and study.unfamiliar == "classes":
        found.append(Split(study, WITHHELD))
    folders: list[str] = []
    for number, each in enumerate(study.sets(), start=1):
        label, folder = each.data.source, re.sub(r"\W+", "_", each.data.source).strip("_")[-60:]
        if folder in folders:
            label, folder = f"{label} ({number})", f"{folder}.{number}"
        folders.append(folder)
        found += [Split(each, f"{folder}-{n}/", label, n) for n in range(each.repeats)]
    return {split.name: split for split in found}


def tables_and_figures(study: Study) -> tuple[list[str], list[str]]:
    """The names of those that the study makes."""
    if study.is_benchmark:
        splits = splits_of(study).values()
        known = any(
            each.study.data.is_simulated and {"network"} < set(each.variants) for each in splits
        )
        truth = ["truth"] if known else []
        return ["trials", "quality", *truth], ["scores", *truth]
    split = Split(study)
    tables = [*_TABLES, *(name for method in split.methods.values() for name in method.tables)]
    tables += _OF_A_TABLE if source_kind(study.data.source) == "table" else ()
    figures = [name for method in split.methods.values() for name in method.figures]
    figures += ["calibration", "shift", *["extremes"] * study.classifies]
    figures += ["bands"] * (study.data.source == "cubic")
    return [name for name in tables if split.references or name != "variance"], figures


def possible_results() -> set[str]:
    """The names that the tables, figures and predictors of one study or another have."""
    own = (
        name for kind in method_kinds() for name in (*kind.tables, *kind.figures, kind.exported_as)
    )
    others = ("trials", "truth", "scores", "calibration", "shift", "extremes", "bands")
    return {*_TABLES, *_OF_A_TABLE, *others, *filter(None, own)}
