"""The workflow's own seven studies, whose networks minimise the objective that Delta assumes."""

from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import torch
import yaml
from trained import MEMBERS, Trained, kept, with_weights

from sigmahat.pipeline.config import parse_study
from sigmahat.pipeline.materials import Materials
from sigmahat.pipeline.plan import members
from sigmahat.pipeline.planning import make_plan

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
        splits = study.data.read(study.likelihood, study.seed)
        materials = Materials(study, splits, torch.device("cpu"), study.training.l2)
        recipe = (study.data.source, study.model.options, dict(study.training))
        if study.cross_validates:
            chosen = kept(
                f"{self.name}/l2", recipe, lambda: {"l2": torch.tensor(materials.choose_l2())}
            )
            materials.l2 = float(chosen["l2"])
        parts = (materials.train, materials.calibration, materials.test)
        return Trained(
            study.likelihood,
            *((part.inputs, part.targets) for part in parts),
            self._networks(materials, recipe, "ensemble", self.members),
            self._networks(materials, recipe, "drwi", self.replicates),
            materials.l2,
            self.rank,
        )

    def _networks(self, materials, recipe, population, count):
        @cache
        def pack(first):
            numbers = range(first, min(first + self.pack, count))
            return _from_workflow(materials, population, numbers.stop)[first:] or (
                materials.fit(population, numbers, materials.train).networks
            )

        def weights(index):
            return pack(index - index % self.pack)[index % self.pack].state_dict()

        return [
            with_weights(
                materials.make_model(),
                kept(f"{self.name}/{population}-{i}", recipe, lambda i=i: weights(i)),
            )
            for i in range(count)
        ]


def _from_workflow(materials, population, count):
    """The first networks of a population, if a run of the workflow has left them all."""
    plan = make_plan(materials.study)
    packs = [pack for pack in plan.packs.get(population, ()) if members(pack).start < count]
    there = packs and all(plan.networks(population, pack).exists() for pack in packs)
    if not there or members(packs[-1]).stop < count:
        return []
    return [n for pack in packs for n in materials.saved(plan, population, pack).networks][:count]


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
