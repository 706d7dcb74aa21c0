"""What each machine decides for itself, and what a site therefore refuses."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from fedad.config import STAGES, Config, load
from fedad.config.backbone import Stage
from fedad.config.data import Data
from fedad.data.tables import column_key
from fedad.deploy.job import typed_keys
from fedad.errors import ConfigError

# FLARE starts a process per job, which inherits these settings without the server seeing them.
VARIABLE = "FEDAD_DEPLOY_LOCAL"

_MACHINE_KEYS = ("device", "output_dir", "cache_dir")
# These choose the people and their labels, so a job and its sites must mean the same by them.
_STUDY_KEYS = ("people", "visits", "description", "groups", "within_days", "min_age")
_JOB_KEYS = ("features", "categorical", "classes", *_STUDY_KEYS)


class Refusal(ConfigError):
    """The one kind of error whose text a site sends. It quotes settings, never data."""


class Policy(Struct, frozen=True):
    """`cut` is the earliest one that the site accepts. No summary covers fewer than `fewest`."""

    cut: Stage | None = None
    labels: bool = False
    fewest: int = 3

    def __post_init__(self) -> None:
        if self.fewest < 1:
            raise ConfigError("--min-people must be 1 or more")


class Local(Struct, frozen=True):
    data: Data
    device: str
    output_dir: str
    cache_dir: str | None
    policy: Policy

    @classmethod
    def of(cls, config: Config, policy: Policy) -> Self:
        """Paths become absolute, since FLARE works in the kit's folder."""
        data = config.data
        data = replace(data, root=absolute(data.root), table=absolute(data.table))
        output_dir = str(Path(config.output_dir).absolute())
        return cls(data, config.device, output_dir, absolute(config.cache_dir), policy)

    @classmethod
    def typed(cls, overrides: Sequence[str], policy: Policy | None) -> Self:
        """From a site's command line or, without a policy, the server's."""
        own = (*_MACHINE_KEYS, "data") if policy else _MACHINE_KEYS
        if foreign := sorted(key for key in typed_keys(overrides) if key.split(".")[0] not in own):
            raise ConfigError(
                f"{', '.join(foreign)}: this machine sets only {', '.join(own)}. The rest goes "
                "to `fedad deploy submit`"
            )
        if policy and "data" not in typed_keys(overrides):
            raise ConfigError("name the site's data, as in data=table data.table=FILE")
        return cls.of(load(overrides), policy or Policy())

    @classmethod
    def inherited(cls) -> Self:
        return msgspec.json.decode(os.environ[VARIABLE], type=cls)

    def place(self, config: Config) -> Config:
        return replace(config, **{key: getattr(self, key) for key in _MACHINE_KEYS})

    def accept(self, job: Config) -> Config:
        """The job as this site runs it. A job never chooses the files or columns that are read."""
        if objections := [*self._policy_objections(job), *self._data_objections(job.data)]:
            raise Refusal("; ".join(objections))
        data = replace(
            self.data,
            features=job.data.features if job.backbone.reads_table else (),
            categorical=job.data.categorical if job.backbone.reads_table else (),
            classes=job.data.classes or self.data.classes,
        )
        return replace(self.place(job), data=data)

    def _policy_objections(self, job: Config) -> Iterator[str]:
        cut = self.policy.cut
        if job.split != "none":
            if cut is None or STAGES.index(job.split) < STAGES.index(cut):
                yield f"split={job.split} needs the site's --allow-cut {job.split}"
            if not job.u_shaped and not self.policy.labels:
                yield "u_shaped=false needs the site's --allow-labels"
        if job.backbone.reads_table:
            offered = set(map(column_key, self.data.features))
            coded = [set(map(column_key, data.categorical)) for data in (self.data, job.data)]
            for name in job.data.features:
                if column_key(name) not in offered:
                    yield f"the site's data.features does not offer {name}"
                elif column_key(name) in coded[0] ^ coded[1]:
                    yield f"only one of the site and the job lists {name} in data.categorical"

    def _data_objections(self, wanted: Data) -> Iterator[str]:
        own = self.data
        if (own.name == "demo") != (wanted.name == "demo"):
            yield f"the site has data={own.name}, and the job data={wanted.name}"
            return
        for key in _STUDY_KEYS:
            values = getattr(own, key), getattr(wanted, key)
            if values[0] != values[1] and (own.name == wanted.name or None not in values):
                yield f"the site and the job differ in data.{key}"
        offered = set(map(str.casefold, own.class_names))
        for name in wanted.class_names:
            if offered and name.casefold() not in offered:
                yield f"the site's data.classes does not offer {name}"


def unshared(overrides: Sequence[str]) -> list[str]:
    """The keys typed for a job that have no effect on its machines."""
    own = {f"data.{key}" for key in Data.__struct_fields__ if key not in _JOB_KEYS}
    return sorted(k for k in typed_keys(overrides) if k.startswith((*own, "device", "cache_dir")))


def absolute(path: str | None) -> str | None:
    return path and str(Path(path).absolute())
