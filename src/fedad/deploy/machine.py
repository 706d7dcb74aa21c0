"""What each machine decides for itself, and what a site therefore refuses."""

import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, Self

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from fedad.config import STAGES, Config, load, typed_keys
from fedad.config.backbone import Stage
from fedad.config.data import Data, Task
from fedad.data.feature_columns import is_pattern, matches
from fedad.deploy.job import DeployedJob, Refusal
from fedad.deploy.ledger import Ledger
from fedad.errors import ConfigError

# FLARE starts a process per job, which inherits these settings without the server seeing them.
VARIABLE = "FEDAD_DEPLOY_MACHINE"

_MACHINE_KEYS = ("device", "output_dir", "cache_dir")
_SITE_KEYS = ("data", "task", "roles_from")
# These choose the people and their labels, so a job and its sites must mean the same by them.
_STUDY_KEYS = ("people", "visits", "description", "groups", "within_days", "min_age")
_ROW_KEYS = ("where", "relabel")
_JOB_KEYS = ("features", "categorical", "classes", "columns.role", *_ROW_KEYS, *_STUDY_KEYS)

Matching = Literal["count", "name", "images", "off"]


class Consent(Struct, frozen=True):
    """What a machine's operator agrees to. A server has only `modules`.

    Attributes:
        modules: The user's modules that a job may import.
        sum_with: The exact set of sites whose sum the site is part of. None is its kit's set.
        unmasked: Whether the server may learn the site's own update and counts.
        cut: The earliest stage whose activations may be sent.
        labels: Whether each scan's label may be sent across a cut.
        min_people: The fewest people that a summary may cover.
        matching: What another site may learn of the people they share: how many, also who, only
            how many images, or nothing.
        gradients_to: The imaging centre that this clinic may send gradients, and so its labels.
        outputs_to: The clinic that this imaging centre may send the image branch's outputs.
        budget: The epsilon that all jobs together may cost. With one, only private jobs run.
        budget_delta: The same for delta.
        ledger: The file that records their cost. None is one in the site's `output_dir`.
    """

    modules: tuple[str, ...] = ()
    sum_with: frozenset[str] | None = None
    unmasked: bool = False
    cut: Stage | None = None
    labels: bool = False
    min_people: int = 3
    matching: Matching = "count"
    gradients_to: str | None = None
    outputs_to: str | None = None
    budget: float | None = None
    budget_delta: float = 1e-4
    ledger: str | None = None

    def __post_init__(self) -> None:
        if self.min_people < 1:
            raise ConfigError("--min-people must be 1 or more")
        if self.budget is not None and not 0 < self.budget < math.inf:
            raise ConfigError("--budget must be a positive number")
        if not 0 < self.budget_delta < 1:
            raise ConfigError("--budget-delta must be between 0 and 1")


class MachineSettings(Struct, frozen=True):
    """Relative paths, and the user's modules, are found from `working_dir`."""

    data: Data
    task: Task
    device: str
    output_dir: str
    cache_dir: str | None
    roles_from: str | None
    consent: Consent
    working_dir: str = field(default_factory=os.getcwd)

    @classmethod
    def of(cls, config: Config, consent: Consent) -> Self:
        own = {key: getattr(config, key) for key in (*_MACHINE_KEYS, *_SITE_KEYS)}
        own["output_dir"] = str(Path(config.output_dir).absolute())
        return cls(**own, consent=consent)

    @classmethod
    def typed(cls, overrides: Sequence[str], consent: Consent, *, site: bool) -> Self:
        """From the command line of a site or of the server."""
        own = (*_MACHINE_KEYS, *_SITE_KEYS) if site else _MACHINE_KEYS
        if foreign := sorted(key for key in typed_keys(overrides) if key.split(".")[0] not in own):
            raise ConfigError(
                f"{', '.join(foreign)}: this machine sets only {', '.join(own)}. The rest goes "
                "to `fedad deploy submit`"
            )
        if site and typed_keys(overrides).isdisjoint({"data", "data._target_"}):
            raise ConfigError("name the site's data, as in data=table data.table=FILE")
        return cls.of(load(overrides), consent)

    @classmethod
    def inherit(cls) -> Self:
        """In a job's process: read the settings, and go back from the kit to `working_dir`."""
        settings = msgspec.json.decode(os.environ[VARIABLE], type=cls)
        os.chdir(settings.working_dir)
        return settings

    @property
    def ledger(self) -> Ledger:
        consent = self.consent
        path = consent.ledger or Path(self.output_dir) / "privacy-ledger.json"
        return Ledger(Path(path), consent.budget, consent.budget_delta)

    def place(self, config: Config) -> Config:
        """`config` with this machine's device and folders."""
        return replace(config, **{key: getattr(self, key) for key in _MACHINE_KEYS})

    def accept(self, job: DeployedJob, site: str, consortium: Sequence[str]) -> Config:
        """The job as `site` runs it. A job never chooses the files or columns that are read."""
        job.require_known_code(self.consent.modules)
        config = job.config
        objections, images_only = [*self._vertical_objections(job, site)], site == job.imaging
        if not images_only:
            objections += [
                *self._masking_objections(
                    job, site, self.consent.sum_with or frozenset(consortium)
                ),
                *self._cut_objections(config),
                *self._feature_objections(config),
                *self._data_objections(config.data),
            ]
            if config.task != self.task:
                objections.append(f"the site has task={self.task}, and the job task={config.task}")
        if self.consent.budget is not None and config.privacy.epsilon is None:
            objections.append("the site has a privacy budget, so a job needs privacy.epsilon")
        if objections:
            raise Refusal("; ".join(objections))
        reads_table = config.backbone.reads_table and not (self._lacks_table(config) or images_only)
        try:
            columns = self.data.columns
            columns = (
                columns.for_model(config.data.columns) if config.backbone.networks else columns
            )
        except ConfigError as error:
            raise Refusal(f"the site's {error}") from None
        data = replace(
            self.data,
            columns=columns,
            features=config.data.features if reads_table else (),
            categorical=config.data.categorical if reads_table else (),
            classes=self.data.classes if images_only else config.data.classes or self.data.classes,
        )
        return replace(self.place(config), data=data, roles_from=self.roles_from)

    def _masking_objections(
        self, job: DeployedJob, site: str, own_set: frozenset[str]
    ) -> Iterator[str]:
        """Training is repeatable, so sums with and without a site differ by just its update."""
        if self.consent.unmasked:
            return
        needs = [*job.unmasked]
        if job.config.test_site == site:
            needs.append(f"test_site={site}")
        elif job.masked and len(job.trainers) == 1:
            needs.append("a single training site")
        if needs:
            yield (
                f"with {' and '.join(needs)} the server learns this site's own values, which "
                "needs the site's --allow-unmasked"
            )
        elif set(job.sites) != own_set:
            yield (
                f"it is summed with exactly {', '.join(sorted(own_set))}. Another set needs the "
                f"site's --sum-with {','.join(job.sites)}, or `fedad deploy add-site` for a new one"
            )

    def _vertical_objections(self, job: DeployedJob, site: str) -> Iterator[str]:
        if (job.config.setting == "vertical") != bool(job.imaging):
            yield "a job names an imaging centre if, and only if, it has setting=vertical"
        elif site == job.imaging:
            if job.sites != (self.consent.outputs_to,):
                yield f"setting=vertical needs the site's --allow-outputs-to {job.sites[0]}"
        elif job.imaging:
            if job.imaging != self.consent.gradients_to:
                yield (
                    f"with setting=vertical, {job.imaging} can work out the training labels from "
                    f"the gradients, which needs the site's --allow-gradients-to {job.imaging}"
                )
            if job.config.oversample:
                yield f"oversample=true would show {job.imaging} who has a rare label"

    def _cut_objections(self, job: Config) -> Iterator[str]:
        cut = self.consent.cut
        if job.split != "none":
            if cut is None or STAGES.index(job.split) < STAGES.index(cut):
                yield f"split={job.split} needs the site's --allow-cut {job.split}"
            if not job.u_shaped and not self.consent.labels:
                yield "u_shaped=false needs the site's --allow-labels"

    def _lacks_table(self, job: Config) -> bool:
        """A site that offers no feature takes part with its images alone, unless privately."""
        return not self.data.features and bool(job.backbone.networks) and not job.privacy.epsilon

    def _feature_objections(self, job: Config) -> Iterator[str]:
        reads_table = job.backbone.reads_table and not self._lacks_table(job)
        for name in job.data.features if reads_table else ():
            if not _covered(name, self.data.features):
                yield f"the site's data.features does not offer {name}"
            elif _covered(name, self.data.categorical) != _covered(name, job.data.categorical):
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
        # A site may set these alone, but a job's would otherwise be stored and never applied.
        if wanted.columns.role and not own.columns.role:
            yield "the job has data.columns.role, so the site must name its own column there"
        for key in _ROW_KEYS:
            if not set(getattr(wanted, key)) <= set(getattr(own, key)):
                yield f"the site's data.{key} lacks some of the job's"
        offered = set(map(str.casefold, own.class_names))
        for name in wanted.class_names:
            if offered and name.casefold() not in offered:
                yield f"the site's data.classes does not offer {name}"


def _covered(name: str, listed: Sequence[str]) -> bool:
    """A job's pattern could reach further than the site's, so it must be the very same."""
    return name in listed if is_pattern(name) else any(matches(one, name) for one in listed)


def unshared(overrides: Sequence[str]) -> list[str]:
    """The keys typed for a job that have no effect on its machines."""
    shared = tuple(f"data.{key}" for key in (*_JOB_KEYS, "columns.image"))
    typed = typed_keys(overrides)
    own = (key for key in typed if key.startswith(("data.", "device", "cache_dir")))
    return sorted(key for key in own if not key.startswith(shared))
