"""What the Delta method would refuse of a hybrid's members, found before they are trained."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from sigmahat.core.examples import Batches
from sigmahat.core.likelihoods import Likelihood, make_likelihood
from sigmahat.core.modes import differentiating
from sigmahat.core.network import lazy_names, working_copy
from sigmahat.core.random_state import all_seeded
from sigmahat.core.reading import as_batches
from sigmahat.core.targets import prepared
from sigmahat.delta.budget import Budget
from sigmahat.delta.choosing import FEW_WEIGHTS, settled
from sigmahat.delta.estimators import REFIT
from sigmahat.delta.problem import Problem
from sigmahat.delta.request import Request
from sigmahat.delta.subnetwork import Subnetwork, choose_weights
from sigmahat.ensemble.fitting import Factory, require_factory


@differentiating()
def require_feasible(
    make_model: Factory,
    examples: Batches,
    likelihood: str | Likelihood,
    validation: Any,
    rank: int | str,
    weights: str | Sequence[str],
    memory_gb: float | None,
) -> None:
    """Weights that don't exist, and networks so large that their size needs held-out rows. Memory
    is left for later, since training may kill most units."""
    require_factory(make_model)
    with all_seeded(0, cpu := torch.device("cpu")):
        model = make_model()
        if not isinstance(model, torch.nn.Module) or lazy_names(model):
            return
        if weights == "all" and sum(map(torch.numel, model.parameters())) <= FEW_WEIGHTS:
            return
        module, budget = working_copy(model, cpu).eval(), Budget.of(memory_gb, cpu)
        choose_weights(module, weights, inputs := examples.sample.inputs)
        if rank != "auto":
            return
        examples, family = prepared(module, examples, make_likelihood(likelihood))
        derivatives = Subnetwork.find(module, inputs).derivatives(inputs)
        request = Request([REFIT], None, None, None, budget, False, family.needs_noise)
        held_out = None if validation is None else as_batches(validation)
        with suppress(MemoryError):
            settled(Problem(derivatives, examples, family, budget.for_chunks), request, held_out)
