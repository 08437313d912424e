"""The figures published by Nilsen, Munthe-Kaas, Skaug and Brun, "A Comparison of the Delta Method
and the Bootstrap in Deep Learning Classification", and by Lakshminarayanan, Pritzel and Blundell,
"Simple and Scalable Predictive Uncertainty Estimation using Deep Ensembles"."""

from dataclasses import dataclass

STATISTICS = ("train_accuracy", "test_accuracy", "cost", "gradient_norm")
NETWORKS = {"drwi": 100, "srwi": 100, "delta": 16}


@dataclass(frozen=True)
class Paper:
    data: str
    steps: int
    training: dict[str, tuple[tuple[float, float], ...]]
    """Table 1: by population, the mean and two standard deviations of each of `STATISTICS`."""
    r2: float
    """Figure 2: the first OPG repetition against the DRWI bootstrap."""
    slope: str
    stable_rank: int
    seconds: dict[str, tuple[int, int, int]]
    """Table 2: the initial phase, then prediction on the training and test sets."""
    speed_up: float
    stable_replicates: int = 50
    device: str = "RTX 2080 Ti"


_PAPERS = {
    "mnist": Paper(
        data="MNIST",
        steps=90_000,
        training={
            "drwi": ((0.979, 0.000), (0.981, 0.001), (0.253, 0.006), (0.016, 0.013)),
            "srwi": ((0.979, 0.000), (0.981, 0.001), (0.254, 0.002), (0.017, 0.013)),
            "delta": ((0.979, 0.000), (0.981, 0.001), (0.257, 0.002), (0.016, 0.005)),
        },
        r2=0.94,
        slope="below 1",
        stable_rank=600,
        seconds={"bootstrap": (14_908, 19, 3), "delta_opg": (2553, 592, 97)},
        speed_up=4.6,
    ),
    "cifar10": Paper(
        data="CIFAR-10",
        steps=115_000,
        training={
            "drwi": ((0.705, 0.025), (0.684, 0.020), (1.248, 0.042), (0.035, 0.020)),
            "srwi": ((0.715, 0.010), (0.693, 0.009), (1.235, 0.018), (0.031, 0.014)),
            "delta": ((0.701, 0.032), (0.687, 0.029), (1.284, 0.053), (0.030, 0.012)),
        },
        r2=0.90,
        slope="above 1",
        stable_rank=1000,
        seconds={"bootstrap": (27_436, 40, 7), "delta_opg": (3654, 884, 176)},
        speed_up=5.9,
    ),
}

UCI = {
    "concrete": {"rmse": 6.03, "nll": 3.06},
    "energy": {"rmse": 2.09, "nll": 1.38},
    "kin8nm": {"rmse": 0.09, "nll": -1.20},
    "naval": {"rmse": 0.00, "nll": -5.63},
    "protein": {"rmse": 4.71, "nll": 2.83},
    "wine": {"rmse": 0.64, "nll": 0.94},
    "yacht": {"rmse": 1.58, "nll": 1.18},
}


def paper_for(data: str, model: str) -> Paper | None:
    """The paper's figures, if it studied this model on this data."""
    return _PAPERS.get(data) if model == "lenet" else None
