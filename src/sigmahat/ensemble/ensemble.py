"""The bootstrap and deep ensembles: uncertainty as the spread of several networks."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sigmahat.core import storage
from sigmahat.core.conventions import check_outputs, check_trained
from sigmahat.core.examples import Batches
from sigmahat.core.inputs import Inputs, spread_rows
from sigmahat.core.likelihoods import Gaussian, Likelihood, Normal, make_likelihood
from sigmahat.core.logit_axes import suited
from sigmahat.core.memory import room_for_data
from sigmahat.core.modes import differentiating, exact_arithmetic
from sigmahat.core.network import fingerprint, loose_tensors, working_copy
from sigmahat.core.placement import require_batch_axis
from sigmahat.core.prediction import Prediction, Predictor
from sigmahat.core.reading import as_batches
from sigmahat.core.targets import prepared
from sigmahat.core.training_rows import TrainingRows
from sigmahat.core.weighting import Weighting
from sigmahat.ensemble import saving
from sigmahat.ensemble.checkpoint import (
    CostListener,
    History,
    history_arrays,
    history_from,
    remove_checkpoint,
)
from sigmahat.ensemble.choosing import choose_training, continued_training
from sigmahat.ensemble.fitting import Factory, make_members
from sigmahat.ensemble.members import Member
from sigmahat.ensemble.mixture import mixture
from sigmahat.ensemble.noise import cross_validated, held_out, out_of_bag
from sigmahat.ensemble.outputs import output_blocks
from sigmahat.ensemble.recipe import OwnRecipe, Recipe, require_count
from sigmahat.ensemble.target_scale import require_reached
from sigmahat.ensemble.variation import EnsembleVariation
from sigmahat.ensemble.wrapped_noise import left_one_out

_ADJUSTMENTS = ("noise_inferred", "variance_scale", "variance_floor", "bounded", "unchecked")
_SAMPLE = 2000


@dataclass(repr=False, eq=False)
class Ensemble(Predictor):
    networks: list[nn.Module]
    """The trained networks, in evaluation mode."""
    members: list[Member]
    likelihood: Likelihood
    recipe: Recipe | OwnRecipe | None
    """With whatever was chosen on validation rows. None for networks trained elsewhere."""
    history: History
    noise_inferred: bool = False
    variance_scale: float = 1.0
    """Multiplies both parts of the predicted variance."""
    variance_floor: Sequence[float] = ()
    """Added to each output's aleatoric variance, before that."""
    bounded: bool = True
    """Whether a probability's σ stops at a half. Before format 3 it did not."""
    unchecked: bool = False
    """Whether the networks have yet to be run on any inputs."""
    rows: TrainingRows = field(default_factory=lambda: TrainingRows({}))
    weighting: Weighting = field(default_factory=Weighting)

    @classmethod
    @differentiating()
    def fit(
        cls,
        make_model: Factory,
        data: Any,
        *,
        likelihood: str | Likelihood,
        members: int | range = 5,
        resample: bool = False,
        sample_weight: Any = None,
        class_weight: Any = None,
        groups: Any = None,
        init: str = "independent",
        noise: float | Sequence[float] | None = None,
        variance: str | None = None,
        seed: int = 0,
        population: str = "ensemble",
        device: torch.device | str | None = None,
        memory_gb: float | None = None,
        train: Callable[[Any, Any], object] | None = None,
        on_progress: CostListener | None = None,
        checkpoint: str | Path | None = None,
        keep_checkpoint: bool = False,
        **recipe: Any,
    ) -> "Ensemble":
        """Train networks made by `make_model` on `data`.

        `resample=True` is the bootstrap; `init="shared"` starts all members from the same weights.
        Rows with the same value in `groups` are resampled, and held out, together.
        A member's initial weights and resample follow from (`seed`, `population`, its index).
        Further keywords are `epochs` and the fields of `Recipe`; `l2="auto"` cross-validates λ.
        Given no l2, steps, epochs or schedule, a heteroscedastic deep ensemble tunes itself, and
        one that has to find a gaussian noise cross-validates λ.
        A LightningModule trains by its own `training_step` instead, for `epochs` or `steps`, with
        the options in `trainer`. So does any model by the loop `train(model, dataset)`.
        After a kill, the same call goes on from the file `checkpoint`, which is removed at the end
        unless `keep_checkpoint`.
        """
        family = make_likelihood(likelihood, noise, variance)
        team = make_members(members, seed, population, resample, init)
        settings = recipe if train is None else recipe | {"train": train}
        weighting = Weighting.of(sample_weight, class_weight, groups)
        training = choose_training(
            make_model, data, family, team, device, settings, weighting, memory_gb
        )
        training.require_heard(on_progress)
        examples, family = training.setup.examples, training.setup.likelihood
        inferred = family.needs_noise
        if inferred and not resample:
            family = cross_validated(training, seed)
        path = Path(checkpoint) if checkpoint else None
        networks, history = training.train(team, on_progress, path)
        fitted = cls(networks, team, family, training.recipe, history, inferred)
        fitted.rows, fitted.weighting = TrainingRows.of(data, examples), weighting
        fitted.variance_scale = training.variance_scale
        fitted.variance_floor = training.variance_floor
        fitted.with_noise_from(examples, are_prepared=True)
        require_reached(fitted._mixed, examples.sample, family)
        if path and not keep_checkpoint:
            remove_checkpoint(path)
        return fitted

    @classmethod
    @differentiating()
    def wrap(
        cls,
        networks: Iterable[nn.Module],
        *,
        likelihood: str | Likelihood,
        resample: bool = False,
        noise: float | Sequence[float] | None = None,
        variance: str | None = None,
        data: Any = None,
        validation: Any = None,
        memory_gb: float | None = None,
    ) -> "Ensemble":
        """An ensemble of copies of networks that were trained elsewhere.

        In regression, the training `data` or held-out `validation` rows set the noise. `gaussian`
        needs one of them, or `noise`.
        """
        if isinstance(networks, nn.Module) and not isinstance(networks, nn.ModuleList):
            raise TypeError("Pass a list of trained networks, not one network.")
        copies = [working_copy(n).eval() for n in networks]
        family = make_likelihood(likelihood, noise, variance)
        team = make_members(len(copies), 0, "wrapped", resample, "independent")
        if len(set(map(fingerprint, copies))) < len(copies):
            raise ValueError(
                "Some of the networks have the same weights, which would shrink the error bars. "
                "Load each checkpoint into a model of its own."
            )
        wrapped = cls(copies, team, family, None, {}, family.needs_noise, unchecked=True)
        if family.needs_noise and data is None and validation is None:
            raise ValueError(
                "A gaussian ensemble needs noise=, or its training rows as data=, or held-out rows "
                "as validation=."
            )
        examples, unseen, room = None, None, room_for_data(memory_gb)
        if data is not None:
            examples = wrapped._checked(as_batches(data, room))
            wrapped.rows = TrainingRows.of(data, examples)
            check_trained(copies[0], examples, wrapped.likelihood)
        if validation is not None:
            unseen = wrapped._checked(wrapped.rows.held_out(validation, "validation", room))
            if data is None:  # then these name the columns
                wrapped.rows = replace(TrainingRows.of(validation, unseen), marks=None)
        if not isinstance(family, Normal) or noise is not None:
            return wrapped
        if unseen:
            wrapped.likelihood = held_out(family, wrapped._mixed, unseen)
        elif examples:
            p = wrapped._mixed(sample := spread_rows(examples.sample.inputs, _SAMPLE))
            wrapped.likelihood = left_one_out(family, p, sample, copies[0], examples, memory_gb)
        return wrapped

    def _checked(self, examples: Batches) -> Batches:
        require_batch_axis(self.networks[0], examples.sample.inputs)
        checked, self.likelihood = prepared(self.networks[0], examples, self.likelihood)
        return checked

    @differentiating()
    def add_members(
        self, make_model: Factory, data: Any, count: int = 1, **settings: Any
    ) -> "Ensemble":
        """Train `count` more on the same data: those that a larger fit would have had.

        Code is not saved, so after `load` a user's own training needs its `settings` again.
        """
        if self.recipe is None:
            raise ValueError(
                "These networks were trained elsewhere. Train more there, and wrap all."
            )
        require_count("count", count, 1)
        last, device = self.members[-1], next(self.networks[0].parameters()).device
        team = [replace(last, index=last.index + i) for i in range(1, count + 1)]
        family = Gaussian() if self.noise_inferred else self.likelihood
        given = make_model, self.rows.ordered(data), family, team[0], device
        training = continued_training(self.recipe, *given, settings, self.weighting)
        networks, history = training.train(team)
        added = replace(self, networks=networks, members=team, history=history)
        vars(self).update(vars(self.joined([self, added])))
        return self.with_noise_from(training.setup.examples, are_prepared=True)

    @staticmethod
    def joined(parts: Sequence["Ensemble"]) -> "Ensemble":
        """Packs that were trained with one recipe. Members that stopped early lack some steps."""
        history: History = {step: [] for step in sorted({s for p in parts for s in p.history})}
        for step, costs in history.items():
            for part in parts:
                costs += part.history.get(step, [math.nan] * len(part))
        return replace(
            parts[0],
            networks=[network for part in parts for network in part.networks],
            members=[member for part in parts for member in part.members],
            history=history,
        )

    def with_noise_from(self, examples: Batches, are_prepared: bool = False) -> "Ensemble":
        """Unless it was given, a gaussian bootstrap's noise is that of its out-of-bag rows."""
        if self.noise_inferred and self.recipe and self.members[0].resample:
            examples = examples if are_prepared else self._checked(examples)
            self.likelihood = out_of_bag(self.members, self.member_outputs, examples)
        return self

    def __len__(self) -> int:
        return len(self.members)

    def __getitem__(self, part: slice) -> "Ensemble":
        """Some of the members, as in `ensemble[:3]`."""
        if not isinstance(part, slice) or not self.members[part]:
            raise TypeError("Take a slice that has members, as in ensemble[:3], or use .networks.")
        history = {step: costs[part] for step, costs in self.history.items()}
        return replace(
            self, networks=self.networks[part], members=self.members[part], history=history
        )

    def member_outputs(self, inputs: Inputs) -> Iterator[Tensor]:
        """Each member's raw outputs [n, width] in turn, in float64."""
        return chain.from_iterable(output_blocks(self.members, self.networks, inputs))

    def predict(self, inputs: Any) -> Prediction:
        """The members' mean and spread. The bootstrap divides by B − 1, a deep ensemble by M."""
        if self.members[0].resample and len(self) == 1:
            raise ValueError("One bootstrap replicate has no spread. Fit with members=2 or more.")
        return Prediction.joined(map(self._mixed, self.rows.inputs(inputs)))

    def variation(self) -> EnsembleVariation:
        if len(self) == 1:
            raise ValueError("One network has no spread. Fit with members=2 or more.")
        return EnsembleVariation(self)

    def _mixed(self, inputs: Inputs) -> Prediction:
        if self.unchecked:
            with exact_arithmetic():
                require_batch_axis(self.networks[0], inputs)
                self.likelihood = suited(self.likelihood, self.networks[0], inputs)
        outputs = output_blocks(self.members, self.networks, inputs)
        dtype = next(self.networks[0].parameters()).dtype
        ddof = int(self.members[0].resample and len(self) > 1)
        p = mixture(outputs, self.likelihood, ddof, dtype, self.bounded)
        if self.unchecked:
            with differentiating():
                for network in self.networks:
                    check_outputs(network, inputs, self.likelihood)
            self.unchecked = False
        if self.variance_floor:
            floor = p.mean.new_tensor(self.variance_floor).sqrt()
            p = replace(p, aleatoric_std=p.aleatoric_std.hypot(floor))
        p = p if self.variance_scale == 1 else p.widened(self.variance_scale**0.5)
        return p.shaped(self.likelihood, self.networks[0], inputs)

    def stored(self) -> storage.Stored:
        if self.recipe is None and any(t.is_leaf for n in self.networks for t in loose_tensors(n)):
            raise ValueError(
                "The networks hold tensors outside their state dicts, which saving would lose. "
                "Make them buffers."
            )
        header: dict[str, Any] = {
            "method": "ensemble",
            "likelihood": self.likelihood.settings(),
            "recipe": asdict(self.recipe) if isinstance(self.recipe, Recipe) else None,
            "members": [asdict(member) for member in self.members],
            "adjustments": {name: getattr(self, name) for name in _ADJUSTMENTS},
        }
        if isinstance(self.recipe, OwnRecipe):
            header["own_recipe"] = self.recipe.description
        arrays = saving.pack_networks(self.networks) | history_arrays(self.history)
        return (
            storage.Stored(header, arrays)
            .beside(self.rows.stored())
            .beside(self.weighting.stored())
        )

    @classmethod
    def restore(cls, stored: storage.Stored, model: nn.Module | Factory) -> "Ensemble":
        header = stored.header
        members = [Member(**fields) for fields in header["members"]]
        own = OwnRecipe(header["own_recipe"]) if "own_recipe" in header else None
        return cls(
            saving.unpack_networks(stored, members, model),
            members,
            make_likelihood(**header["likelihood"]),
            Recipe(**header["recipe"]) if header["recipe"] else own,
            history_from(stored),
            rows=TrainingRows.restore(stored),
            weighting=Weighting.restore(stored),
            **{"bounded": False} | header.get("adjustments", {}),  # format 1 has none
        )

    def __repr__(self) -> str:
        kind = "bootstrap replicates" if self.members[0].resample else "members"
        return f"Ensemble({len(self)} {kind}, {self.likelihood.name})"
