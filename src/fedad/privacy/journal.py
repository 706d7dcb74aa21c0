"""What a site has released in one run, so that a resumed run does not spend twice."""

from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from fedad.errors import RunError
from fedad.models import tensors
from fedad.models.tensors import Tensors


class Spent(RunError):
    """Its message says nothing of the data, so a deployed site may send it to the server."""


class Journal:
    """Each step of the plan is answered once, and is on disk before the answer leaves.

    The identical request gets the stored answer again, which tells the server nothing new. Only
    noisy values are stored, so the folder holds no secret.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._forgotten: set[tuple[str, int]] = set()

    def once(self, name: str, step: int, request: str, answer: Callable[[], Tensors]) -> Tensors:
        """The answer to a release's `step`. `request` is a hash of all that was asked."""
        path = self._path(name, step)
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / ".lock"):
            if not path.exists():
                fresh = answer()
                tensors.write(path, fresh, {"request": request})
                return fresh
        stored, details = tensors.read(path)
        if details["request"] != request:
            raise Spent(
                f"The privacy budget for {name}, step {step + 1}, is spent, and its answer cannot "
                "be repeated for this request. Delete the run's folders to start again, which "
                "spends the whole budget a second time."
            )
        return stored

    def forget(self, name: str, steps: int) -> None:
        """Free the space of the first `steps` answers. They stay spent."""
        for step in range(steps):
            if (name, step) not in self._forgotten and self._path(name, step).exists():
                tensors.write(self._path(name, step), {}, {"request": None})
                self._forgotten.add((name, step))

    def _path(self, name: str, step: int) -> Path:
        return self.folder / f"{name}-{step:09}.safetensors"
