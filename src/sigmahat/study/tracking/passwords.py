"""Keep the password of a tracking URI out of all that is written or printed."""

import re


def without_passwords(text: str) -> str:
    return re.sub(r"(://[^\s:/@]*:)\S+@", r"\1***@", text)
