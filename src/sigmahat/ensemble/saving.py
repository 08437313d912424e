"""An ensemble's networks as arrays, and back."""

from collections.abc import Sequence

import torch
from torch import nn

from sigmahat.core.network import loose_tensors, working_copy
from sigmahat.core.storage import Array, Stored
from sigmahat.ensemble.fitting import Factory
from sigmahat.ensemble.members import Member


def pack_networks(networks: Sequence[nn.Module]) -> dict[str, Array]:
    states = [network.state_dict() for network in networks]
    if len({repr([(name, t.shape) for name, t in state.items()]) for state in states}) > 1:
        raise ValueError(
            "The members differ in architecture, so one make_model could not load them. Save each "
            "network yourself, and wrap them again after loading."
        )
    return {
        f"weights/{position}/{name}": tensor.cpu().contiguous().numpy()
        for position, state in enumerate(states)
        for name, tensor in state.items()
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
    return networks
