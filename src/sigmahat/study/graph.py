"""The path of a job's result, from what the rules say of its inputs.

The rules are the only statement of what depends on what. A job's key digests its own fingerprint
and the paths of its inputs, which hold their keys in turn.
"""

import re
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from sigmahat.study.config.study import Study
from sigmahat.study.keys import digest, fingerprint
from sigmahat.study.population import STATISTICS, Population
from sigmahat.study.saved_networks import is_trained, packs_in, saved_packs
from sigmahat.study.splits import Split, splits_of


class Wildcards(dict[str, str]):
    """As much of Snakemake's own as input functions use."""

    __getattr__ = dict.__getitem__


class Graph:
    def __init__(self, studies: list[Study], rules: Any, python: str) -> None:
        """`rules` is the Snakefile's variable of that name."""
        self.studies = {study.name: study for study in studies}
        self.splits = {study.name: splits_of(study) for study in studies}
        self.keys: dict[tuple[Any, ...], str] = {}
        """Of every job that has been asked for."""
        self._rules, self._python = rules, python
        self._fingerprints: dict[tuple[Any, ...], str] = {}
        self._packs: dict[tuple[str, ...], list[str]] = {}

    def split(self, wildcards: Any) -> Split:
        if name := wildcards.get("split"):
            return self.splits[wildcards.study][name]
        return self.splits[wildcards.study].get("") or Split(self.studies[wildcards.study])

    def path(self, rule: str, wildcards: Any, **others: str) -> str:
        """The first output of `rule` for these wildcards, of which `others` replace some.

        Its key needs the paths of its inputs, so this calls the rule's input functions, which call
        this. A rule with the wildcard `stage` stands for that stage, and takes its fingerprint.
        """
        pattern, given = (
            getattr(self._rules, rule).output[0],
            {"split": ""} | dict(wildcards.items()) | others,
        )
        own = Wildcards({n: given[n] for n in re.findall(r"{(\w+)}", pattern) if n != "key"})
        if (job := (rule, *own.items())) not in self.keys:
            inputs = [
                each(own) if callable(each) else each for each in getattr(self._rules, rule).input
            ]
            self.keys[job] = digest(self._fingerprint(own.get("stage", rule), own), inputs)
        return str(pattern).format(key=self.keys[job], **own)

    def command(self, stage: str) -> Callable[..., str]:
        """A rule's param: how its shell command begins."""

        # Snakemake reruns nothing for a param that takes `output`. Keys decide that.
        def command(wildcards: Any, output: Any) -> str:
            given = Wildcards(wildcards.items())
            if given.pop("key", None) and self.path(stage, given) not in output:
                raise ValueError(f"{output} is of other settings, code or data than this run's.")
            job = [stage, self._fingerprint(stage, given), *map("=".join, given.items())]
            return shlex.join([self._python, "-P", "-m", "sigmahat.study", *job])

        return command

    def _fingerprint(self, stage: str, wildcards: Wildcards) -> str:
        job = (
            stage,
            *(wildcards.get(n) for n in ("study", "split", "population", "method", "predictor")),
        )
        if job not in self._fingerprints:
            self._fingerprints[job] = fingerprint(stage, self.split(wildcards), wildcards)
        return self._fingerprints[job]

    def population_folder(self, split: Split, population: str) -> Path:
        return Path(self.path("train", self.at(split), population=population, pack="0-0")).parents[
            1
        ]

    def packs(self, split: Split, population: str) -> list[str]:
        if (place := (split.study.name, split.name, population)) not in self._packs:
            folder = self.population_folder(split, population)
            self._packs[place] = packs_in(folder, split, split.populations[population])
        return self._packs[place]

    def untrained(self, study: str) -> Iterator[tuple[Split, Population, Path]]:
        for split, population in self.populations(study):
            folder = self.population_folder(split, population.name)
            packs = (folder / pack for pack in self.packs(split, population.name))
            yield from ((split, population, pack) for pack in packs if not _needs_no_training(pack))

    def adoptable(self, study: str) -> list[tuple[Split, Population]]:
        """The populations that lack networks, of which an earlier sigmahat left some."""
        lacking = {(s.name, p.name): (s, p) for s, p, _ in self.untrained(study)}.values()
        return [each for each in lacking if any(pack.is_adoptable for pack in saved_packs(*each))]

    def populations(self, study: str) -> Iterator[tuple[Split, Population]]:
        return ((s, each) for s in self.splits[study].values() for each in s.populations.values())

    @staticmethod
    def at(split: Split) -> Wildcards:
        return Wildcards(study=split.study.name, split=split.name)


def _needs_no_training(pack: Path) -> bool:
    """A split that could withhold no class has statistics without networks."""
    return is_trained(pack) or (pack / STATISTICS).exists()
