"""The order of classes."""

from collections.abc import Collection


def sorted_labels(labels: Collection[str]) -> list[str]:
    """By value if all are whole numbers, so that 2 comes before 10."""
    whole_numbers = all(label.removeprefix("-").isdecimal() for label in labels)
    return sorted(sorted(labels), key=int if whole_numbers else str)
