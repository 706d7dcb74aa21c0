"""The union of names, read from a sum."""

from collections import Counter

import numpy as np
import pytest

from fedad.deploy import name_union
from fedad.errors import RunError


def union(sites):
    def total(shape):
        parts = [name_union.tabulate(names, shape) for names in sites]
        return {key: sum(part[key] for part in parts) for key in parts[0]}

    return name_union.gather(total)


def test_every_name_comes_back_with_its_number_of_sites():
    random = np.random.default_rng(0)
    pool = ["", "a", "a\0", "Göran 北京", "x" * 300, *map(str, range(60))]
    for _ in range(200):
        sites = [
            {pool[n] for n in random.integers(len(pool), size=random.integers(25))}
            for _ in range(random.integers(1, 6))
        ]
        assert union(sites) == Counter(name for names in sites for name in names)


def test_free_text_is_refused():
    with pytest.raises(RunError, match="too many or too long"):
        union([["x" * 5000], ["y"]])
