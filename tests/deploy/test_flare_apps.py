"""The server's calls to a site, with stand-ins for FLARE's proxy and its signal."""

from functools import partial
from unittest.mock import Mock, PropertyMock

import pytest

from fedad.deploy.messages import PeerError
from fedad.deploy.transport import Caller
from fedad.errors import RunError

pytest.importorskip("nvflare")

from nvflare.collab import CollabCallError

from fedad.deploy import flare_apps


def call_a_failing_site(timeout, **signal):
    app, site, abort = flare_apps.ServerApp(), Mock(), Mock()
    type(abort).triggered = PropertyMock(**signal)
    site().reply.side_effect = CollabCallError("site-south", "reply", "shutting down")
    app._callers["south"] = Caller(partial(flare_apps._send, site, abort), timeout)
    app._call("south", b"")


def test_a_site_that_is_stopped_before_the_server_is_not_lost(monkeypatch):
    monkeypatch.setattr("fedad.deploy.transport._PAUSE", 0)
    with pytest.raises(RunError, match="FLARE stopped the job, while south did not answer"):
        call_a_failing_site(60, side_effect=[False, False, True])


def test_otherwise_a_site_that_cannot_be_reached_is_lost():
    with pytest.raises(PeerError, match=r"silent for .*shutting down"):
        call_a_failing_site(0.01, return_value=False)
