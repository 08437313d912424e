"""The tables of a study that compares the methods on one data set."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd

from sigmahat.core import storage
from sigmahat.core.storage import Array, Stored
from sigmahat.data.splits import Splits
from sigmahat.evaluate.comparison import compare, relative_size
from sigmahat.report import tables
from sigmahat.report.paper import paper_for
from sigmahat.report.recommendation import recommended
from sigmahat.report.summary import Summary
from sigmahat.study.method import Method, Tables
from sigmahat.study.splits import Split
from sigmahat.study.tables.timing import timing_rows, trained_networks


class Comparison:
    def __init__(
        self,
        split: Split,
        data: Path,
        tuned: Path | None,
        networks: Sequence[Path],
        spreads: Sequence[Path],
        predictions: Sequence[Path],
        probes: Sequence[Path],
        scored: Mapping[str, Stored],
    ) -> None:
        self._split, self._data, self._scored = split, Splits.load(data), scored
        self._tuning_s = storage.read_header(tuned)["seconds"] if tuned else 0.0
        self._networks = trained_networks(split, networks)
        self._weights = storage.read_header(networks[0])["weights"]
        self._spreads = dict(zip(split.references, map(storage.read, spreads), strict=True))
        self._probes, self._predictions = list(map(storage.read, probes)), predictions
        self._rows: Tables = defaultdict(list)
        self._arrays = {k: v for probe in self._probes for k, v in probe.arrays.items()}

    def summary(self, facts: dict[str, Any]) -> Summary:
        split, data, study = self._split, self._data, self._split.study
        paper = paper_for(study.data.source, study.model.source)
        self._rows["curves"] = [row for probe in self._probes for row in probe.header["curves"]]
        scores = [row for each in self._scored.values() for row in each.header.get("scores", ())]
        for method, repetition, own in self._repetitions():
            scores += self._take(method, repetition, own)
        frames = {name: pd.DataFrame(rows) for name, rows in self._rows.items()}
        frames["curves"] = frames["curves"].drop(columns="repetition", errors="ignore")

        labels = {name: each.label for name, each in split.populations.items() if each.label}
        frames["training"] = self._networks[self._networks.population.isin(labels)]
        frames["training_summary"] = tables.summarise_training(frames["training"], paper)
        costs = {k: v for probe in self._probes for k, v in probe.header["costs"].items()}
        timing = pd.DataFrame(timing_rows(split, self._networks, costs, self._tuning_s))
        frames["timing"] = tables.complete_timing(timing, paper)
        frames["quality"] = tables.mean_scores(scores, list(split.variants))
        if self._spreads:
            frames["regression_summary"] = tables.summarise_regression(frames["regression"], paper)

        for name, method in split.variants.items():
            folder = (
                method.exported_as
                if method is split.exported.get(method.exported_as or "")
                else None
            )
            facts["methods"][name] |= {
                "repetitions": method.repetitions,
                "exportable": bool(method.exported_as),
                "folder": folder if name == method.chosen[0] else None,
            }
        facts |= {
            "populations": labels,
            "weights": self._weights,
            "rows": {
                part: len(getattr(data, f"y_{part}")) for part in ("train", "calibration", "test")
            },
            "notes": data.notes,
            "encoder": data.encoder.to_json(),
            "unfamiliar": study.unfamiliar,
            "withheld": [
                name for each in self._scored.values() for name in each.header.get("withheld", ())
            ],
        }
        summary = Summary(facts, frames, self._arrays)
        facts["recommended"] = recommended(summary)
        return summary

    def _repetitions(self) -> Iterator[tuple[Method, int, Stored]]:
        for stored in map(storage.read, self._predictions):
            method = self._split.methods[stored.header["job"]["method"]]
            yield from ((method, int(name), stored.part(name)) for name in stored.header["parts"])

    def _take(self, method: Method, repetition: int, own: Stored) -> Iterator[tuple[Any, ...]]:
        """Add one fit's rows to the tables, and yield its scores against the reference."""
        for table, rows in own.header["tables"].items():
            self._rows[table] += [row | {"repetition": repetition} for row in rows]
        if not self._spreads or method.populations[0].is_reference:
            return
        spread = next(iter(self._spreads.values()))
        size = max(spread.arrays, key=int)
        reference = self._arrays["std/reference"] = spread.arrays[size]
        for name in method.chosen:
            std = own.arrays[f"{name}/test/epistemic_std"]
            if not std.any():
                continue
            for rank in method.ranks:
                labels = {"estimator": name.removeprefix(f"{method.name}_"), "rank": rank}
                labels |= {
                    "repetition": repetition,
                    "max_error": own.header["max_error"][f"{name}/{rank}"],
                }
                self._regress(labels, own.arrays.get(f"{name}/{rank}", std))
            if not repetition:
                self._arrays[f"std/{name}"] = std
                for table, rows in method.beside_reference(std, reference).items():
                    self._rows[table] += rows
            fit, ceiling = compare(reference, std), spread.header["ceilings"][size]
            scores = {"r2": fit.r2, "r2_ceiling": ceiling, "slope": fit.slope}
            scores["size"] = relative_size(std, reference)
            yield from ((name, repetition, *score) for score in scores.items())

    def _regress(self, labels: Mapping[str, Any], std: Array) -> None:
        for (kind, spread), size in product(
            self._spreads.items(), self._split.study.bootstrap.sizes
        ):
            self._rows["regression"].append(
                {"estimator": labels["estimator"], "bootstrap": kind, "replicates": size}
                | {name: labels[name] for name in ("rank", "repetition")}
                | compare(spread.arrays[str(size)], std)._asdict()
                | {
                    "max_error": labels["max_error"],
                    "r2_ceiling": spread.header["ceilings"][str(size)],
                }
            )
