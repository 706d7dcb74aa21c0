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
    assert manifest.notes[0].endswith("nearest session: sub-A_ses-M036_T1w.nii.gz.")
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


@pytest.fixture
def two(write):
    write("participants.tsv", "participant_id\tgroup\tage\nsub-1\tCN\t70\nsub-2\tAD\t80\n")


@pytest.mark.parametrize(
    ("sessions", "table"),
    [
        (("6mo", "1yr"), None),
        (("bl", "2wk", "m03", "year1"), None),
        (("20191231", "20200101"), None),
        (("2", "1"), "sessions"),
        (("post", "pre"), "sessions"),
        (("b", "a"), "scans"),
    ],
)
def test_sessions_are_ordered_by_time(two, write, read, sessions, table):
    images = [t1(write, subject, session) for subject in "12" for session in sessions]
    times = [(name, f"2020-07-01T{9 + hour:02}:00:00") for hour, name in enumerate(sessions)]
    for subject in ("sub-1", "sub-2"):
        if table == "sessions":
            write(f"{subject}/{subject}_sessions.tsv", [["session_id", "acq_time"], *times[::-1]])
        for name, time in times if table == "scans" else ():
            rows = [["filename", "acq_time"], ["anat/x", time]]
            write(f"{subject}/ses-{name}/{subject}_ses-{name}_scans.tsv", rows)
    assert read("bids", with_features=False).rows["image"].tolist() == images
    first = read("bids", with_features=False, visits="baseline")
    assert first.rows["image"].tolist() == images[:: len(sessions)]


@pytest.mark.parametrize(
    ("wrong", "reason"),
    [
        ("_ce-gad", "contrast-enhanced"),
        ("_acq-gad", "contrast-enhanced"),
        ("_chunk-1", "only a chunk of a scan"),
        ("_part-real", "not a magnitude image"),
    ],
)
def test_only_a_whole_scan_without_contrast_is_used(two, write, read, wrong, reason):
    images = [t1(write, subject, "1", "_acq-mprage_run-2") for subject in "12"]
    unused = [t1(write, "1", "1", wrong), t1(write, "1", "2", wrong)]
    manifest = read("bids", with_features=False)
    assert manifest.rows["image"].tolist() == images
    assert dict(manifest.left_out) == dict.fromkeys(unused, reason)


def test_a_study_of_contrast_scans_is_read(two, write, read):
    images = [t1(write, subject, entities="_ce-gad") for subject in "12"]
    assert read("bids", with_features=False).rows["image"].tolist() == images


def test_a_distant_session_gives_no_label(clinica, read, write):
    image = t1(write, "A", "M096")
    assert "the nearest is 2192 days away" in dict(read("bids").left_out)[image]


def test_survival_and_scores_come_from_the_sessions(two, write, read):
    header = "session_id\tacq_time\tdiagnosis\tmmse\n"
    write(
        "sub-1/sub-1_sessions.tsv",
        f"{header}a\t2010-01-01\tMCI\tn/a\nb\t2010-07-02\tMCI\t25\nc\t2012-01-01\tAD\t19\n",
    )
    write("sub-2/sub-2_sessions.tsv", f"{header}a\t2010-01-01\tMCI\t28\nb\t2013-01-01\tMCI\t27\n")
    for subject, session in ["1a", "1b", "1c", "2a", "2b"]:
        t1(write, subject, session)
    manifest = read("bids", task="survival", features=("mmse", "age"))
    assert manifest.targets.round(2).tolist() == [[2, 1], [1.5, 1], [3, 0]]
    assert manifest.features.fillna(-1).to_numpy().tolist() == [[-1, 70], [25, 70.5], [28, 80]]
    assert manifest.left_out_by_kind().keys() == {
        "not MCI at the scan",
        "no diagnosis after the scan",
    }

    def targets(label):
        settings = {"task": "regression", "columns": {"label": label}, "with_features": False}
        return read("bids", **settings).targets.tolist()

    assert targets("mmse") == [25, 25, 19, 28, 27]
    assert targets("age") == [70, 70.5, 72, 80, 83]
