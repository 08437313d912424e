"""Which training a call asks for: the user's loop, their LightningModule's, or our recipe."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from sigmahat.core.likelihoods import Likelihood
from sigmahat.core.memory import room_for_data
from sigmahat.core.reading import as_batches
from sigmahat.core.weighting import Weighting
from sigmahat.ensemble import tuning
from sigmahat.ensemble.fitting import Factory, Setup, lightning_package
from sigmahat.ensemble.members import Member
from sigmahat.ensemble.own_training import LoopTraining, OwnTraining
from sigmahat.ensemble.packed import PackedTraining
from sigmahat.ensemble.recipe import OwnRecipe, Recipe, described
from sigmahat.ensemble.training import Training


def choose_training(
    make_model: Factory,
    data: Any,
    likelihood: Likelihood,
    team: Sequence[Member],
    device: torch.device | str | None,
    settings: Mapping[str, Any],
    weighting: Weighting,
    memory_gb: float | None = None,
) -> Training:
    room = room_for_data(memory_gb)
    if own := own_kind(make_model, settings):
        return own(make_model, data, likelihood, team[0], device, settings, weighting, room)
    if "trainer" in settings:
        raise ValueError(
            "trainer= is for a LightningModule that defines training_step, and make_model returns "
            "none. Leave it out, or pass your loop as train=."
        )
    setup = Setup.open(make_model, as_batches(data, room), likelihood, team[0], device, weighting)
    return tuning.settled(setup, settings, team)


def continued_training(
    recipe: Recipe | OwnRecipe,
    make_model: Factory,
    data: Any,
    likelihood: Likelihood,
    member: Member,
    device: torch.device,
    settings: Mapping[str, Any],
    weighting: Weighting,
) -> Training:
    """For further members, which must be trained as the earlier ones were by `recipe`."""
    if isinstance(recipe, Recipe):
        if settings:
            raise ValueError(f"New members keep the recipe. Leave out {', '.join(settings)}.")
        return PackedTraining(
            Setup.open(make_model, data, likelihood, member, device, weighting), recipe
        )
    settings = settings or recipe.settings
    if described(settings) != recipe.description or not (own := own_kind(make_model, settings)):
        raise ValueError(
            f"The members were trained by your own code, with {recipe.description}. Pass "
            "add_members the same model and those same keywords."
        )
    return own(make_model, data, likelihood, member, device, settings, weighting)


def own_kind(make_model: Factory, settings: Mapping[str, Any]) -> type[OwnTraining] | None:
    if settings.get("train") is not None:
        return LoopTraining
    if not lightning_package(make_model):
        return None
    from sigmahat.ensemble.own_lightning import LightningTraining  # Lightning is slow to load

    return LightningTraining
