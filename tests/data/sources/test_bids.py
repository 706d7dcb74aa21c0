import pytest

from fedad.errors import DataError


def t1(write, subject, session=None, entities=""):
    parts = [f"sub-{subject}", *([f"ses-{session}"] if session else [])]
    name = f"{'/'.join(parts)}/anat/{'_'.join(parts)}{entities}_T1w.nii.gz"
    write(name)
    return name


def test_without_sessions_the_participants_table_has_the_label(write, read):
    write(
        "participants.tsv",
        "Participant_ID\tgroup\tage\tsex\n"
        "sub-01\tcontrol\t89+\tfemale\n02\tpatient\tn/a\tM\nsub-03\tn/a\t1\tM\nsub-04\tcontrol\t1\tM\n",
    )
    images = [t1(write, "01"), t1(write, "02", entities="_run-1")]
    unused = [t1(write, "02", entities="_run-2"), t1(write, "03"), t1(write, "05")]
    write("derivatives/x/sub-01/anat/sub-01_T1w.nii.gz")
    manifest = read("bids", features=("age", "sex"))
    assert manifest.rows["image"].tolist() == images
    assert manifest.classes == ("control", "patient")
    assert manifest.features.astype(object).fillna("?").to_dict("list") == {
        "age": [89, "?"],
        "sex": ["F", "M"],
    }
    reasons = dict(manifest.left_out)
    assert reasons.keys() == {*unused, "participants.tsv, row 5"}
    assert reasons[unused[1]] == "no label: participants.tsv, row 4"

    assert len(read("bids", with_features=False).rows) == 2
    with pytest.raises(DataError, match=r"(?s)'apoe4'.*data\.features="):
        read("bids")
    with pytest.raises(DataError, match=r"data\.columns\.label=NAME"):
        read("bids", columns={"label": "outcome"})


@pytest.fixture
def clinica(write):
    write(
        "participants.tsv",
        "participant_id\tsex\tage_bl\tsite\tdiagnosis_sc\tapoe4\n"
        "sub-A\tF\t70\t11\tLMCI\t1\nsub-B\tM\t80.5\t22\tSMC\tn/a\n",
    )
    write(
        "sub-A/sub-A_sessions.tsv",
        "session_id\tage\tdiagnosis\nses-M000\t70.1\tMCI\nses-M024\t72.1\tAD\nses-M036\tn/a\tn/a\n",
    )
    for subject, session in [("A", "M000"), ("A", "M024"), ("A", "M036"), ("B", "M006")]:
        t1(write, subject, session)


def test_a_session_has_its_own_diagnosis_or_the_nearest(clinica, read):
    manifest = read("bids")
    assert manifest.rows["label"].tolist() == ["MCI", "AD", "AD", "CN"]
    assert manifest.rows["site"].tolist() == ["11", "11", "11", "22"]
    assert manifest.features["age"].tolist() == [70.1, 72.1, 73, 81]
    assert manifest.notes[0].endswith("nearest session: sub-A_ses-M036_T1w.nii.gz")
    first = read("bids", visits="baseline", groups={"LMCI": "LMCI"})
    assert first.rows["label"].tolist() == ["LMCI", "CN"]


def test_a_scan_in_a_misnamed_session_is_reported(clinica, read, write):
    write(image := "sub-A/M048/anat/sub-A_ses-M048_T1w.nii.gz")
    assert read("bids").left_out == ((image, "not in a folder named ses-*"),)


def test_bad_rows_are_named(clinica, read, write):
    write("sub-B/sub-B_sessions.tsv", "session_id\tage\nses-M006\told\n")
    with pytest.raises(DataError, match=r"in sub-B_sessions.tsv, row 2, age is 'old'"):
        read("bids")
    write("sub-B/sub-B_sessions.tsv", "session_id\tdiagnosis\nses-M006\tCN\nses-M006\tAD\n")
    with pytest.raises(DataError, match=r"row 3: ses-M006 conflicts with .* row 2"):
        read("bids")


def test_another_column_never_fills_a_gap_in_the_label(write, read):
    write(
        "participants.tsv",
        "participant_id\tdiagnosis\tgroup\nsub-1\tCN\tdrug\nsub-2\tAD\tdrug\nsub-3\tn/a\tplacebo\n",
    )
    write("sub-1/sub-1_sessions.tsv", "session_id\tlabel\nses-1\tfirst visit\n")
    write(
        "sub-2/sub-2_sessions.tsv",
        "session_id\tdiagnosis\tdiagnosis_bl\nses-1\tAD\tCN\nses-2\tn/a\tCN\n",
    )
    images = [t1(write, "1", "1"), t1(write, "2", "2"), t1(write, "3", "1")]
    manifest = read("bids", with_features=False)
    assert manifest.rows["label"].tolist() == ["CN", "AD"]
    assert manifest.left_out == ((images[2], "no label: participants.tsv, row 4"),)


@pytest.mark.parametrize(
    "sessions",
    [
        ("1", "followup"),
        ("test", "retest"),
        ("initial", "final"),
        ("M2", "M10"),
        ("preop", "postop"),
    ],
)
def test_the_baseline_is_the_first_session(write, read, sessions):
    write("participants.tsv", "participant_id\tgroup\nsub-1\tCN\nsub-2\tAD\n")
    images = [t1(write, subject, session) for subject in "12" for session in sessions]
    manifest = read("bids", with_features=False, visits="baseline")
    assert manifest.rows["image"].tolist() == images[::2]
