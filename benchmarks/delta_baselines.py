"""The alternatives to `sh.Delta`. Each returns seconds for the whole job, scaled from a part."""

import copy

import torch
from sklearn.decomposition import IncrementalPCA
from stopwatch import scaled, timed
from torch import nn
from torch.func import functional_call, grad, jacrev, vmap
from torch.utils.data import DataLoader, TensorDataset
from workloads import L2


def _weights(model):
    return {name: weight.detach() for name, weight in model.named_parameters()}


def paper_fit(model, x, y, rank):
    """Per-example gradients into incremental PCA, in blocks of K."""

    def loss(weights, image, label):
        return nn.functional.cross_entropy(functional_call(model, weights, image[None])[0], label)

    def block(rows):
        parts = vmap(grad(loss), (None, 0, 0))(_weights(model), x[rows], y[rows])
        pca.partial_fit(torch.cat([part.flatten(1) for part in parts.values()], 1).numpy())

    pca = IncrementalPCA(rank)
    block(slice(rank))  # the first block has no earlier components to merge with
    return timed(lambda: block(slice(rank, 2 * rank)))[0] * len(y) / rank


def jacobian_predict(model, test, rank):
    """vmap(jacrev), times the eigenvectors."""
    weights = _weights(model)
    vectors = torch.randn(sum(map(torch.numel, weights.values())), rank)
    jacobian = vmap(
        jacrev(lambda w, one: functional_call(model, w, one[None])[0].softmax(0)), (None, 0)
    )

    def predict(count):
        for batch in test[:count].split(25):
            rows = torch.cat([part.flatten(2) for part in jacobian(weights, batch).values()], 2)
            (rows @ vectors).square().sum(2), rows.square().sum(2)

    return scaled(predict, 50, 200, len(test))


def laplace(model, x, y, test, subset="all", rows=2000, inputs=20):
    """laplace-torch's Kronecker fit, and its linearised predictive."""
    from laplace import Laplace

    fits = []

    def fit(count):
        fits[:] = [
            Laplace(
                copy.deepcopy(model), "classification", subset, "kron", prior_precision=len(y) * L2
            )
        ]
        fits[0].fit(DataLoader(TensorDataset(x[:count], y[:count]), batch_size=250))

    def predict(count):
        for batch in test[:count].split(max(1, inputs // 2)):
            fits[0](batch, pred_type="glm", link_approx="probit")

    return scaled(fit, rows // 2, 2 * rows, len(y)), scaled(
        predict, inputs // 2, 2 * inputs, len(test)
    )


def curvlinops_product(model, x, y):
    """One Hessian-vector product over all the data."""
    from curvlinops import HessianLinearOperator

    def product(count):
        batches = list(zip(x[:count].split(250), y[:count].split(250), strict=True))
        weights = dict(model.named_parameters())
        loss = nn.CrossEntropyLoss()
        operator = HessianLinearOperator(
            model, loss, list(weights.values()), batches, check_deterministic=False
        )
        operator @ torch.randn(operator.shape[1])

    return scaled(product, 1000, 5000, len(y))
