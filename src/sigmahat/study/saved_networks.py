"""The networks in a study's folder, and how their origin differs from what is asked for now."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from sigmahat.core import storage
from sigmahat.study.config.study import Study
from sigmahat.study.hardware import usual_pack_size
from sigmahat.study.keys import OUR_CODE, THE_DATA, data_digest, provenance
from sigmahat.study.population import STATISTICS, Population, members
from sigmahat.study.splits import Split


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
            then = header.get("provenance") or _inferred(header, split, population)
            yield SavedPack(path.parent, header, [k for k in now if now[k] != then.get(k)])


def _origin(split: Split, population: Population) -> dict[str, str]:
    return {THE_DATA: data_digest(split)} | provenance(split, population)


def _inferred(header: dict[str, Any], split: Split, population: Population) -> dict[str, str]:
    """Before 0.5.0 a pack held only its settings, so the files are taken to be as they are now."""
    try:
        then = replace(split, study=Study.model_validate(header["study"]))
        return _origin(then, then.populations[population.name]) | {OUR_CODE: ""}
    except (ValueError, OSError, KeyError):  # they named files that are gone
        return {}


def announcement(study: Study, untrained: Iterable[tuple[Split, Population, Path]]) -> str:
    """How many networks a run will train, and why. `untrained` has a folder for each pack."""
    reasons: Counter[str] = Counter()
    saved: dict[tuple[str, str], list[SavedPack]] = {}
    for split, population, folder in untrained:
        if (place := (split.name, population.name)) not in saved:
            saved[place] = list(saved_packs(split, population))
        for number in members(folder.name):
            earlier = [p.changes for p in saved[place] if number in members(p.folder.name)]
            changes = min(filter(None, earlier), key=len, default=None)
            reason = f"{' and '.join(changes)} changed" if changes else "they are not saved yet"
            reasons[reason] += 1
    if not reasons or study.model.weights:
        return f"{study.name}: no networks to train."
    why = [f"{f'{n:,} ' * (len(reasons) > 1)}because {reason}" for reason, n in reasons.items()]
    text = f"{study.name}: training {reasons.total():,} networks, {'; '.join(why)}."
    if adoptable := reasons[f"{OUR_CODE} changed"]:
        text += (
            f"\nTo keep the {adoptable:,} that the earlier code trained, stop this run and repeat "
            "its command once with the target `adopt`, as in `sigmahat run adopt`."
        )
    return text
