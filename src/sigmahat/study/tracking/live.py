"""Networks in MLflow while they train."""

from sigmahat.study.graph import Graph


def start(graph: Graph) -> None:
    pass
