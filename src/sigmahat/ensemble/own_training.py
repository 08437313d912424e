"""Training by the user's own code, one member after another. We supply the rows and the seed."""

import inspect
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sigmahat.core.choices import require_choice
from sigmahat.core.conventions import check_trained
from sigmahat.core.devices import moved
from sigmahat.core.likelihoods import Likelihood
from sigmahat.core.network import duplicate, fingerprint
from sigmahat.core.progress import progress_bar
from sigmahat.core.random_state import all_seeded
from sigmahat.core.targets import weights_of
from sigmahat.core.weighting import Weighting
from sigmahat.ensemble.checkpoint import CheckpointFile, CostListener, History, digest_of
from sigmahat.ensemble.fitting import Factory, Setup
from sigmahat.ensemble.members import Member
from sigmahat.ensemble.own_data import OwnData
from sigmahat.ensemble.own_progress import Progress
from sigmahat.ensemble.recipe import OwnRecipe, Recipe, described
from sigmahat.ensemble.same_architecture import numbers_in
from sigmahat.ensemble.training import Training


class OwnTraining(Training):
    recipe: OwnRecipe
    keywords: tuple[str, ...]
    """The settings that it takes."""
    remedy: str
    """For a setting of our recipe."""
    uses_loader = False
    """Whether a loader's own sampler takes part."""

    def __init__(
        self,
        make_model: Factory,
        data: Any,
        likelihood: Likelihood,
        member: Member,
        device: torch.device | str | None,
        settings: Mapping[str, Any],
        weighting: Weighting,
        room: int | None = None,
    ) -> None:
        ours = {*Recipe.__dataclass_fields__, "epochs", "trainer"}
        if ignored := [key for key in settings if key in ours and key not in self.keywords]:
            raise ValueError(f"{', '.join(ignored)} would be ignored, because {self.remedy}")
        for key in settings:
            require_choice("training setting", key, self.keywords)
        self.settings, self.recipe = settings, OwnRecipe(described(settings), settings)
        self.data = OwnData(data, room)
        self.setup = Setup.open(
            make_model, self.data.examples, likelihood, member, device, weighting
        )
        self.device = torch.device(device or self.setup.device)
        """The user's code runs where they asked, even if ours needs the CPU for float64."""
        self.row_weights = self._row_weights(weighting)
        self._check()

    def _row_weights(self, weighting: Weighting) -> Tensor | None:
        """Those that were given to us, and that the user's loss therefore knows nothing of."""
        examples, likelihood = self.setup.examples, self.setup.likelihood
        has_own = self.data.examples.sample.weights is not None
        has_own &= not (self.uses_loader and self.data.loader is not None)
        if weighting.sample_weight is None and weighting.class_weight is None and not has_own:
            return None
        tables = (weights_of(batch, likelihood) for batch in examples.each())
        if (
            weighting.class_weight is not None
            and weights_of(examples.sample, likelihood).shape[1] > 1
        ):
            raise ValueError(
                "Your own training can't be given class weights for several labels in a row. Set "
                "them in your loss, and leave out class_weight."
            )
        return torch.cat([table.amax(1) for table in tables]).cpu()

    @abstractmethod
    def _check(self) -> None:
        """Refuse settings that can't work."""

    @abstractmethod
    def _fit(self, network: nn.Module, rows: Tensor, progress: Progress) -> nn.Module:
        """The network, trained on these rows."""

    def train(
        self,
        members: Sequence[Member],
        listener: CostListener | None = None,
        checkpoint: Path | None = None,
    ) -> tuple[list[nn.Module], History]:
        file = CheckpointFile(checkpoint, self._key(members)) if checkpoint else None
        progress = Progress(members, self.setup, listener, file)
        with progress_bar(f"Training {members[0].population}", len(members), "members") as bar:
            for member in members[len(progress.networks) :]:
                progress.finish(self._trained(member, progress))
                bar.update(len(progress.networks) - bar.n)
        return progress.networks, dict(sorted(progress.history.items()))

    def _trained(self, member: Member, progress: Progress) -> nn.Module:
        setup, name = self.setup, f"Member {member.index} of {member.population!r}"
        # Not a working copy, which would take the sparse gradients from a user's SparseAdam.
        network = moved(member.build(setup.make_model, duplicate), self.device)
        untrained = fingerprint(network.to(dtype := next(setup.sample.parameters()).dtype))
        rows = member.rows(len(setup.examples), setup.examples.groups)
        with all_seeded(member.training_seed, self.device):
            network = self._fit(network, rows, progress)
        moved(network, setup.device).to(dtype).zero_grad()
        if not all(weight.isfinite().all() for weight in network.parameters()):
            raise FloatingPointError(
                f"{name} diverged. Lower the learning rate, or standardise the inputs and targets."
            )
        if fingerprint(network) == untrained:
            raise ValueError(
                f"{name} has the same weights after training as before. Make the optimiser from "
                "the parameters of the model that is being trained, and take at least one step."
            )
        if not progress.networks:  # its loss may read the outputs otherwise than we do
            check_trained(network, setup.examples, setup.likelihood)
        return network.eval()

    def _key(self, members: Sequence[Member]) -> str:
        """Of all that can be seen of the user's training, so that an edit is not resumed."""
        sample, examples, loader = self.setup.sample, self.setup.examples, self.data.loader
        loop = self.settings.get("train")
        code = [_source(each) for each in (type(sample), getattr(loop, "func", loop))]
        batches = loader and [loader.batch_size, loader.drop_last, loader.sampler]
        given = described([self.settings, getattr(sample, "hparams", {}), batches], in_full=True)
        settings = members, given, code, numbers_in(sample), fingerprint(sample)
        return digest_of(settings, examples)


class LoopTraining(OwnTraining):
    keywords = ("train",)
    remedy = "train= does the training. Set such things in your loop."

    def _check(self) -> None:
        further = [] if self.row_weights is None else ["sample_weight"]
        try:
            inspect.signature(self.settings["train"]).bind(
                "model", "dataset", **dict.fromkeys(further)
            )
        except TypeError:
            why = " The rows have weights, from you or from your sampler." if further else ""
            raise TypeError(
                f"train must be a function of ({', '.join(['model', 'dataset', *further])}) that "
                f"trains the model. Fix any further arguments with functools.partial.{why}"
            ) from None

    def require_heard(self, listener: CostListener | None) -> None:
        if listener:
            raise ValueError("on_progress can't see inside train=. Report from your loop instead.")

    def _fit(self, network: nn.Module, rows: Tensor, progress: Progress) -> nn.Module:
        further = {} if self.row_weights is None else {"sample_weight": self.row_weights[rows]}
        result = self.settings["train"](
            network, self.data.dataset(rows, self.setup.sample), **further
        )
        return result if isinstance(result, nn.Module) else network


def _source(code: Any) -> str:
    with suppress(TypeError, OSError):  # as for what was typed at a prompt
        return inspect.getsource(code)
    return ""
