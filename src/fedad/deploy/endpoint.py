"""A site's end of a job: the one place where messages arrive, and where answers leave, masked."""

import hashlib
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import msgspec
import torch

from fedad.console import say
from fedad.deploy import messages as m
from fedad.deploy.job import Refusal
from fedad.deploy.kit import Kit, certified_name
from fedad.deploy.machine import MachineSettings
from fedad.deploy.masking import Masker, MaskingError, layout_of
from fedad.deploy.peers import Peers
from fedad.deploy.private_job import PrivateSiteJob
from fedad.deploy.site_job import SiteJob
from fedad.deploy.vertical import ClinicJob, ImagingJob
from fedad.errors import FedadError
from fedad.training.requests import Train
from fedad.training.site import Diverged


class SiteEndpoint:
    """`server` reaches the server's half, if the job has a cut."""

    def __init__(self, kit: Kit, machine: MachineSettings, server: m.Channel) -> None:
        self.kit, self.name, self.machine, self.server = kit, kit.card.name, machine, server
        self.work: SiteJob | ImagingJob | None = None
        self.masker: Masker | None = None  # unless the site is the job's only one
        # Calls arrive on many threads, and torch keeps its device and its thread pool per thread.
        self._worker = ThreadPoolExecutor(1)

    def answer(self, frame: bytes) -> bytes:
        return self._worker.submit(self._answer, frame).result()

    def _answer(self, frame: bytes) -> bytes:
        """Errors name rows, people and paths, so their text goes to the site's terminal only."""
        try:
            return m.encode(*self._handle(frame))
        except Refusal as refusal:
            detail = reason = f"it refuses the job: {refusal}".removesuffix(".")
        except (MaskingError, Diverged) as error:
            detail = reason = str(error).removesuffix(".")
        except m.PeerError as error:
            detail, reason = str(error), "it had no usable message from the server"
        except FedadError as error:
            detail, reason = str(error), "its data or settings are at fault; its terminal says why"
        except Exception as error:
            detail = traceback.format_exc()
            reason = f"it failed with {type(error).__name__}; its terminal has the details"
        say(f"Site {self.name}: {detail}")
        return m.encode(m.Failure(reason))

    def _handle(self, frame: bytes) -> m.Message:
        work = self.work
        call, tensors = m.decode(frame, m.Call, work.hardware.device if work else m.CPU)
        request = call.request
        if isinstance(request, m.Join) and work is None:
            return self._join(request), {}
        if isinstance(request, m.Join) or work is None:
            raise Refusal("a job begins with one Join")
        if isinstance(request, m.Save):
            return work.save(request, tensors), {}
        if self.masker and isinstance(request, m.ShareKeys):
            self.masker.agree({certified_name(site): key for site, key in request.keys.items()})
            return m.Plain(), {}
        if isinstance(request, m.Relayed):
            answer = partial(self._answer_peer, work, request.sender)
            return m.Plain(), self.peers.serve(request.sender, tensors, answer)
        if self.masker is None or not work.job.masked:
            return m.Plain(), work.answer(request, tensors)

        if isinstance(request, Train) and request.seeds.keys() != set(work.job.trainers):
            raise Refusal("a masked round must include every training site")
        zeros = {
            name: torch.zeros(shape, dtype=getattr(torch, dtype))
            for name, (dtype, shape) in call.layout.items()
        }
        sums = zeros | work.answer(request, tensors)
        question = hashlib.sha256(msgspec.json.encode(request))
        question.update(memoryview(frame)[frame.index(b"\n") :])
        words = self.masker.mask(call.number, question.digest(), sums)
        return m.Masked(layout_of(sums)), {"words": words}

    def _answer_peer(self, work: SiteJob | ImagingJob, site: str, frame: bytes) -> bytes:
        return m.encode(
            *work.answer_peer(site, *m.decode(frame, m.PeerRequest, work.hardware.device))
        )

    def _join(self, request: m.Join) -> m.Offer:
        job = request.job
        job.config.check()
        config = self.machine.accept(job, self.name, self.kit.card.sites)
        if job.masked or len(job.members) > 1:
            sites = frozenset(map(certified_name, job.members))
            terms = msgspec.json.encode(job)
            self.masker = Masker(certified_name(self.name), sites, self.kit.identity(), terms)
        say(" ".join([f"Site {self.name} joins a job.", *job.disclosures()]))
        kind: type[SiteJob | ImagingJob] = SiteJob
        if config.privacy.epsilon:
            kind = PrivateSiteJob
        elif job.imaging:
            kind = ImagingJob if self.name == job.imaging else ClinicJob
        self.peers = Peers(self.name, self.masker, self.server)
        self.work = kind(self.name, job, config, self.machine, self.server, self.peers)
        hardware, key = self.work.hardware, self.masker and self.masker.signed_key
        minimum = self.machine.consent.min_people
        return m.Offer(hardware.precision, hardware.name, minimum, key)  # type: ignore[arg-type]
