"""Reading the `result.json` of format 1, which release 0.1.0 wrote. No folder is ever changed."""

import re
from collections.abc import Iterable
from typing import Any

from fedad.notes import Note

# Format 1 put people and files after a note's first colon. These notes have something else there.
_WITHOUT_NAMES = re.compile(
    r"Left out [\d,]+: [^:]*$|Labels with nobody|Features that nobody|Scans labelled, before"
    r"|The column '.*' is not used: fedad makes|Site \S+ reports rare values"
)
_IMPORTANT = ("The column '", "The folders ", "You stated", "Colour was", "Labels with nobody")
_UNCHECKED = Note(
    "This run started from a weights file, and nobody checked whether its test people had trained "
    "those weights. If they had, the scores are too high.",
    important=True,
)


def from_format_1(result: dict[str, Any]) -> dict[str, Any]:
    """The same facts in format 2."""
    notes, added = list(result.get("notes", ())), {}
    if str(result.get("weights")).startswith("sha256:"):
        notes.append(_UNCHECKED)
        added = {"warm_start": {"people": 0, "known": False}}
    return result | {
        **added,
        "format": 2,
        "notes": [str(note) for note in notes],
        "note_details": details(notes),
        "code": f"fedad {result.get('versions', {}).get('fedad', '0.1.0')}",
    }


def details(notes: Iterable[str]) -> list[dict[str, Any]]:
    """Each note's fields. A plain string is taken apart as one of format 1."""
    parsed = (note if isinstance(note, Note) else _separate_names(note) for note in notes)
    return [
        {"text": n.text, "names": list(n.names), "total": n.total, "important": n.important}
        for n in parsed
    ]


def _separate_names(note: str) -> Note:
    """Unless a note is known to name nobody, all that follows its first colon counts as names."""
    text, _, listed = note.partition(": ")
    important = note.startswith(_IMPORTANT)
    if not listed or _WITHOUT_NAMES.match(note):
        return Note(note, important=important)
    if text.startswith(("Not used", "Site ")):  # an error message follows, which may name anybody
        return Note(f"{text} (see the notes in the run's result.json).", important=important)
    more = re.search(r" and (\d+) more\.?$", listed)
    names = (listed[: more.start()] if more else listed.removesuffix(".")).split(", ")
    return Note(text, names, important, len(names) + (int(more[1]) if more else 0))
