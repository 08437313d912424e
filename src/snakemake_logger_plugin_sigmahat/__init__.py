"""What a run shows on the terminal: progress, notes, errors and the finding.

Snakemake finds a logger by this package's name. Its own account of each job goes to .snakemake/log,
and also to the terminal with --dry-run, --printshellcmds or --verbose.
"""

import logging
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from shutil import get_terminal_size
from typing import Any

from snakemake_interface_logger_plugins.base import LogHandlerBase
from snakemake_interface_logger_plugins.common import LogEvent

_ALWAYS = ("Nothing to be done", "Complete log")
_AFTER_AN_ERROR = ("RuleException", "Error in rule", "Exiting because", "WorkflowError:\nAt least")
_SECONDS_BETWEEN_LINES, _LINES_OF_AN_ERROR = 20, 25


class LogHandler(LogHandlerBase):
    writes_to_stream = True
    writes_to_file = has_filter = has_formatter = needs_rulegraph = False

    def __post_init__(self) -> None:
        asked = self.common_settings
        self._stream = sys.stdout if asked.stdout else sys.stderr
        self._verbatim = asked.dryrun or asked.verbose or asked.printshellcmds
        self._running: dict[int, tuple[str, list[str]]] = {}
        self._done = self._total = 0
        self._start, self._errors = 0.0, set[str]()
        self._notes: set[str] = set()

    def emit(self, record: Any) -> None:
        event = getattr(record, "event", None)
        if event == LogEvent.WORKFLOW_STARTED and not self._verbatim:
            self._start = time.monotonic()
            threading.Thread(target=self._keep_showing_progress, daemon=True).start()
        elif not self._start:
            self._say(self.format(record))
        elif event == LogEvent.RUN_INFO:
            self._total = getattr(record, "stats", {}).get("total", self._total)
        elif event == LogEvent.JOB_INFO:
            self._running[record.jobid] = record.rule_name, record.log
        elif event == LogEvent.JOB_FINISHED:
            self._done += 1
            lines = _lines(self._running.pop(record.job_id, ("", []))[1])
            notes = [line for line in lines if line.startswith("Note: ")]
            self._say(*(note.removeprefix("Note: ") for note in notes if note not in self._notes))
            self._notes.update(notes)  # every job would say that the GPU does not work
        elif event == LogEvent.JOB_ERROR:
            self._show_error(record)
        elif record.getMessage().startswith("Terminating processes"):
            self._running.clear()
            self._errors.add("")
            self._say("Stopped. To go on from here, run the same command again.")
        elif self._is_for_the_user(record):
            self._say(self.format(record))

    def _show_error(self, record: Any) -> None:
        """Each only once: Snakemake repeats them, and jobs side by side often meet the same."""
        was_running = self._running.pop(record.jobid, None)
        error = "\n".join(_lines(record.log)[-_LINES_OF_AN_ERROR:])
        if was_running and error not in self._errors:
            self._say(f"\nError in {record.rule_name}. Its log is {', '.join(record.log)}", error)
        self._errors.add(error)

    def _is_for_the_user(self, record: Any) -> bool:
        text = record.getMessage()
        if "-m sigmahat.study" in text or (self._errors and text.startswith(_AFTER_AN_ERROR)):
            return False
        important = record.levelno >= logging.WARNING or text.startswith(_ALWAYS)
        return important or hasattr(record, "for_the_user")

    def _say(self, *lines: str) -> None:
        clear = "\r\x1b[K" * self._stream.isatty()
        self._write("".join(f"{clear}{line}\n" for line in lines if line != "None"))

    def _write(self, text: str) -> None:
        with suppress(BrokenPipeError):
            print(text, end="", file=self._stream, flush=True)

    def _keep_showing_progress(self) -> None:
        """One line that is rewritten on a terminal, and now and then another in a file."""
        while True:
            elapsed, on_terminal = time.monotonic() - self._start, self._stream.isatty()
            time.sleep(0.5 if on_terminal else max(_SECONDS_BETWEEN_LINES, elapsed / 5))
            assert self.lock
            with self.lock:
                if self._running and on_terminal:
                    self._write(f"\r\x1b[K{self._progress()[: get_terminal_size().columns - 1]}")
                elif self._running:
                    self._say(self._progress())

    def _progress(self) -> str:
        """With the latest word from the job that has run longest."""
        minutes, seconds = divmod(round(time.monotonic() - self._start), 60)
        rules, logs = zip(*self._running.values(), strict=True)
        latest = "".join(f" | {line}" for line in _lines(logs[0])[-1:] if line.endswith("]"))
        running = ", ".join(dict.fromkeys(rules))
        done = f"{self._done} of {self._total} jobs done"
        return f"[{minutes}:{seconds:02}] {done}. Running {running}{latest}"


def _lines(logs: list[str]) -> list[str]:
    texts = (Path(log).read_text("utf-8", "replace") for log in logs if Path(log).is_file())
    return [line for text in texts for line in text.splitlines() if line.strip()]
