"""The demo cohort, written as researchers would have it, trains with its own people and labels."""

from datetime import date, timedelta

import pytest

import fedad
from fedad.config import load
from fedad.data import demo


@pytest.fixture(scope="module")
def scans():
    manifest = demo.manifest(load(["data.people=20"]).data)
    rows = manifest.rows.join(manifest.features)
    rows["visit"] = rows.groupby("subject").cumcount()
    rows["ptid"] = [
        f"{ord(row.site[-1]):03}_S_{row.subject[-4:]}" for row in manifest.rows.itertuples()
    ]
    rows = rows[rows["visit"] < 2]
    return [(row, demo.volume(row.image).slicer[::2, ::2, ::2]) for row in rows.itertuples()]


def as_adni(scans, write):
    collection = [["Image Data ID", "Subject", "Group", "Sex", "Age", "Description"]]
    merge = [["PTID", "EXAMDATE", "EXAMDATE_bl", "DX", "AGE", "APOE4"]]
    for row, volume in scans:
        first = date(2011, 3, 4)
        day = first + timedelta(365 * row.visit)
        name = f"ADNI_{row.ptid}_MR_MPRAGE_Br_20200101120000000_S1_I{row.Index}.nii"
        volume.to_filename(write(f"ADNI/{row.ptid}/MPRAGE/{day}_09_00_00.0/I{row.Index}/{name}"))
        collection.append([f"I{row.Index}", row.ptid, "Patient", row.sex, 0, "MPRAGE"])
        diagnosis = row.label.replace("AD", "Dementia")
        merge.append([row.ptid, day, first, diagnosis, row.age - row.visit, row.apoe4])
    write("collection.csv", collection)
    write("ADNIMERGE_01Jan2024.csv", merge)
    return [row.ptid for row, _ in scans]


def as_bids(scans, write):
    people, sessions = [["participant_id", "sex", "apoe4"]], {}
    subjects = [f"sub-ADNI{row.ptid.replace('_', '')}" for row, _ in scans]
    for subject, (row, volume) in zip(subjects, scans, strict=True):
        session = f"ses-M{12 * row.visit:03}"
        volume.to_filename(write(f"{subject}/{session}/anat/{subject}_{session}_T1w.nii.gz"))
        people.append([subject, row.sex, row.apoe4])
        sessions.setdefault(subject, []).append([session, row.age, row.label])
    write("participants.tsv", people)
    for subject, rows in sessions.items():
        write(f"{subject}/{subject}_sessions.tsv", [["session_id", "age", "diagnosis"], *rows])
    return subjects


@pytest.mark.parametrize(("source", "layout"), [("adni", as_adni), ("bids", as_bids)])
def test_the_demo_cohort_trains_through_the_reader(scans, source, layout, write, read, tmp_path):
    subjects = layout(scans, write)
    expected = sorted(
        (subject, row.label, row.age, row.sex, row.apoe4)
        for subject, (row, _) in zip(subjects, scans, strict=True)
    )
    manifest = read(source)
    found = manifest.rows[["subject", "label"]].join(manifest.features)
    assert sorted(found.itertuples(index=False, name=None)) == expected

    run = fedad.train(
        *(f"data={source}", f"data.root={tmp_path}", f"output_dir={tmp_path / 'runs'}"),
        *(
            "backbone=multi_input",
            "backbone.weights=none",
            "image_size=32",
            "rounds=1",
            "clients=2",
        ),
    )
    assert run.status == "finished"
    trained = run.cohort[["subject", "label"]].itertuples(index=False, name=None)
    assert sorted(trained) == [row[:2] for row in expected]
