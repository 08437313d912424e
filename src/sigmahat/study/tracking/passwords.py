"""Keep the password of a tracking URI out of all that is written or printed."""

import re

# Up to the last @, since a password that nobody percent-encoded may hold any character.
CREDENTIALS = re.compile(r"://(?P<user>[^\s:/]*):(?P<password>.+)@")


def without_passwords(text: str) -> str:
    return CREDENTIALS.sub(r"://\g<user>:***@", text)
