"""Keep the password of a tracking URI out of all that is written or printed."""

import re

# Up to the last @, since a password that nobody percent-encoded may hold any character.
CREDENTIALS = re.compile(r"://(?P<user>[^\s:/]*):(?P<password>.+)@")
_IN_A_QUERY = re.compile(r"(\?\S*?(?:password|passwd|pwd)(?:=|%3D))[^&\s\"']+", re.IGNORECASE)


def without_passwords(text: str) -> str:
    return CREDENTIALS.sub(r"://\g<user>:***@", _IN_A_QUERY.sub(r"\1***", text))
