"""A run's history as TensorBoard scalars."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any


class Events:
    """One event file, begun afresh on resume so that no round appears twice."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "events.out.tfevents.fedad"
        self._written: set[tuple[str | None, int]] = set()

    def update(self, rows: Sequence[Mapping[str, Any]]) -> None:
        # TensorBoard's higher-level writers start threads and load TensorFlow where it exists.
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._path.parent.mkdir(exist_ok=True)
        with self._path.open("ab" if self._written else "wb") as file:
            for row in rows:
                client, step = row.get("client"), row["round"]
                if (client, step) in self._written:
                    continue
                event = Event(wall_time=time.time(), step=step)
                for name, value in row.items():
                    if isinstance(value, int | float) and name != "round":
                        tag = name if client is None else f"{name}/{client}"
                        event.summary.value.add(tag=tag, simple_value=value)
                RecordWriter(file).write(event.SerializeToString())
                self._written.add((client, step))
