"""The server's calls to a site, with stand-ins for FLARE's proxy and its signal."""

from unittest.mock import Mock, PropertyMock

import pytest

from fedad.deploy.messages import PeerError
from fedad.errors import RunError

pytest.importorskip("nvflare")

from nvflare.collab import CollabCallError

from fedad.deploy import flare_apps


def call_a_failing_site(**signal):
    app, site = flare_apps.ServerApp(), Mock()
    app._abort = Mock()
    type(app._abort).triggered = PropertyMock(**signal)
    site.name = "site-south"
    site().answer.side_effect = CollabCallError("site-south", "answer", "shutting down")
    app._call(site, 60, b"")


def test_a_site_that_is_stopped_before_the_server_is_not_lost():
    with pytest.raises(RunError, match="FLARE stopped the job"):
        call_a_failing_site(side_effect=[False, False, True, True])


def test_otherwise_a_site_that_cannot_be_reached_is_lost(monkeypatch):
    monkeypatch.setattr(flare_apps, "_SECONDS_TO_STOP", 0)
    with pytest.raises(PeerError, match="cannot be reached"):
        call_a_failing_site(return_value=False)
