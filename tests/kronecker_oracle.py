"""Kronecker curvature from dense float64 matrices, without sigmahat.

A weight [outputs, inputs, kernel…] has a basis for each axis, by the names that the library uses.
"""

import torch
from oracles import Oracle
from torch import nn
from torch.nn import functional


def eigenvectors(moments):
    return torch.linalg.eigh(moments)[1]


def dense_basis(weight, axes):
    """The Kronecker product [size, size], for each group. `axes` are [groups, width, width]."""
    outputs, inputs = (*weight.shape, 1, 1)[:2]
    groups, kernel = len(axes.get("outputs", [0])), weight.shape[2:].numel()

    def of(name, width, group):
        return axes[name][group].contiguous() if name in axes else torch.eye(width).double()

    def block(g):
        own = torch.kron(of("outputs", outputs // groups, g), of("inputs", inputs, g))
        return torch.kron(own, of("kernel", kernel, 0))

    return torch.block_diag(*map(block, range(groups)))


class KroneckerOracle(Oracle):
    def own_axes(self):
        """For each weight, by the definition: layers' own rules, or else the GGN's partial traces.
        Each layer must run once."""
        sizes, ggn = [weight.numel() for weight in self.weights], self.matrix("ggn")
        blocks = [rows.split(sizes, 1)[n] for n, rows in enumerate(ggn.split(sizes))]
        layers = {id(m.weight): m for m in self.model.modules() if type(m) in _RULES}
        return [
            _RULES[type(layers[id(w)])](layers[id(w)], *self._factors(layers[id(w)]))
            if id(w) in layers
            else _partial_traces(w, block)
            for w, block in zip(self.weights, blocks, strict=True)
        ]

    def _factors(self, layer):
        """Its inputs [n, …], and its output's gradients [roots, n, …]."""
        seen = []
        with layer.register_forward_hook(lambda _, x, y: seen.append((x[0], y))):
            outputs = self.outputs(self.x)
        gradients = []
        for raw, (_, own) in zip(outputs, seen, strict=True):
            values, vectors = torch.linalg.eigh(self.fisher(raw))
            roots = (vectors * values.clamp_min(0).sqrt()).T
            gradients.append(torch.cat([torch.autograd.grad(raw, own, r, True)[0] for r in roots]))
        return torch.cat([x for x, _ in seen]).detach(), torch.stack(gradients, 1)

    def diagonal(self, matrix, axes):
        """The basis [P, P], and the matrix's diagonal there."""
        basis = torch.block_diag(*map(dense_basis, self.weights, axes))
        return basis, (basis * (matrix @ basis)).sum(0)

    def scatter(self, groups=None, weights=None):
        """Of the gradients' sums within groups, about zero."""
        gradients = self.jacobian(self.losses()) * (1 if weights is None else weights[:, None])
        if groups is not None:
            gradients = functional.one_hot(groups).double().T @ gradients
        return gradients.T @ gradients / self.count

    def kronecker_covariance(self, estimator, axes, scatter=None):
        basis, values = self.diagonal(self.matrix("opg" if estimator == "opg" else "ggn"), axes)
        variances = 1 / (values + self.l2)
        if estimator == "jackknife":
            middle = self.diagonal(self.scatter() if scatter is None else scatter, axes)[1]
            variances = middle * variances**2
        return basis * variances @ basis.T / self.count

    def std_under(self, covariance, x, scale="probability"):
        rows = self.sensitivity(x, scale)
        return (rows @ covariance * rows).sum(-1).sqrt()


def _partial_traces(weight, block):
    outputs, inputs = (*weight.shape, 1, 1)[:2]
    block = block.reshape(*[outputs, inputs, weight.shape[2:].numel()] * 2)
    rules = {"outputs": "aikbik->ab", "inputs": "oakobk->ab", "kernel": "oiaoib->ab"}
    return {name: eigenvectors(torch.einsum(rule, block))[None] for name, rule in rules.items()}


def _of_dense(layer, x, g):
    x, g = x.reshape(-1, x.shape[-1]), g.reshape(len(g), -1, g.shape[-1])
    inputs = torch.einsum("t,ta,tb->ab", g.square().sum((0, 2)), x, x)
    outputs = torch.einsum("rta,rtb->ab", g, g)
    return {"inputs": eigenvectors(inputs)[None], "outputs": eigenvectors(outputs)[None]}


def _of_convolution(layer, x, g):
    patches = functional.unfold(x, layer.kernel_size, layer.dilation, layer.padding, layer.stride)
    patches, masses = patches.unflatten(1, (x.shape[1], -1)), g.flatten(3).square().sum((0, 2))
    x, g = (
        x.flatten(2).unflatten(1, (layer.groups, -1)),
        g.flatten(3).unflatten(2, (layer.groups, -1)),
    )
    return {
        "kernel": eigenvectors(torch.einsum("nt,ncat,ncbt->ab", masses, patches, patches))[None],
        "inputs": eigenvectors(torch.einsum("n,ngat,ngbt->gab", masses.sum(1), x, x)),
        "outputs": eigenvectors(torch.einsum("rngat,rngbt->gab", g, g)),
    }


def _of_embedding(layer, x, g):
    counted = functional.one_hot(x, layer.num_embeddings) * (x != layer.padding_idx)[..., None]
    sums = torch.einsum("ntv,rnta->rnva", counted.double(), g).flatten(0, 2)
    return {"inputs": eigenvectors(sums.T @ sums)[None]}


_RULES = {nn.Linear: _of_dense, nn.Conv2d: _of_convolution, nn.Embedding: _of_embedding}
