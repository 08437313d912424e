"""The networks in a study's folder, and how their origin differs from what is asked for now."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from sigmahat.core import storage
from sigmahat.study.config.study import Study
from sigmahat.study.hardware import usual_pack_size
from sigmahat.study.keys import (
    OUR_CODE,
    THE_DATA,
    THE_RESAMPLING,
    THE_SETTINGS,
    data_digest,
    provenance,
    training_digest,
)
from sigmahat.study.population import STATISTICS, Population, members
from sigmahat.study.splits import Split, splits_of


class SavedPack(NamedTuple):
    folder: Path
    header: dict[str, Any]
    changes: list[str]
    """What has changed since it was trained."""

    @property
    def is_adoptable(self) -> bool:
        return self.changes == [OUR_CODE]


def packs_in(folder: Path, split: Split, population: Population) -> list[str]:
    """Keep the packs that are begun, whatever their size, and fill the gaps with new ones."""
    most, size = (
        population.pack_size or usual_pack_size(split.study, population.size),
        population.size,
    )
    begun = [path for path in folder.glob("[0-9]*-[0-9]*") if any(path.glob("[!.]*"))]
    begun.sort(key=lambda path: (is_trained(path), members(path.name).stop))
    kept, packs, first = {members(path.name).start: path.name for path in begun}, [], 0
    while first < size:
        stop = min(first + most, size, *(start for start in kept if start > first))
        packs.append(kept.get(first, f"{first}-{stop - 1}"))
        first = members(packs[-1]).stop
    return packs


def is_trained(pack: Path) -> bool:
    return (pack / storage.PREDICTOR_FILE).exists()


def saved_packs(split: Split, population: Population) -> Iterator[SavedPack]:
    """Under any key, the newest first."""
    now, work = _origin(split, population), split.study.folder / "work" / split.name
    files = work.glob(f"*-*/{population.name}/*/{STATISTICS}")
    for path in sorted(files, key=lambda path: -path.stat().st_mtime):
        if is_trained(path.parent) and "empty" not in (header := storage.read_header(path)):
            then = _recorded_origin(header, split, population.name)
            yield SavedPack(path.parent, header, [k for k in now if now[k] != then.get(k)])


def _origin(split: Split, population: Population) -> dict[str, str]:
    return {THE_DATA: data_digest(split)} | provenance(split, population)


def _recorded_origin(header: dict[str, Any], split: Split, population: str) -> dict[str, str]:
    """As this release would have recorded it, which may know settings that the earlier did not."""
    recorded = header.get("provenance", {})
    try:
        then = splits_of(Study.model_validate(header["study"]))[split.name]
        if not recorded:  # before 0.5.0 only the settings were, so the files count as unchanged
            return _origin(then, then.populations[population]) | {OUR_CODE: "", THE_RESAMPLING: ""}
        settings = training_digest(then, then.populations[population])
    except (ValueError, OSError, KeyError):  # they named files or methods that are gone
        return recorded
    if settings == recorded[THE_SETTINGS]:
        return recorded
    return recorded | {THE_SETTINGS: settings, OUR_CODE: ""}


def announcement(study: Study, untrained: Iterable[tuple[Split, Population, Path]]) -> str:
    """How many networks a run will train, and why. `untrained` has a folder for each pack."""
    reasons: Counter[str] = Counter()
    saved: dict[tuple[str, str], list[SavedPack]] = {}
    withheld = 0
    for split, population, folder in untrained:
        if (place := (split.name, population.name)) not in saved:
            saved[place] = list(saved_packs(split, population))
        for number in members(folder.name):
            earlier = [p.changes for p in saved[place] if number in members(p.folder.name)]
            changes = min(filter(None, earlier), key=len, default=None)
            reasons[
                f"{' and '.join(changes)} changed" if changes else "they are not saved yet"
            ] += 1
            withheld += split.withholds_classes
    if not reasons or study.model.weights:
        return f"{study.name}: no networks to train."
    why = "; ".join(f"{count:,} because {reason}" for reason, count in reasons.items())
    total = f"{reasons.total():,} network{'s' if reasons.total() > 1 else ''}"
    lines = [
        f"{study.name}: training {total}, {why if len(reasons) > 1 else why.partition(' ')[2]}."
    ]
    if withheld:
        lines.append(
            f"  {withheld:,} are trained without some classes, if there are three or more."
        )
    if adoptable := reasons[f"{OUR_CODE} changed"]:
        lines.append(
            f"  To keep the {adoptable:,} that the earlier code trained, stop this run, and first "
            "run `sigmahat run adopt` followed by the same options."
        )
    return "\n".join(lines)
