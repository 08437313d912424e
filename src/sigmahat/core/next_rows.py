"""Choose rows to label: uncertain ones, typical of many others, and unlike each other.

Rows are points in a sketch of how their predictions would vary, where a sure row lies at the origin
and near-duplicates lie together. The origin and the chosen rows are the centres of clusters. The
next row is the farthest from its centre, in the cluster whose squared distances add up to the most
(LCMD, Holzmüller et al. 2023).
"""

import torch
from torch import Tensor

from sigmahat.core.progress import progress_bar

_ROUNDING = 1e-6  # of a squared distance that is a difference in float32


def next_rows(sketches: list[Tensor], count: int) -> Tensor:
    """`sketches` are those of the pool's batches, which are never copied into one."""
    squares = torch.cat([each.square().sum(1) for each in sketches])
    if count > len(squares):
        raise ValueError(f"count is {count:,}, but the pool has only {len(squares):,} rows.")
    ends = torch.tensor([len(each) for each in sketches]).cumsum(0)
    distances, clusters = squares.clone(), torch.zeros(len(squares), dtype=torch.int64)
    is_free, chosen = torch.ones(len(squares), dtype=torch.bool), []
    with progress_bar("Choosing", count, "rows") as bar:
        for number in range(1, count + 1):
            sizes = clusters.bincount(distances)
            # Once only copies are left, all distances are zero, and any free row will do.
            row = int((distances * (clusters == sizes.argmax())).where(is_free, -1).argmax())
            batch = int(torch.searchsorted(ends, row, right=True))
            centre = sketches[batch][row - ends[batch]]
            products = torch.cat([each @ centre for each in sketches])
            lengths = squares + squares[row]
            new = lengths - 2 * products
            new[new < _ROUNDING * lengths] = 0
            clusters[new < distances] = number
            distances = distances.minimum(new)
            distances[row], is_free[row] = 0, False
            chosen.append(row)
            bar.update()
    return torch.tensor(chosen)
