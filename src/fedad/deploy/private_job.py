"""A site's part in a job with `privacy.epsilon`: it sends noisy sums and what is public."""

import hmac
import json
import secrets
from pathlib import Path

from fedad.console import say
from fedad.data.holdout import ROLES
from fedad.deploy import messages as m
from fedad.deploy import name_union, site_data
from fedad.deploy.job import Refusal
from fedad.deploy.ledger import Entry, OverBudget
from fedad.deploy.site_job import SiteJob
from fedad.files import atomic
from fedad.models.tensors import Tensors
from fedad.privacy.journal import Spent
from fedad.privacy.site import column_kinds
from fedad.training import requests
from fedad.training.sums import Sums


class PrivateSiteJob(SiteJob):
    """Nothing that it refuses or withholds depends on how many people it has, or on who."""

    def answer(self, request: requests.Request, tensors: Tensors) -> Sums:
        try:
            match request:
                case m.ListNames():
                    return name_union.tabulate(self._public(request.topic), request.shape)
                case m.Load() | m.Open() | m.Close() | requests.Build():
                    return super().answer(request, tensors)
                case m.Score():
                    raise Refusal("a private job gets no exact scores")
                case requests.Describe():
                    self.machine.ledger.charge(self._entry)
                    spent = "epsilon {:g} and delta {:g}".format(*self.machine.ledger.spent())
                    say(f"Site {self.name} has spent {spent} in all: {self.machine.ledger.path}")
            answer = self.site.answer(request, tensors)  # type: ignore[arg-type]
        except (OverBudget, Spent) as error:
            raise Refusal(str(error)) from None
        # Closing or reopening the run, here or in another job, empties its journal.
        if not self._ticket.exists() or self._ticket.read_text() != self._entry.ticket:
            raise Refusal("the run was closed, and its privacy budget is spent")
        return answer

    def save(self, request: m.Save, beyond_cut: Tensors) -> m.Saved:
        """Crafted weights could make scoring fail on one person, so the server is not told."""
        try:
            super().save(request, beyond_cut)
        except Exception as error:
            say(f"Site {self.name} could not keep its predictions and scores: {error}")
        return m.Saved()

    def _public(self, topic: m.Topic) -> list[str]:
        if topic != "labels":
            return self.names[topic]
        if not self.machine.data.classes:
            raise Refusal(
                "the labels that occur at a site are private, so the job or every site must list "
                "them, as in 'data.classes=[CN,AD]'"
            )
        return list(self.machine.data.class_names)

    def _load(self, request: m.Load) -> Sums:
        if request.precision != "fp32":
            raise Refusal("a private job needs precision=fp32")
        self._read(request)
        dataset, self.withheld = self.dataset, set()
        self.rows = {role: dataset.cohort.indices(role) for role in ROLES}
        self.training = dataset.cohort.rows.iloc[self.rows["train"]]
        self.names["notes"] = [json.dumps([n.text, n.important]) for n in self._own_settings()]
        kinds = column_kinds(dataset.manifest.features) if self.config.backbone.reads_table else {}
        self.names["categories"] = [
            json.dumps([name, detail], ensure_ascii=False)
            for position, (name, levels) in enumerate(kinds.items())
            for detail in (position, *levels)
        ]
        # A plain hash would confirm a guess at the rows. This one only shows when they change.
        secret = _random_token(Path(self.config.output_dir) / ".hash-key").encode()
        hashes = {"rows": site_data.rows_digest(dataset), "key": dataset.key}
        hashes["test_id"] = hashes["key"]
        self.names["hashes"] = [
            f"{kind} {hmac.digest(secret, f'{self.name} {value}'.encode(), 'sha256').hex()}"
            for kind, value in hashes.items()
        ]
        return {}

    def _open(self, request: m.Open) -> None:
        self._ticket = self._folder(request.run) / "checkpoints" / "ticket"
        super()._open(request)
        if request.continues:  # both runs could go on from here, so both pay
            self._ticket.unlink(missing_ok=True)
        privacy = self.config.privacy
        assert privacy.epsilon is not None
        ticket = _random_token(self._ticket)
        self._entry = Entry(request.run, ticket, privacy.epsilon, privacy.delta)
        self.machine.ledger.check(self._entry)  # before any other site has paid


def _random_token(path: Path) -> str:
    """The random text in a file, which is made on first use."""
    if not path.exists():
        with atomic(path) as scratch:
            scratch.chmod(0o600)
            scratch.write_text(secrets.token_hex(32))
    return path.read_text()
