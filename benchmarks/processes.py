"""Calling a function in a fresh process, so that no contender inherits another's memory."""

import os
import resource
import subprocess
import sys
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory
from typing import Any, get_type_hints

import msgspec

from benchmarks.records import Outcome

_LOOPBACK_ONLY = ["--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
_SILENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray's loopback mode, on Linux too
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
}


def call(function: str, returns: Any, *, sealed: bool = False, **arguments: Any) -> Any:
    """Call `module:function`. A `sealed` process can reach nothing but its own loopback."""
    with TemporaryDirectory() as scratch:
        message = Path(scratch, "message.json")
        message.write_bytes(msgspec.json.encode(arguments))
        command = [sys.executable, "-m", "benchmarks.processes", function, str(message)]
        environment = dict(os.environ)
        if sealed:
            # Without this file Ray asks cloud metadata addresses where it runs.
            Path(scratch, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
            environment |= _SILENT | {"HOME": scratch, "RAY_TMPDIR": scratch}
            privilege = ["--map-root-user"] if os.geteuid() else []
            command = ["unshare", *privilege, *_LOOPBACK_ONLY, *command]
        log = Path(scratch, "log")
        with log.open("w") as file:
            root = Path(__file__).parents[1]
            done = subprocess.run(command, cwd=root, env=environment, stdout=file, stderr=file)
        if done.returncode:
            sys.exit(f"{log.read_text()[-4000:]}\n{function} ended with status {done.returncode}.")
        return msgspec.json.decode(message.read_bytes(), type=returns)


def _serve(name: str, message: Path) -> None:
    function = resolve_name(name)
    types = get_type_hints(function)
    arguments = msgspec.json.decode(message.read_bytes())
    result = function(**{k: msgspec.convert(value, types[k]) for k, value in arguments.items()})
    if isinstance(result, Outcome):
        import torch

        own = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        result.memory = max(result.memory, own)
        result.gpu_memory = torch.cuda.max_memory_reserved()
    message.write_bytes(msgspec.json.encode(result))


if __name__ == "__main__":
    _serve(sys.argv[1], Path(sys.argv[2]))
