"""Notes on a run or its data, with the names of people and files kept apart from the statement."""

from collections.abc import Iterable
from typing import Self

_EXAMPLES = 5


class Note(str):
    """A sentence for the user. As a string it names a few of the people or files concerned.

    `text` never holds the ID or file name of a person: those go in `names`. A report shows
    `public`, which counts them instead. An `important` note changes the meaning of a result, so
    it is printed before training, in the summary and among a report's findings.

        >>> note = Note("People whose label changes between scans", ["Q7", "Q1"])
        >>> print(note)
        People whose label changes between scans: Q1, Q7.
        >>> note.public
        'People whose label changes between scans: 2.'
    """

    text: str
    names: tuple[str, ...]
    total: int
    important: bool

    def __new__(
        cls, text: str, names: Iterable[str] = (), important: bool = False, total: int = 0
    ) -> Self:
        """`total` is the number of people or files concerned, where `names` lists only some."""
        listed = tuple(sorted(set(names)))
        total = max(total, len(listed))
        note = super().__new__(cls, f"{text}: {some(listed, total)}." if listed else text)
        note.text, note.names, note.total, note.important = text, listed, total, important
        return note

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        return type(self), (self.text, self.names, self.important, self.total)

    @property
    def public(self) -> str:
        """The note with a count in place of the names."""
        return f"{self.text}: {self.total:,}." if self.total else self.text


def some(names: Iterable[str], total: int = 0) -> str:
    """The first few names, and how many more there are."""
    ordered = sorted(set(names))
    shown = ordered[:_EXAMPLES]
    rest = max(total, len(ordered)) - len(shown)
    return ", ".join(shown) + (f" and {rest} more" if rest else "")
