"""A Delta fit as a header and arrays, and back."""

import torch
from torch import Tensor, nn

from sigmahat.core.likelihoods import Likelihood, make_likelihood
from sigmahat.core.network import fingerprint, trainable
from sigmahat.core.objective import Objective
from sigmahat.core.storage import Stored
from sigmahat.delta.curvature import Curvature
from sigmahat.delta.eigenpairs import Eigenpairs
from sigmahat.delta.kronecker.curvature import Kronecker
from sigmahat.delta.subnetwork import ALL, Subnetwork

_KINDS: dict[str, type[Curvature]] = {Eigenpairs.name: Eigenpairs, Kronecker.name: Kronecker}


def pack(
    network: Subnetwork, likelihood: Likelihood, curvature: Curvature, objective: Objective
) -> Stored:
    header = {
        "method": "delta",
        "model": fingerprint(network.module),
        "weights": list(trainable(network.module)),
        "path": network.path,
        "likelihood": likelihood.settings(),
        "objective": objective._asdict(),
        "curvature": curvature.name,
    }
    tensors = {f"units/{layer}": kept for layer, kept in network.units.items()}
    tensors |= {"live": network.live} if isinstance(network.live, Tensor) else {}
    arrays = {name: tensor.cpu().numpy() for name, tensor in tensors.items()}
    return Stored(header, arrays).beside(curvature.stored())


def unpack(
    stored: Stored, module: nn.Module
) -> tuple[Subnetwork, Likelihood, Curvature, Objective]:
    header, device = stored.header, next(module.parameters()).device
    if not any(fingerprint(module, settled) == header["model"] for settled in (True, False)):
        raise ValueError(
            "This predictor was fitted to other weights. Load it with the trained model that was "
            "given to Delta.fit, or fit again."
        )
    for name, weight in module.named_parameters():
        weight.requires_grad_(name in header["weights"])
    units = {layer: torch.from_numpy(kept) for layer, kept in stored.group("units").items()}
    live = torch.from_numpy(stored.arrays["live"]).to(device) if units else ALL
    return (
        Subnetwork(module, units, live, header["path"]),
        make_likelihood(**header["likelihood"]),
        _KINDS[header.get("curvature", Eigenpairs.name)].restore(stored, device),
        Objective(**header["objective"]),
    )
