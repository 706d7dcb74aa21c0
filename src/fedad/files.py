"""Paths as users type them, and writes that a crash or a full disk never leaves half done."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def user_path(typed: str | os.PathLike[str]) -> Path:
    """Expand `~` as a shell does: an unknown user's `~name` is an ordinary name."""
    return Path(os.path.expanduser(typed))  # noqa: PTH111 (Path.expanduser raises on that)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` once the block has succeeded."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".partial-{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
