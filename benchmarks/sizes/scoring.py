"""Each method's error bars on one study, against its real bootstrap."""

import time

import torch

import sigmahat as sh
from sigmahat.core.likelihoods import make_likelihood
from sigmahat.core.logit_axes import suited
from sigmahat.core.network import outputs_for
from sigmahat.delta.problem import QUICK_GGN
from sigmahat.evaluate.comparison import relative_size

METHODS = ("laplace", "refit", "validated", "kronecker", "ensemble", "hybrid")
WITH_VALIDATION = ("validated", "kronecker")
TEST_ROWS = 2000


def scores(study, methods):
    """A row for each method. Those that take one network get the first."""
    test = tuple(part[:TEST_ROWS] for part in study.test)
    family = suited(make_likelihood(study.likelihood), study.networks[0], *test)
    is_large = torch.is_tensor(study.replicates[0])
    outputs = (each if is_large else outputs_for(each, test[0]) for each in study.replicates)
    bootstrap = torch.stack([family.mean(each.double()) for each in outputs]).std(0)
    for method in methods:
        if method in WITH_VALIDATION and not len(study.validation[1]):
            continue
        if is_large and method not in WITH_VALIDATION:  # they take hours, or more networks
            continue
        start = time.process_time()
        predictor = _fitted(study, method)
        std, seconds = (
            predictor.predict(test[0]).epistemic_std.flatten(1),
            time.process_time() - start,
        )
        yield {
            "method": method,
            "curvature": getattr(predictor, "curvature", None),
            "size": relative_size(std, bootstrap),
            "r2": sh.compare(bootstrap, std).r2,
            "coverage": None if family.classifies else sh.quality(predictor, test)["coverage"],
            "seconds": seconds,
        }


def _fitted(study, method):
    network, settings = study.networks[0], {"likelihood": study.likelihood, "rank": study.rank}
    data = study.loader or study.train
    match method:
        case "laplace":
            return sh.Delta.fit(network, study.train, l2=study.l2, **_laplace(study), **settings)
        case "refit":
            return sh.Delta.fit(network, data, **study.given, **settings)
        case "validated":
            return sh.Delta.fit(
                network, data, validation=study.validation, **study.given, **settings
            )
        case "kronecker":
            settings |= {"rank": "auto", "curvature": "kronecker", "validation": study.validation}
            return sh.Delta.fit(network, data, **study.given, **settings)
    ensemble = sh.Ensemble.wrap(study.networks, data=study.train, likelihood=study.likelihood)
    if method == "ensemble":
        return ensemble
    return sh.Hybrid.from_ensemble(ensemble, data, rank=study.rank, **study.given)


def _laplace(study):
    """The usual Laplace approximation, and the default of release 0.3: `ggn` where that is quick
    and otherwise `opg`, with the noise of the training residuals."""
    (x, y), network = study.train, study.networks[0]
    outputs = outputs_for(network, x if study.likelihood == "gaussian" else x[:1])
    rows = make_likelihood(study.likelihood).fisher_rank(outputs.shape[1])
    work = len(y) * rows * sum(weight.numel() for weight in network.parameters())
    settings = {"estimator": "ggn" if rows <= 2 or work <= QUICK_GGN else "opg"}
    if study.likelihood == "gaussian":
        settings["noise"] = (outputs - y).square().mean(0).sqrt()
    return settings
