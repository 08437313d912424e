"""The workflow's own seven studies, whose networks minimise the objective that Delta assumes."""

from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import torch
import yaml
from trained import MEMBERS, Trained, kept, with_weights

from sigmahat.data.readers import read_splits
from sigmahat.ensemble.ensemble import Ensemble
from sigmahat.ensemble.tuning import choose_l2
from sigmahat.study.config.study import parse_study
from sigmahat.study.keys import OUR_CODE
from sigmahat.study.population import STATISTICS, members
from sigmahat.study.problem import LearningProblem
from sigmahat.study.saved_networks import saved_packs
from sigmahat.study.splits import Split

CONFIGS = Path(__file__).parents[2] / "config"


@dataclass(frozen=True)
class OwnStudy:
    name: str
    config: str
    replicates: int
    changes: dict = field(default_factory=dict)
    members: int = MEMBERS
    pack: int = 50
    """How many networks train at once, and are kept together."""
    rank: int | str = "auto"

    def trained(self):
        settings = yaml.safe_load((CONFIGS / f"{self.config}.yaml").read_text("utf-8"))
        for key, value in self.changes.items():
            settings[key] = settings[key] | value if isinstance(value, dict) else value
        study = parse_study(settings | {"name": self.name})
        splits = read_splits(study.data.source, study.likelihood, study.data.settings, study.seed)
        problem = LearningProblem(study, splits, torch.device("cpu"), study.training.l2)
        recipe = (study.data.source, study.model.options, study.training.in_use())
        if study.training.l2 == "auto":
            given = problem.make_model, problem.train, problem.likelihood, study.training.recipe(0)
            chosen = kept(
                f"{self.name}/l2",
                recipe,
                lambda: {"l2": torch.tensor(choose_l2(*given, study.seed, problem.device))},
            )
            problem.l2 = float(chosen["l2"])
        parts = (problem.train, problem.calibration, problem.test)
        return Trained(
            study.likelihood,
            *((part.inputs, part.targets) for part in parts),
            self._networks(problem, recipe, "ensemble", self.members),
            self._networks(problem, recipe, "drwi", self.replicates),
            problem.l2,
            self.rank,
        )

    def _networks(self, problem, recipe, name, count):
        split = Split(problem.study)
        population = split.populations[name]

        @cache
        def pack(first):
            numbers = range(first, min(first + self.pack, count))
            for saved in saved_packs(split, population):
                if set(saved.changes) <= {OUR_CODE} and set(numbers) <= set(
                    members(saved.folder.name)
                ):
                    return problem.networks([saved.folder / STATISTICS], numbers).networks
            options = (
                problem.study.training.in_use() | {"l2": problem.l2} | dict(population.options)
            )
            options |= {"likelihood": problem.study.likelihood, "seed": split.seed, "device": "cpu"}
            return Ensemble.fit(
                problem.make_model, problem.train, members=numbers, population=name, **options
            ).networks

        def weights(index):
            return pack(index - index % self.pack)[index % self.pack].state_dict()

        return [
            with_weights(
                problem.make_model(),
                kept(f"{self.name}/{name}-{i}", recipe, lambda i=i: weights(i)),
            )
            for i in range(count)
        ]


DESIGN = [
    OwnStudy("digits", "digits", 100),
    OwnStudy("concrete", "concrete", 100),
    OwnStudy("cubic", "cubic", 50),
    OwnStudy("mnist-short", "mnist-short", 12, pack=1),
]
HELD_OUT = [
    OwnStudy("weak", "digits", 100, {"training": {"l2": 0.001}}),
    OwnStudy("wine", "concrete", 100, {"data": "wine"}),
    OwnStudy("cifar10-short", "cifar10-short", 6, members=3, pack=1, rank=1000),
]
