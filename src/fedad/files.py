"""Writing files so that no crash, full disk or clash of names loses anything."""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePath

from fedad.errors import ConfigError, RunError

# A file's text or bytes, or a function that writes them to the path it is given.
Content = str | bytes | Callable[[Path], object]
_Hashes = dict[str, list[str]]  # the SHA-256 values that each file may have, by its name
_Move = tuple[Path | None, Path, str]  # a scratch file (None to delete), a folder, a name in it


def user_path(typed: str | os.PathLike[str]) -> Path:
    """Expand `~` as a shell does: an unknown user's `~name` is an ordinary name."""
    return Path(os.path.expanduser(typed))  # noqa: PTH111 (Path.expanduser raises on that)


def file_hash(path: Path) -> str:
    """The SHA-256 of a file's bytes."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def atomic(path: Path, scratch_folder: Path | None = None) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` once the block has succeeded.

    For fedad's own folders: runs and the cache. Where the user points, call `write_outputs`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with _scratch(scratch_folder or path.parent, path.name) as scratch:
        with _durable(scratch):
            yield scratch
        scratch.replace(path)


@dataclass(frozen=True)
class Outputs:
    """The files that one command writes into one folder, for `write_outputs`.

    Attributes:
        command: Names the hidden record `.fedad-COMMAND.json`, which holds a hash of each file.
        files: Contents by path, relative to `folder`.
        keep_earlier: Keep files that the command wrote here before and does not write now.
        key: Identifies the contents. Files written under this key stay, and are not made again.
        unrecorded: Gives the names of files that the command wrote here before it kept a record.
    """

    folder: Path
    command: str
    files: Mapping[str, Content]
    keep_earlier: bool = False
    key: str | None = None
    unrecorded: Callable[[], list[str]] = list


def write_outputs(*sets: Outputs, threads: int = 1) -> None:
    """Write every file or none, and never replace or delete one that the user wrote or edited.

    Raises:
        ConfigError: A file of the user's is in the way.
        RunError: The disk is full or read-only.
    """
    from filelock import FileLock

    try:
        with ExitStack() as stack:
            for folder in sorted({outputs.folder.resolve() for outputs in sets}):
                folder.mkdir(parents=True, exist_ok=True)
                lock = folder / ".fedad.lock"
                stack.enter_context(FileLock(lock))
                stack.callback(_remove_if_possible, lock)
            for outputs in sets:
                _remove_abandoned(outputs)
            _move_all([move for outputs in sets for move in _stage(outputs, stack, threads)])
    except OSError as error:
        folders = " and ".join(dict.fromkeys(str(outputs.folder) for outputs in sets))
        raise RunError(f"Cannot write to {folders}: {error.strerror or error}.") from None


def _stage(outputs: Outputs, stack: ExitStack, threads: int) -> list[_Move]:
    """Write the new files under scratch names, and return the moves that put them in place."""
    folder, record = outputs.folder, outputs.folder / f".fedad-{outputs.command}.json"
    key, earlier = _read_record(record, outputs)
    unchanged = key is not None and key == outputs.key
    done = {name for name in earlier if unchanged and (folder / name).exists()}
    names = [name for name in outputs.files if name not in done]
    stale = (
        [] if outputs.keep_earlier or unchanged else sorted(earlier.keys() - outputs.files.keys())
    )
    staged = {name: stack.enter_context(_scratch(folder, name)) for name in names}

    def write(name: str) -> list[str]:
        _write(staged[name], outputs.files[name])
        return [file_hash(staged[name])]

    pool = ThreadPoolExecutor(threads)
    stack.callback(pool.shutdown, cancel_futures=True)
    new = dict(zip(names, (pool.map if threads > 1 else map)(write, names), strict=True))
    either = earlier | {name: earlier.get(name, []) + new[name] for name in names}

    def is_ours(name: str) -> bool:
        path = folder / name
        return path.is_file() and not path.is_symlink() and file_hash(path) in either[name]

    if foreign := [name for name in names if os.path.lexists(folder / name) and not is_ours(name)]:
        shown = ", ".join(foreign[:5]) + (", ..." if foreign[5:] else "")
        raise ConfigError(
            f"Will not overwrite {shown} in {folder}: `fedad {outputs.command}` did not write "
            "what is there, or it was edited since. Move it away, or choose another output."
        )

    # The first record accepts old and new files alike, in case the process is killed half way.
    final = {name: hashes for name, hashes in (earlier | new).items() if name not in stale}
    first, last = (stack.enter_context(_scratch(folder, record.name)) for _ in range(2))
    _write(first, json.dumps({"key": None, "files": either}))
    _write(last, json.dumps({"key": outputs.key, "files": final}))
    return [
        (first, folder, record.name),
        *((None, folder, name) for name in stale if is_ours(name)),
        *((staged[name], folder, name) for name in names),
        (last, folder, record.name),
    ]


def _read_record(record: Path, outputs: Outputs) -> tuple[str | None, _Hashes]:
    try:
        content = json.loads(record.read_bytes())
        key, hashes = content["key"], {name: [*own] for name, own in dict(content["files"]).items()}
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        key, hashes = None, {}
    for name in outputs.unrecorded():
        if name not in hashes and (outputs.folder / name).is_file():
            hashes[name] = [file_hash(outputs.folder / name)]
    # A record may come with somebody else's folder, and must not reach outside it.
    inside = [
        name for name in hashes if not (PurePath(name).anchor or ".." in PurePath(name).parts)
    ]
    return key, {name: hashes[name] for name in inside}


def _move_all(moves: list[_Move]) -> None:
    """Put each scratch file in its target's place, and undo every move if one fails."""
    with ExitStack() as backups, ExitStack() as undo:
        for scratch, folder, name in moves:
            target = folder / name
            target.parent.mkdir(parents=True, exist_ok=True)
            if target.exists():
                backup = backups.enter_context(_scratch(folder, name))
                try:
                    backup.hardlink_to(target)  # so that the target never goes missing
                except OSError:  # a file system without links
                    target.replace(backup)
                undo.callback(backup.replace, target)
            else:
                undo.callback(target.unlink, missing_ok=True)
            if scratch:
                scratch.replace(target)
            else:
                target.unlink(missing_ok=True)
        undo.pop_all()
    for folder in sorted(
        {up / sub for new, up, name in moves if not new for sub in PurePath(name).parents[:-1]},
        reverse=True,
    ):
        with suppress(OSError):  # only an empty folder goes
            folder.rmdir()


def _remove_abandoned(outputs: Outputs) -> None:
    """Delete the scratch files of a process that was killed."""
    names = {PurePath(name).name for name in outputs.files}
    for folder in {outputs.folder, *((outputs.folder / name).parent for name in outputs.files)}:
        for leftover in folder.glob(".partial-*-*"):
            _, token, name = leftover.name.split("-", 2)
            if leftover.is_file() and (re.fullmatch("[0-9a-f]+", token) or name in names):
                leftover.unlink()


def _remove_if_possible(path: Path) -> None:
    with suppress(OSError):  # Windows keeps a file that is open
        path.unlink()


def _write(path: Path, content: Content) -> None:
    with _durable(path):
        if isinstance(content, str):
            path.write_bytes(content.encode(errors="backslashreplace"))
        elif isinstance(content, bytes):
            path.write_bytes(content)
        else:
            content(path)


@contextmanager
def _scratch(folder: Path, name: str) -> Iterator[Path]:
    """A free path that ends as `name` does, since writers choose a format by the extension."""
    path = folder / f".partial-{uuid.uuid4().hex[:12]}-{PurePath(name).name[-56:]}"
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


@contextmanager
def _durable(path: Path) -> Iterator[None]:
    """Flush what the block writes to `path`, and give it the mode of any new file in its folder."""
    path.touch()
    mode = path.stat().st_mode
    yield
    if path.stat().st_mode != mode:  # safetensors, for one, leaves 0600
        path.chmod(mode)
    with path.open("rb+") as written:
        os.fsync(written.fileno())
