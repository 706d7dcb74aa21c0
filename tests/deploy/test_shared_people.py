"""People who are enrolled at two sites. All data is synthetic."""

import shutil

import pandas as pd
import pytest
from msgspec.structs import replace

from fedad.errors import DataError, RunError

TABLE = ("backbone=mlp", "backbone.networks=[]", "rounds=1")
SHARED = 24


def enrol(consortium, *, ids="patient_north_{}", images=False):
    """Give some of south's people north's IDs, as another table might spell them, or its images."""
    hospitals, folder = consortium.hospitals, consortium.folder / "data"
    shutil.copytree(hospitals.root / "south", folder)
    rows = hospitals.rows("south")
    for number in range(SHARED):
        if ids:
            rows = rows.replace(f"PATIENT-south-{number:03}", ids.format(number))
        if images:
            source = hospitals.root / "north" / f"picture-north-{number}-0.png"
            shutil.copy(source, folder / f"picture-south-{number}-0.png")
    rows.to_csv(folder / "scans.csv", index=False)
    consortium.own["south"] = [f"data.table={folder / 'scans.csv'}"]


def matching(consortium, how):
    consortium.consent = replace(consortium.consent, matching=how)


def roles(consortium, run):
    """Each shared person's role at north and at south."""
    found = {}
    for site in consortium.sites:
        rows = pd.read_csv(consortium.folder / site / f"{run.path.name}-at-{site}" / "cohort.csv")
        numbers = rows["subject"].str.extract(r"(\d+)$")[0].astype(int)
        found[site] = rows.groupby(numbers)["role"].first().reindex(range(SHARED))
    return pd.DataFrame(found)


def leaks(both):
    tested = both == "test"
    return (tested.any(axis=1) & ~tested.all(axis=1) & both.notna().all(axis=1)).sum()


def test_by_default_a_shared_person_has_one_role_and_is_not_named(consortium):
    enrol(consortium)
    run = consortium.run(*TABLE)
    both = roles(consortium, run)
    assert (both["north"] == both["south"]).all() and set(both["north"]) >= {"train", "test"}
    assert run.result["data"]["people"] == 66  # so IDs that merely collide lose nobody
    assert run.result["roles_by_id"] and any("in common" in note for note in run.notes)
    assert not any(request["named"] for request, _ in consortium.requests("Match"))
    frames = [frame for _, frame in consortium.sent + consortium.received]
    assert not any(b"patient" in frame.lower() for frame in frames)

    matching(consortium, "off")
    unchecked = consortium.run(*TABLE)
    assert leaks(roles(consortium, unchecked))
    assert any("--match off" in note and note.important for note in unchecked.notes)


def test_sites_that_share_nobody_keep_their_stratified_roles(consortium):
    assert "roles_by_id" not in consortium.run(*TABLE).result


@pytest.mark.parametrize("case", ["images", "test site"])
def test_what_ids_cannot_settle_stops_the_job_until_sites_may_name_people(consortium, case):
    enrol(consortium, **({"ids": None, "images": True} if case == "images" else {}))
    consortium.consent = replace(consortium.consent, min_people=1)
    settings = (*TABLE, *(["test_site=south"] if case == "test site" else []))
    consortium.consents["north"] = replace(consortium.consent, matching="name")  # one is not enough
    with pytest.raises(DataError, match="would train at one site and be tested at another"):
        consortium.run(*settings)
    matching(consortium, "name")
    run = consortium.run(*settings)
    both = roles(consortium, run)
    assert not leaks(both) and both.isna().any(axis=None)
    assert any("left out of training" in note for note in run.notes)


def test_ids_that_merely_collide_can_be_declared_so(consortium):
    enrol(consortium)
    matching(consortium, "images")
    assert roles(consortium, consortium.run(*TABLE, "test_site=south")).notna().all(axis=None)


def test_the_server_cannot_make_a_site_name_people(consortium):
    enrol(consortium)
    consortium.relay = lambda site, frame: frame.replace(b'"named":false', b'"named":true')
    with pytest.raises(RunError, match="needs the site's --match name"):
        consortium.run(*TABLE)


def test_a_private_job_matches_nobody_and_still_gives_an_id_one_role(consortium):
    enrol(consortium, ids="patient-north-{:03}")
    run = consortium.run(*TABLE, "privacy.epsilon=8", "data.classes=[CN,MCI,AD]")
    assert not consortium.requests("Match") and not consortium.requests("Relayed")
    both = roles(consortium, run)
    assert (both["north"] == both["south"]).all()


def test_a_count_is_exact_and_cannot_be_turned_into_names():
    intersection = pytest.importorskip("fedad.deploy.intersection")
    mine, theirs = set(map(str, range(100))), set(map(str, range(90, 300)))
    named, counted = (lambda q, n=n: intersection.answer(theirs, q, named=n) for n in (True, False))
    assert intersection.find(mine, named) == mine & theirs
    assert intersection.count(mine, counted) == 10
    with pytest.raises(RuntimeError, match="reveal_intersection"):
        intersection.find(mine, counted)
