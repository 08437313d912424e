"""An ensemble's networks as arrays, and back."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import nn

from sigmahat.core.network import duplicate, lazy_names, loose_tensors
from sigmahat.core.states import as_array, from_array
from sigmahat.core.storage import Array, Stored
from sigmahat.ensemble.fitting import Factory
from sigmahat.ensemble.members import Member


def pack_networks(networks: Sequence[nn.Module]) -> dict[str, Array]:
    states = [{k: as_array(v) for k, v in network.state_dict().items()} for network in networks]
    if len({repr([(name, t.shape) for name, t in state.items()]) for state in states}) > 1:
        raise ValueError(
            "The members differ in architecture, so one make_model could not load them. Save each "
            "network yourself, and wrap them again after loading."
        )
    return {
        f"weights/{position}/{name}": array
        for position, state in enumerate(states)
        for name, array in state.items()
    }


def unpack_networks(
    stored: Stored, members: Sequence[Member], model: nn.Module | Factory
) -> list[nn.Module]:
    """`model` gives the architecture and device, not the weights."""
    if isinstance(model, nn.Module) and any(t.is_leaf for t in loose_tensors(model)):
        raise ValueError(
            "The model holds tensors outside its state dict, which may differ by member. Pass "
            "make_model, not an instance, so that each member's are made again."
        )
    make_model = partial(duplicate, model) if isinstance(model, nn.Module) else model
    networks = []
    for position, member in enumerate(members):
        saved = {k: from_array(v) for k, v in stored.group(f"weights/{position}").items()}
        network = member.build(partial(_with_shapes, make_model, saved))
        networks.append(_loaded(network, saved).eval())
    return networks


def _with_shapes(make_model: Factory, saved: Mapping[str, Any]) -> nn.Module:
    """Lazy layers take theirs from the saved weights."""
    model = make_model()
    return _loaded(model, saved) if isinstance(model, nn.Module) and lazy_names(model) else model


def _loaded(network: nn.Module, saved: Mapping[str, Any]) -> nn.Module:
    try:
        network.load_state_dict(saved)
    except RuntimeError as error:
        raise ValueError(
            f"The ensemble was saved from another architecture; pass that one. {error}"
        ) from error
    return network
