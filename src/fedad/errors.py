"""The failures that fedad explains in a message rather than a traceback."""

from collections.abc import Sequence


class FedadError(Exception):
    """A failure whose message tells the user all they need."""

    exit_status = 1


class RunError(FedadError):
    """A run started and could not finish."""


class ConfigError(FedadError):
    """A setting is unknown, out of range or at odds with another. The message names the key."""

    exit_status = 2


class DataError(FedadError):
    """The input cannot be used. The message names each file, row or column at fault."""

    exit_status = 2

    @classmethod
    def listing(cls, heading: str, problems: Sequence[str]) -> "DataError":
        """One error for all that is wrong, so that the user mends it in one pass."""
        return cls("\n  ".join([f"{heading}:", *problems]))
