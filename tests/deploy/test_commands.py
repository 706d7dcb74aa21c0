"""Jobs, kits and mistakes on the command line. Nothing here opens a connection."""

import json
import stat

import pytest

from fedad.cli import main
from fedad.deploy import package
from fedad.deploy.job import DeployedJob, configure
from fedad.deploy.kit import Kit
from fedad.deploy.machine import Consent, MachineSettings, unshared
from fedad.errors import ConfigError

pytest.importorskip("nvflare")


@pytest.fixture(scope="module")
def kits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("consortium") / "my kits"
    assert main(["deploy", "provision", str(folder), "--server=localhost", "--sites=a, b"]) == 0
    return folder


@pytest.mark.parametrize(
    ("typed", "split", "u_shaped"),
    [
        ("", "none", False),
        ("split=none", "none", False),
        ("split=stage2", "stage2", True),
        ("split=stage3 u_shaped=false", "stage3", False),
        ("experiment=cut", "none", False),
        ("experiment=cut split=stem", "stem", True),
    ],
)
def test_only_the_command_line_gives_more_away(tmp_path, typed, split, u_shaped):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/cut.yaml").write_text("# @package _global_\nsplit: stem\n")
    config = configure([*typed.split(), f"--config-dir={tmp_path}"])
    assert (config.split, config.u_shaped, config.partition.name) == (split, u_shaped, "site")


def test_a_job_holds_no_code_and_no_place(tmp_path):
    typed = ["data=table", "data.table=/secret/a.csv", "output_dir=secret", "cache_dir=secret"]
    folder = package.write(DeployedJob.of(configure(typed), ["b", "a"], None, 60), tmp_path)
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert {path.suffix for path in files} == {".json"}
    assert not any("secret" in path.read_text() for path in files)


def test_a_job_says_which_of_its_keys_the_machines_keep_to_themselves():
    own = ["data.columns.label=dx", "data.pattern=(.)", "data.site_by=phase", "device=cpu"]
    shared = ["data=adni", "data.features=[age]", "data.visits=baseline", "output_dir=here"]
    assert unshared([*shared, *own]) == [word.partition("=")[0] for word in own]


def test_a_trial_refuses_bad_data_before_it_starts(hospitals, tmp_path, capsys):
    (tmp_path / "broken.png").write_text("no picture")
    rows = (hospitals.root / "pooled.csv").read_text()
    (tmp_path / "a.csv").write_text(f"{rows}{tmp_path / 'broken.png'},new,CN,70,F,south\n")
    data = [f"data.table={tmp_path / 'a.csv'}", f"data.root={hospitals.root}"]
    assert main(["deploy", "trial", *hospitals.small, *data]) == 2
    assert "broken.png" in capsys.readouterr().err


def test_each_kit_has_only_its_own_key(kits):
    folders = [path for path in kits.iterdir() if path.name != "root-key.json"]
    keys = {kit.name: [key.read_text() for key in kit.rglob("*.key")] for kit in folders}
    assert keys.keys() == {"server", "admin", "a", "b"}
    assert len({key for [key] in keys.values()}) == 4
    assert {stat.S_IMODE(kit.stat().st_mode) for kit in folders} == {0o700}
    startup = json.loads((kits / "a/startup/fed_client.json").read_text())
    assert startup["client"]["connection_security"] == "mtls"


def test_a_site_streams_no_log_and_runs_no_foreign_code(kits):
    Kit.open(kits / "a", "site").prepare(MachineSettings.typed(["data=demo"], Consent(), site=True))
    resources = json.loads((kits / "a/local/resources.json").read_text())
    assert resources["allow_log_streaming"] is False
    assert not any("log" in part["path"] for part in resources["components"])
    assert resources["class_allow_list"] == package.SITE_CLASSES
    rights = json.loads((kits / "a/local/authorization.json").read_text())["permissions"]
    assert rights == {"lead": {"submit_job": "any", "manage_job": "any"}}


def test_a_site_keeps_a_file_that_its_operator_wrote_in_the_kit(kits):
    mine = kits / "b/local/log_config.json"
    mine.write_text("{}")
    with pytest.raises(ConfigError, match=r"Will not overwrite log_config\.json"):
        Kit.open(kits / "b", "site").prepare(MachineSettings.typed([], Consent(), site=False))
    assert mine.read_text() == "{}"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("provision KITS --server localhost --sites a,b", "new kits never replace old ones"),
        ("provision new --server localhost --sites a", "2 to 100 sites"),
        ("provision new --server localhost --sites a,A", "A is taken"),
        ("provision new --server localhost --sites a,Server", "Server is taken"),
        ("provision new --server localhost --sites a,../b", "letters, digits"),
        ("provision new --server localhost --sites a b", "--sites A,B"),
        ("provision new --server localhost:9 --sites a,b", "host name"),
        ("add-site KITS --sites B", "B is taken"),
        ("add-site KITS --sites c d", "--sites C,D"),
        ("add-site KITS/a --sites ../c", "letters, digits"),
        ("add-site new --sites c", "fedad 0.1.0 kept none"),
        ("server KITS", "is not a kit"),
        ("server KITS/a", "is the site's kit, and this needs the server's"),
        ("server KITS/server rounds=3", "rounds: this machine sets only"),
        ("site KITS/a data=table data.table=absent.csv", "absent.csv"),
        ("site KITS/a data=demo output_dir=KITS/a/runs", "lies inside the kit"),
        ("site KITS/a", "name the site's data"),
        ("site KITS/a data=demo --min-people 0", "--min-people must be"),
        ("submit KITS/admin --quorum 3", "--quorum must be from 1 to the number of sites, 2"),
        ("submit KITS/admin --sites a,c", "c is none of a, b"),
        ("site KITS/a data=demo --sum-with c", "--sum-with: c is none of a, b"),
        ("submit KITS/admin test_site=c", "test_site=c is not one of the sites: a, b"),
        ("submit KITS/admin roles_from=earlier", "Start each site with roles_from"),
        ("submit KITS/admin --timeout 0", "--timeout must be"),
        ("submit KITS/admin partition=iid", "use partition=site"),
        ("submit KITS/admin setting=isolated", "cannot be deployed"),
        ("submit KITS/admin u_shaped=true", "needs a cut"),
        ("trial data=table data.table=NORTH", "two sites or more"),
    ],
)
def test_mistakes_are_explained(kits, hospitals, tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    places = {"KITS": str(kits), "NORTH": str(hospitals.table("north"))}
    argv = words.split()
    for name, place in places.items():
        argv = [word.replace(name, place) for word in argv]
    assert main(["deploy", *argv]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "new").exists()
