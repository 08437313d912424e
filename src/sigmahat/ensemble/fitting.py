"""A factory, data and settings, with every check made before training."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import nn

from sigmahat.core.choices import require_choice
from sigmahat.core.conventions import check_outputs
from sigmahat.core.devices import default_device, moved, with_float64
from sigmahat.core.examples import Batches, Examples
from sigmahat.core.inputs import probe_of
from sigmahat.core.lazy_layers import shaped_by
from sigmahat.core.likelihoods import Heteroscedastic, Likelihood
from sigmahat.core.network import fingerprint, outputs_for, placed
from sigmahat.core.placement import require_batch_axis
from sigmahat.core.random_state import all_seeded
from sigmahat.core.reading import as_batches
from sigmahat.core.targets import prepared
from sigmahat.core.torch_internals import uncompiled
from sigmahat.core.weighting import Weighting
from sigmahat.ensemble.members import Member
from sigmahat.ensemble.recipe import Recipe, require_count
from sigmahat.ensemble.target_scale import require_within_reach

Factory = Callable[[], nn.Module]


def make_members(
    members: int | range, seed: int, population: str, resample: bool, init: str
) -> list[Member]:
    if not isinstance(seed, Integral):
        raise ValueError(f"seed must be a whole number, not {seed!r}.")
    require_choice("init", init, ("independent", "shared"))
    require_count("members", len(members) if isinstance(members, range) else members, 1)
    if init == "shared" and not resample:
        raise ValueError(
            "With init='shared' and resample=False all members would be the same network. "
            "Use resample=True or init='independent'."
        )
    indices = members if isinstance(members, range) else range(members)
    return [Member(int(seed), population, i, bool(resample), init == "shared") for i in indices]


def recipe_from(settings: Mapping[str, Any], rows: int, likelihood: Likelihood) -> Recipe:
    """`epochs` become steps, and arrays become plain numbers, which can be saved."""
    fields = {k: np.asarray(v).tolist() if hasattr(v, "dtype") else v for k, v in settings.items()}
    for key in fields:
        require_choice("training setting", key, (*Recipe.__dataclass_fields__, "epochs"))
    if np.ndim(fields.get("fgsm", 0)) > 1:
        fields["fgsm"] = np.ravel(fields["fgsm"]).tolist()
    if "epochs" in fields:
        if "steps" in fields:
            raise ValueError("Give steps or epochs, not both.")
        require_count("epochs", epochs := fields.pop("epochs"), 1)
        batch_size = Recipe(batch_size=fields.get("batch_size", Recipe.batch_size)).batch_size
        fields["steps"] = epochs * math.ceil(rows / batch_size)
    recipe = Recipe(**fields)
    if recipe.beta and not isinstance(likelihood, Heteroscedastic):
        raise ValueError(f"beta belongs to likelihood='heteroscedastic', not {likelihood.name!r}.")
    return recipe


@dataclass(frozen=True)
class Setup:
    """What any training starts from: a model and examples that are known to suit each other."""

    make_model: Factory
    examples: Batches
    """Checked, and on the training device."""
    likelihood: Likelihood
    sample: nn.Module
    """An untrained network."""

    @classmethod
    def open(
        cls,
        make_model: Factory,
        data: Any,
        likelihood: Likelihood,
        member: Member,
        device: torch.device | str | None,
        weighting: Weighting | None = None,
    ) -> "Setup":
        require_factory(make_model)
        examples = as_batches(data)
        make_model = shaped_by(inputs := examples.sample.inputs, make_model)
        _check_seeding(make_model, member)
        sample = moved(member.build(make_model), with_float64(device or default_device()))
        require_batch_axis(sample, inputs)
        examples, likelihood = prepared(sample, examples, likelihood, weighting)
        check_outputs(sample, inputs, likelihood)
        require_within_reach(outputs_for(sample, probe_of(inputs)), examples.sample, likelihood)
        return cls(make_model, examples.mapped(partial(_placed, sample)), likelihood, sample)

    @property
    def device(self) -> torch.device:
        return next(self.sample.parameters()).device


def _placed(module: nn.Module, batch: Examples) -> Examples:
    targets = batch.targets.to(next(module.parameters()).device)
    return replace(batch, inputs=placed(batch.inputs, module), targets=targets).marked(None, None)


def lightning_package(make_model: Factory) -> str | None:
    """`lightning.pytorch` or `pytorch_lightning`, if the model is a LightningModule with a
    `training_step`. Neither is imported to find out."""
    require_factory(make_model)
    with all_seeded(0, torch.device("cpu")):
        model = make_model()
    kind: Any = type(uncompiled(model))
    for base in kind.__mro__:
        if base.__name__ == "LightningModule" and base.__module__.endswith(".core.module"):
            has_step = kind.training_step is not base.training_step
            return base.__module__.removesuffix(".core.module") if has_step else None
    return None


def require_factory(make_model: Factory) -> None:
    if isinstance(make_model, nn.Module) or not callable(make_model):
        raise TypeError(
            "make_model must be a function that returns a new model, so that members differ. "
            "Pass the class or `lambda: Model()`, not an instance."
        )


def _check_seeding(make_model: Factory, member: Member) -> None:
    first = fingerprint(member.build(make_model))
    if fingerprint(member.build(make_model)) != first:
        raise ValueError(
            "make_model draws weights from a source that the seed does not reach. "
            "Draw them with torch's default generator."
        )
    other = replace(member, index=member.index + 1)
    if not member.resample and fingerprint(other.build(make_model)) == first:
        raise ValueError(
            "make_model returns the same weights every time, so the members would not differ. "
            "Build a new model in it, and don't set a seed there."
        )
