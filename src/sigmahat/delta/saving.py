"""A Delta fit as a header and arrays, and back."""

from typing import Any

import torch
from torch import nn

from sigmahat.core.likelihoods import Likelihood, make_likelihood
from sigmahat.core.network import fingerprint, trainable
from sigmahat.core.objective import Objective
from sigmahat.core.storage import Array, Stored
from sigmahat.delta.covariance import Covariance
from sigmahat.delta.influence import Influence
from sigmahat.delta.refit import covariance_with
from sigmahat.delta.spectrum import Spectrum
from sigmahat.delta.subnetwork import Subnetwork

_SPECTRUM_FIELDS = ("complete", "trace", "residual", "lowest", "spill")
_COVARIANCE_FIELDS = ("estimator", "rank", "l2", "count", "sketched", "uneven")
_INFLUENCE_ARRAYS = ("scatter", "jitter")


def pack(
    network: Subnetwork, likelihood: Likelihood, covariance: Covariance, objective: Objective
) -> tuple[dict[str, Any], dict[str, Array]]:
    header: dict[str, Any] = {
        "method": "delta",
        "model": fingerprint(network.module),
        "weights": list(trainable(network.module)),
        "path": network.path,
        "likelihood": likelihood.settings(),
        "objective": objective._asdict(),
        "covariance": {field: getattr(covariance, field) for field in _COVARIANCE_FIELDS},
        "spectra": {
            name: {field: getattr(spectrum, field) for field in _SPECTRUM_FIELDS}
            for name, spectrum in covariance.spectra.items()
        },
    }
    tensors = {"live": network.live} | {f"units/{k}": kept for k, kept in network.units.items()}
    for name, spectrum in covariance.spectra.items():
        tensors |= {f"{name}/values": spectrum.values, f"{name}/vectors": spectrum.vectors}
    if covariance.influence:
        header["influence"] = dict(vars(covariance.influence))
        tensors |= {f"influence/{k}": header["influence"].pop(k) for k in _INFLUENCE_ARRAYS}
    return header, {name: tensor.cpu().numpy() for name, tensor in tensors.items()}


def unpack(
    stored: Stored, module: nn.Module
) -> tuple[Subnetwork, Likelihood, Covariance, Objective]:
    header, device = stored.header, next(module.parameters()).device
    if not any(fingerprint(module, settled) == header["model"] for settled in (True, False)):
        raise ValueError(
            "This predictor was fitted to other weights. Load it with the trained model that was "
            "given to Delta.fit, or fit again."
        )
    for name, weight in module.named_parameters():
        weight.requires_grad_(name in header["weights"])
    arrays = {name: torch.from_numpy(array) for name, array in stored.arrays.items()}
    units = {layer: arrays[f"units/{layer}"] for layer in stored.group("units")}
    spectra = {
        name: Spectrum(arrays[f"{name}/values"], arrays[f"{name}/vectors"].to(device), **fields)
        for name, fields in header["spectra"].items()
    }
    influence = None
    if "influence" in header:
        large = {name: arrays[f"influence/{name}"].to(device) for name in _INFLUENCE_ARRAYS}
        influence = Influence(**header["influence"] | large)
    return (
        Subnetwork(module, units, arrays["live"].to(device), header["path"]),
        make_likelihood(**header["likelihood"]),
        covariance_with(Covariance(spectra=spectra, influence=influence, **header["covariance"])),
        Objective(**header["objective"]),
    )
