"""Progress for long work: a bar on a terminal, an occasional line in a log."""

import sys
from typing import Any

from tqdm import tqdm


def progress_bar(label: str, total: int | None, unit: str) -> Any:
    """Quick work shows nothing."""
    if sys.stderr.isatty() or "ipykernel" in sys.modules:
        return tqdm(desc=label, total=total, unit=f" {unit}", delay=2, leave=False)
    count = "{n}" if total is None else "{n}/{total}"
    line = f"{{desc}}: {count} {unit} [{{elapsed}}<{{remaining}}]\n"
    return tqdm(desc=label, total=total, delay=30, mininterval=30, maxinterval=60, bar_format=line)
