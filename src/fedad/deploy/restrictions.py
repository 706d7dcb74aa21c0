"""Turning off all that FLARE allows by default and fedad does not need."""

import json
from pathlib import Path
from typing import Any

from fedad.deploy import package
from fedad.files import Outputs, write_outputs

# No shell commands, no code in jobs, and at a site no look at its logs or its machine.
_SITE_RIGHTS = ("submit_job", "manage_job")
_SERVER_RIGHTS = (*_SITE_RIGHTS, "view", "download_job", "app_command")


def restrict(kit: Path, server: bool) -> None:
    """Write the kit's local settings from FLARE's defaults. Each machine does so as it starts."""
    local = kit / "local"

    def default(name: str) -> dict[str, Any]:
        return json.loads((local / f"{name}.default").read_text())

    resources = default("resources.json")
    resources["class_allow_list"] = package.SERVER_CLASSES if server else package.SITE_CLASSES
    # By default a site streams its error log to the server.
    resources["allow_log_streaming"] = False
    parts = {part["id"]: part for part in resources["components"]}
    del parts["log_receiver" if server else "site_log_streamer"]
    resources["components"] = list(parts.values())
    if server:  # by default these lie in /tmp, open to the machine's other users
        parts["job_manager"]["args"]["uri_root"] = str(kit / "store/jobs")
        snapshots = resources["snapshot_persistor"]["args"]["storage"]["args"]
        snapshots["root_dir"] = str(kit / "store/snapshots")

    # FLARE logs several lines per batch. Its warnings go to log.txt, and fedad has the terminal.
    logs = default("log_config.json")
    logs["handlers"] = {"logFileHandler": logs["handlers"]["logFileHandler"]}
    logs["loggers"] = {"root": {"level": "WARNING", "handlers": ["logFileHandler"]}}

    rights = dict.fromkeys(_SERVER_RIGHTS if server else _SITE_RIGHTS, "any")
    files = {
        "resources.json": resources,
        "log_config.json": logs,
        "authorization.json": {"format_version": "1.0", "permissions": {"lead": rights}},
    }

    def from_release_0_1() -> list[str]:
        stored = local / "resources.json"
        return (
            list(files) if stored.exists() and "fedad.deploy.engine" in stored.read_text() else []
        )

    texts = {name: json.dumps(content, indent=2) for name, content in files.items()}
    write_outputs(Outputs(local, "deploy", texts, unrecorded=from_release_0_1))
