"""What stands in a cell whose value is missing. Case is ignored."""

from sigmahat.data.settings import Settings

SPREADSHEET_ERRORS = (
    *("#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"),
    *("#spill!", "#calc!", "#error!"),
)
_MARKS = ("", "?", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null")


def listed_marks(settings: Settings) -> list[str]:
    return [mark.strip().lower() for mark in settings.missing]


def missing_marks(settings: Settings, errors: bool = True) -> list[str]:
    return [*_MARKS, *(SPREADSHEET_ERRORS if errors else ()), *listed_marks(settings)]
