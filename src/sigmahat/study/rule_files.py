"""The workflow's jobs, read from its rule files where there is no Snakemake.

The rules stay the only statement of what a job reads, writes and runs, so the jobs and their keys
are those that Snakemake would have. Only a rule's `input`, `output`, `log` and `shell` are read.
"""

import re
import shlex
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from sigmahat.study.config.study import Study
from sigmahat.study.graph import Graph, Wildcards

_RULE = re.compile(r"^rule (\w+):\n((?:(?:    .*)?\n)+)", re.MULTILINE)
_DIRECTIVE = re.compile(r"^    (\w+):\n((?:        .*\n)+)", re.MULTILINE)
_PLACEHOLDER = re.compile(r"{([\w.]+)(:q)?}")


@dataclass(frozen=True)
class PlannedJob:
    rule: str
    wildcards: Wildcards
    output: Path
    log: Path
    command: str
    """For a shell."""

    def __str__(self) -> str:
        return " ".join([self.rule, *(v for k, v in self.wildcards.items() if v and k != "study")])


class _Rule:
    def __init__(self, body: str, names: dict[str, Any]) -> None:
        self._directives, self._names = dict(_DIRECTIVE.findall(body)), names

    def named(self, directive: str) -> dict[str, Any]:
        """Its arguments. One without a name is under the empty one."""
        return eval(f"_arguments(\n{self._directives.get(directive, '')})", self._names)

    def __getattr__(self, directive: str) -> list[Any]:
        return list(self.named(directive).values())


class RuleFiles:
    def __init__(self, folder: Path, study: Study) -> None:
        names: dict[str, Any] = {
            "_arguments": lambda *plain, **named: dict(zip([""], plain, strict=False)) | named,
            "directory": str,
        }
        text = "".join(file.read_text("utf-8") for file in sorted(folder.glob("*.smk")))
        self._rules = {name: _Rule(body, names) for name, body in _RULE.findall(text)}
        self.graph = Graph([study], SimpleNamespace(**self._rules), sys.executable)
        names |= {"graph": self.graph, "path": self.graph.path, "Wildcards": Wildcards}
        exec((folder / "inputs.smk").read_text("utf-8"), names)  # which is plain Python

    def jobs_for(self, outputs: Iterable[str]) -> list[PlannedJob]:
        """Those that are still to run for these results of `graph.path`, in a possible order."""
        keys = [(rule, Wildcards(pairs)) for rule, *pairs in self.graph.keys]
        makers = {self.graph.path(rule, wildcards): (rule, wildcards) for rule, wildcards in keys}
        seen: set[str] = set()

        def missing(output: str) -> Iterator[PlannedJob]:
            if output not in seen and not Path(output).exists():
                seen.add(output)
                rule, wildcards = makers[output]
                inputs = {k: _listed(f(wildcards)) for k, f in self._inputs(rule)}
                yield from (job for files in inputs.values() for f in files for job in missing(f))
                yield self._job(rule, wildcards, inputs, output)

        return [job for output in outputs for job in missing(output)]

    def _inputs(self, rule: str) -> Iterable[tuple[str, Any]]:
        return self._rules[rule].named("input").items()

    def _job(
        self, name: str, wildcards: Wildcards, inputs: dict[str, list[str]], output: str
    ) -> PlannedJob:
        rule, key = self._rules[name], self.graph.keys[name, *wildcards.items()]
        log = rule.log[0].format(key=key, **wildcards)
        values = {f"input.{k}": files for k, files in inputs.items()}
        values |= {f"output.{next(iter(rule.named('output')))}": [output], "log": [log]}
        values["params.command"] = shlex.split(self.graph.command(name)(wildcards, [output]))
        command = _PLACEHOLDER.sub(lambda found: shlex.join(values[found[1]]), rule.shell[0])
        return PlannedJob(name, wildcards, Path(output), Path(log), command)


def _listed(files: str | list[str]) -> list[str]:
    return [files] if isinstance(files, str) else files
