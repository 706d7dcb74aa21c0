"""Messages for a mistyped name, with the nearest valid one."""

from collections.abc import Collection
from difflib import get_close_matches

# Other frameworks' names for the same settings, too far off for spelling to find.
_SYNONYMS = {
    "aggregator": "agg",
    "aggregation": "agg",
    "algorithm": "agg",
    "strategy": "agg",
    "cut": "split",
    "dataset": "data",
    "epochs": "local_epochs",
    "gpu": "cuda",
    "learning_rate": "lr",
    "model": "backbone",
    "pretrained": "backbone.weights",
}


def nearest(word: str, valid: Collection[str]) -> str | None:
    word = word.lower()
    if _SYNONYMS.get(word) in valid:
        return _SYNONYMS[word]
    # A key in the wrong group, as `mu` is for `agg.mu`, is closer than any misspelling.
    misplaced = [key for key in valid if key.rpartition(".")[2] == word.rpartition(".")[2]]
    found = get_close_matches(word, misplaced, cutoff=0) or get_close_matches(word, valid)
    return found[0] if found else None


def did_you_mean(word: str, valid: Collection[str], prefix: str = "") -> str:
    """A sentence to append to a message, or nothing if no valid word is near."""
    found = nearest(word, valid)
    return f" Did you mean {prefix}{found}?" if found else ""
