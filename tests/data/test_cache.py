import errno
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fedad.data.cache import cache_root, cached_rows, writing
from fedad.errors import RunError


@pytest.fixture
def cache_dir(tmp_path):
    return str(tmp_path)


def test_one_caller_fills_while_the_others_wait(cache_dir):
    calls = []

    def rows():
        calls.append(0)
        yield np.zeros(3)
        time.sleep(0.1)
        yield np.full(3, 5)

    with ThreadPoolExecutor(4) as pool:
        arrays = list(
            pool.map(lambda _: cached_rows(cache_dir, "k", (2, 3), "f2", rows()), range(4))
        )
    assert calls == [0]
    assert all(array.tolist() == [[0, 0, 0], [5, 5, 5]] for array in arrays)


def test_changes_never_reach_the_disk(cache_dir):
    cached_rows(cache_dir, "k", (2, 2), "f4", np.eye(2))[:] = 9
    np.testing.assert_array_equal(cached_rows(cache_dir, "k", (2, 2), "f4", []), np.eye(2))


def test_a_full_disk_is_explained_and_leaves_nothing(cache_dir):
    def rows():
        yield np.zeros(3)
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(RunError, match=r"No space left.*cache_dir"):
        cached_rows(cache_dir, "k", (2, 3), "f2", rows())
    assert not list((cache_root(cache_dir) / "arrays").iterdir())


def test_the_next_writer_removes_what_a_killed_one_left(cache_dir):
    with pytest.raises(SystemExit), writing(cache_dir, "k") as scratch:
        (scratch / ".partial-0-a.npy").touch()
        raise SystemExit
    with writing(cache_dir, "k"):
        assert not list(cache_root(cache_dir).rglob(".partial-*"))


def test_an_array_cut_short_is_made_again(cache_dir):
    cached_rows(cache_dir, "k", (50, 50), "f4", np.eye(50))
    (file,) = cache_root(cache_dir).rglob("*.npy")
    file.write_bytes(file.read_bytes()[:500])
    np.testing.assert_array_equal(
        cached_rows(cache_dir, "k", (50, 50), "f4", np.eye(50)), np.eye(50)
    )
