"""The bootstrap and deep ensembles: uncertainty as the spread of several networks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sigmahat.core import storage
from sigmahat.core.choices import require_choice
from sigmahat.core.dead_units import streamlined
from sigmahat.core.examples import Examples, Inputs, as_examples, as_inputs, probe_of
from sigmahat.core.likelihoods import Gaussian, Likelihood, make_likelihood
from sigmahat.core.modes import differentiating, exact_arithmetic
from sigmahat.core.network import fingerprint, loose_tensors, outputs_for, placed, working_copy
from sigmahat.core.prediction import Prediction
from sigmahat.core.spread import RunningSpread
from sigmahat.ensemble.groups import Task, form_groups
from sigmahat.ensemble.members import Member
from sigmahat.ensemble.recipe import Recipe, require_count


@dataclass(repr=False, eq=False)
class Ensemble:
    networks: list[nn.Module]
    """The trained networks, in evaluation mode."""
    members: list[Member]
    likelihood: Likelihood
    recipe: Recipe
    history: dict[int, list[float]]
    """Each member's cost during training, by step."""

    @classmethod
    @differentiating()
    def fit(
        cls,
        make_model: Callable[[], nn.Module],
        data: Any,
        *,
        likelihood: str,
        members: int | range = 5,
        resample: bool = False,
        init: str = "independent",
        noise: float | Sequence[float] | None = None,
        seed: int = 0,
        population: str = "ensemble",
        device: torch.device | str | None = None,
        on_progress: Callable[[int, list[float]], None] | None = None,
        **recipe: Any,
    ) -> "Ensemble":
        """Train networks made by `make_model` on `data`.

        `resample=True` is the bootstrap; `init="shared"` starts all members from the same weights.
        A member's initial weights and resample follow from (`seed`, `population`, its index), so
        `members=range(50, 100)` continues an ensemble of 50. Further keywords are the fields of
        `Recipe`: l2, steps, batch_size, learning_rate, schedule, warmup, shuffle, drop_dead_units.
        """
        for key in recipe:
            require_choice("training setting", key, Recipe.__dataclass_fields__)
        settings, family = Recipe(**recipe), make_likelihood(likelihood, noise)
        roster = _roster(members, seed, population, resample, init)
        _check_factory(make_model, roster[0])
        examples = as_examples(data)
        device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        networks = [member.build(make_model).to(device).train() for member in roster]
        width = outputs_for(networks[0], probe_of(examples.inputs)).shape[1]
        targets = family.checked_targets(examples.targets, width)
        resident = Examples(placed(examples.inputs, networks[0]), targets.to(device))

        # Imported here because Lightning takes seconds to load and prediction has no use for it.
        from sigmahat.ensemble.trainer import train

        history = train(
            form_groups(roster, networks, Task(resident, family, settings)), on_progress
        )
        ensemble = cls([network.eval() for network in networks], roster, family, settings, history)
        if family.needs_noise:
            means = sum(ensemble.member_outputs(examples.inputs)) / len(roster)
            ensemble.likelihood = Gaussian.from_residuals(torch.as_tensor(means), targets)
        return ensemble

    def member_outputs(self, inputs: Inputs) -> Iterator[Tensor]:
        """Each member's raw outputs [n, width] in turn, in float64."""
        for member, network in zip(self.members, self.networks, strict=True):
            with exact_arithmetic():
                outputs = outputs_for(streamlined(network, inputs), inputs)
            if not outputs.isfinite().all():
                raise FloatingPointError(
                    f"Member {member.index} gives NaN or infinity. Check that these inputs are "
                    "scaled like the training data."
                )
            yield outputs.double()

    def predict(self, inputs: Any) -> Prediction:
        """The members' mean and spread. The bootstrap divides by B − 1, a deep ensemble by M."""
        size, resampled = len(self.members), self.members[0].resample
        if resampled and size == 1:
            raise ValueError("One bootstrap replicate has no spread. Fit with members=2 or more.")
        means, noise = RunningSpread(), torch.zeros(())
        for outputs in self.member_outputs(as_inputs(inputs)):
            means.add(self.likelihood.mean(outputs))
            noise = noise + self.likelihood.noise_variance(outputs) / size
        dtype = next(self.networks[0].parameters()).dtype
        spread = means.std(ddof=int(resampled)).to(dtype)
        return Prediction(means.mean.to(dtype), spread, noise.sqrt().to(dtype), spread, spread)

    def save(self, folder: str | Path) -> None:
        header = {
            "method": "ensemble",
            "likelihood": self.likelihood.settings(),
            "recipe": asdict(self.recipe),
            "members": [asdict(member) for member in self.members],
        }
        arrays = {
            f"weights/{position}/{name}": tensor.cpu().contiguous().numpy()
            for position, network in enumerate(self.networks)
            for name, tensor in network.state_dict().items()
        }
        arrays["history/steps"] = np.array(list(self.history))
        arrays["history/costs"] = np.array(list(self.history.values()))
        storage.write(Path(folder) / storage.PREDICTOR_FILE, header, arrays)

    @classmethod
    def restore(
        cls, stored: storage.Stored, model: nn.Module | Callable[[], nn.Module]
    ) -> "Ensemble":
        """Rebuild a saved ensemble. `model` gives the architecture and device, not the weights."""
        if isinstance(model, nn.Module) and any(t.is_leaf for t in loose_tensors(model)):
            raise ValueError(
                "The model holds tensors outside its state dict, which may differ by member. Pass "
                "make_model, not an instance, so that each member's are made again."
            )
        members = [Member(**fields) for fields in stored.header["members"]]
        networks = []
        for position, member in enumerate(members):
            network = working_copy(model) if isinstance(model, nn.Module) else member.build(model)
            saved = {k: torch.from_numpy(v) for k, v in stored.group(f"weights/{position}").items()}
            try:
                network.load_state_dict(saved)
            except RuntimeError as error:
                raise ValueError(
                    f"The ensemble was saved from another architecture; pass that one. {error}"
                ) from error
            networks.append(network.eval())
        curve = stored.group("history")
        return cls(
            networks,
            members,
            make_likelihood(**stored.header["likelihood"]),
            Recipe(**stored.header["recipe"]),
            dict(zip(curve["steps"].tolist(), curve["costs"].tolist(), strict=True)),
        )

    def __repr__(self) -> str:
        kind = "bootstrap replicates" if self.members[0].resample else "members"
        return f"Ensemble({len(self.members)} {kind}, {self.likelihood.name})"


def _roster(
    members: int | range, seed: int, population: str, resample: bool, init: str
) -> list[Member]:
    require_choice("init", init, ("independent", "shared"))
    require_count("members", len(members) if isinstance(members, range) else members, 1)
    if init == "shared" and not resample:
        raise ValueError(
            "With init='shared' and resample=False all members would be the same network. "
            "Use resample=True or init='independent'."
        )
    indices = members if isinstance(members, range) else range(members)
    return [Member(int(seed), population, i, bool(resample), init == "shared") for i in indices]


def _check_factory(make_model: Callable[[], nn.Module], member: Member) -> None:
    if isinstance(make_model, nn.Module) or not callable(make_model):
        raise TypeError(
            "make_model must be a function that returns a new model, so that members differ. "
            "Pass the class or `lambda: Model()`, not an instance."
        )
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
