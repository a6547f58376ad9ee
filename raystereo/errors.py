"""Errors that the user can fix. The CLI prints them without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class RaystereoError(Exception):
    """Base class. The message states what is wrong, where, and what to do."""


class SettingsError(RaystereoError):
    """A setting is unknown, out of range or impossible to satisfy."""


class DataError(RaystereoError):
    """A file or directory is unreadable, malformed, or unsuitable for the requested use."""


class OutputError(SettingsError):
    """Writing the output would replace a file that is not raystereo's, or would leave the output directory."""


class TrainingError(RaystereoError):
    """Training or rendering failed and cannot continue."""


def format_error(error: BaseException) -> str:
    """Return the message of `error`, prefixed with its type unless it is a RaystereoError."""
    message = str(error).strip()
    return message if isinstance(error, RaystereoError) else f"{type(error).__name__}: {message}"


def require(condition: object, message: str) -> None:
    """Raise SettingsError with `message` if `condition` is false."""
    if not condition:
        raise SettingsError(message)


def suggest_choices(value: str, choices: Iterable[str]) -> str:
    """Return the end of an error message about an unknown `value`: the closest match, if any, and all `choices`."""
    valid_choices = list(choices)
    close_matches = get_close_matches(value.lower(), valid_choices, n=1)
    hint = f"Did you mean '{close_matches[0]}'? " if close_matches else ""
    return hint + f"Choose from: {', '.join(valid_choices)}."


def require_choice(setting: str, value: str, choices: Iterable[str]) -> None:
    valid_choices = list(choices)
    require(
        value in valid_choices, f"{setting} has the unknown value '{value}'. {suggest_choices(value, valid_choices)}"
    )
