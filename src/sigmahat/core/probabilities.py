"""Error bars for probabilities, which can't spread by more than a half."""

import torch
from torch import Tensor

LARGEST_STD = 0.5
_AT_ONCE = 2**15  # each takes a value at every node
_NODES = torch.linspace(-4.5, 4.5, 25, dtype=torch.float64)
_WEIGHTS = (-_NODES.square() / 2).softmax(0)


def saturated_std(slope: Tensor, odds_std: Tensor) -> Tensor:
    """The standard deviation of a probability p whose log-odds are normal, with `odds_std`.
    `slope` is p(1 − p), which keeps its digits where p does not."""
    if slope.numel() > _AT_ONCE:
        pairs = zip(
            slope.flatten().split(_AT_ONCE), odds_std.flatten().split(_AT_ONCE), strict=True
        )
        return torch.cat([saturated_std(*pair) for pair in pairs]).view(slope.shape)
    lesser = 2 * slope / (1 + (1 - 4 * slope).clamp_min(0).sqrt())
    nodes, weights = _NODES.to(slope.device), _WEIGHTS.to(slope.device)
    draws = torch.addcmul(lesser.logit()[..., None], odds_std[..., None], nodes).sigmoid_()
    return (draws.sub_((draws @ weights)[..., None]).square_() @ weights).sqrt()


def smooth_saturated_variance(mean: Tensor, slope: Tensor, odds_std: Tensor) -> Tensor:
    """The square of `saturated_std`, by slower steps that can be differentiated and exported."""
    log_odds = slope.log() - 2 * mean.maximum(1 - mean).log()
    nodes, weights = _NODES.to(slope.device), _WEIGHTS.to(slope.device)
    draws = (log_odds[..., None] + odds_std[..., None] * nodes).sigmoid()
    return ((draws - (draws * weights).sum(-1, keepdim=True)).square() * weights).sum(-1)


def label_noise(mean: Tensor, epistemic_std: Tensor) -> Tensor:
    """The aleatoric part: what the epistemic part leaves of a label's variance, p(1 − p)."""
    p, std = mean.double(), epistemic_std.double()
    variance = p.addcmul(p, p, value=-1).addcmul_(std, std, value=-1)
    return variance.clamp_min(0).sqrt().to(epistemic_std.dtype)
