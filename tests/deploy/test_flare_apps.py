"""Calls that fail, with stand-ins for FLARE's proxy, its signal and its session."""

from functools import partial
from unittest.mock import Mock, PropertyMock

import pytest

from fedad.deploy.messages import PeerError
from fedad.deploy.transport import Caller
from fedad.errors import RunError

pytest.importorskip("nvflare")

from nvflare.collab import CollabCallError
from nvflare.fuel.flare_api.api_spec import NoConnection

from fedad.deploy import flare_apps, submit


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


@pytest.mark.parametrize(("stopped", "timeout"), [(False, 60), (True, 60), (False, -1)])
def test_submit_waits_out_the_network_but_not_a_stopped_server(monkeypatch, stopped, timeout):
    monkeypatch.setattr(submit, "_POLL_SECONDS", 0)
    kit = Mock(server_has_stopped=lambda: stopped)
    command = Mock(side_effect=[NoConnection(), NoConnection(), "running"])
    if stopped or timeout < 0:
        with pytest.raises(NoConnection):
            submit._retrying(kit, timeout, command)
    else:
        assert submit._retrying(kit, timeout, command) == "running"
