"""A consortium grows, and everybody keeps their keys."""

import json
import shutil
import stat

import pytest

from fedad.cli import main
from fedad.deploy.kit import Kit
from fedad.deploy.machine import Consent
from fedad.errors import RunError

pytest.importorskip("nvflare")


def deploy(*words):
    return main(["deploy", *map(str, words)])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def kits(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDAD_ROOT_PASSPHRASE", "a long phrase")
    assert deploy("provision", tmp_path / "kits", "--server=localhost", "--sites=north,south") == 0
    return tmp_path / "kits"


def test_a_new_site_is_masked_with_the_old_ones_once_they_accept_it(
    kits, consortium, hospitals, tmp_path, assert_same_run, capsys
):
    # The organiser has handed the kits out, and north's is as release 0.1.0 wrote it.
    owned = tmp_path / "owners"
    owned.mkdir()
    for name in ("server", "admin", "north", "south"):
        shutil.move(kits / name, owned)
    card = json.loads((owned / "north/fedad.json").read_text())
    del card["joined_alone"]
    (owned / "north/fedad.json").write_text(json.dumps(card))
    before = contents(owned)
    assert deploy("add-site", kits, "--sites=east") == 0
    assert {path.name for path in kits.iterdir()} == {"east", "root-key.json"}
    assert deploy("site", kits / "east", "data=demo") == 2
    assert "To accept that, add --sum-with east,north,south" in capsys.readouterr().err

    def run():
        folders = {"east": kits, "north": owned, "south": owned}
        consortium.kits = {name: Kit.open(at / name, "site") for name, at in folders.items()}
        consortium.consents = {
            name: Consent(sum_with=frozenset(kit.card.sites))
            for name, kit in consortium.kits.items()
        }
        consortium.sites = tuple(folders)
        return consortium.run("backbone=mlp", "backbone.networks=[]")

    assert deploy("add-site", owned / "north", "--sites=east") == 0
    with pytest.raises(RunError, match=r"south: .*exactly north, south.*add-site"):
        run()
    assert deploy("add-site", owned / "south", "--sites=east") == 0
    grown = run()
    assert grown.result["masked"]
    settings = ("backbone=mlp", "backbone.networks=[]", "split=none")
    assert_same_run(grown, hospitals.simulate(tmp_path / "sim", *settings, table="three.csv"))
    changed = {path for path, content in contents(owned).items() if content != before[path]}
    assert changed == {owned / "north/fedad.json", owned / "south/fedad.json"}


def test_the_root_key_is_private_and_needs_its_passphrase(kits, monkeypatch, capsys):
    root = kits / "root-key.json"
    assert stat.S_IMODE(root.stat().st_mode) == 0o600
    assert "BEGIN ENCRYPTED PRIVATE KEY" in root.read_text()
    holders = {path.name for path, content in contents(kits).items() if b"PRIVATE KEY" in content}
    assert holders == {"root-key.json", "server.key", "client.key"}
    for phrase in ("", "another"):
        monkeypatch.setenv("FEDAD_ROOT_PASSPHRASE", phrase)
        assert deploy("add-site", kits, "--sites=east") == 2
        assert "check FEDAD_ROOT_PASSPHRASE" in capsys.readouterr().err
    monkeypatch.setenv("FEDAD_ROOT_PASSPHRASE", "a long phrase")
    assert deploy("add-site", kits, "--sites=east,west") == 0
    assert not Kit.open(kits / "west").card.joined_alone
    assert stat.S_IMODE(root.stat().st_mode) == 0o600
    shutil.rmtree(kits / "east")
    assert deploy("add-site", kits, "--sites=east") == 2
