import sys
from types import SimpleNamespace

import pytest

from fedad.errors import ConfigError, DataError

TABLE = """ID,M/F,Hand,Age,Educ,SES,MMSE,CDR
OAS1_0001_MR1,F,R,74,2,3,29,0
OAS1_0002_MR1,F,R,55,4,1,29,0
OAS1_0003_MR1,M,R,73,4,,27,0.5
OAS1_0004_MR1,M,R,28,,,,
OAS1_0005_MR1,M,R,80,1,1,15,2
OAS1_0006_MR1,M,R,80,1,1,15,1
"""
SCANS = [f"OAS1_000{number}_MR1" for number in range(1, 6)]


@pytest.fixture
def discs(write):
    write("oasis_cross-sectional.csv", TABLE)
    for scan in SCANS:
        for name in (
            f"RAW/{scan}_mpr-1_anon",
            f"FSL_SEG/{scan}_mpr_n4_anon_111_t88_masked_gfc_fseg",
            f"PROCESSED/MPRAGE/T88_111/{scan}_mpr_n4_anon_111_t88_gfc",
            f"PROCESSED/MPRAGE/T88_111/{scan}_mpr_n4_anon_111_t88_masked_gfc",
        ):
            write(f"disc1/{scan}/{name}.hdr")
            write(f"disc1/{scan}/{name}.img")


def test_the_discs_give_masked_scans_of_rated_people_of_one_age_range(discs, read):
    manifest = read("oasis", features=("age", "sex", "SES"))
    assert manifest.rows["subject"].tolist() == ["OAS1_0001", "OAS1_0003", "OAS1_0005"]
    assert tuple(manifest.rows["label"]) == manifest.classes == ("CDR0", "CDR0.5", "CDR1+")
    assert manifest.rows["image"].str.endswith("_t88_masked_gfc.hdr").all()
    assert manifest.features.astype(object).fillna("?").iloc[1].tolist() == [73, "M", "?"]
    assert sorted(reason for _, reason in manifest.left_out) == [
        "listed but not in the folder",
        "no label: its CDR is empty",
        "younger than data.min_age=60",
    ]
    assert len(read("oasis", min_age=None).rows) == 4


def test_faults_in_the_table_are_refused(discs, read, write):
    with pytest.raises(ConfigError, match="CDR: it is the label"):
        read("oasis", features=("CDR",))
    write("oasis_cross-sectional.csv", f"{TABLE}OAS1_0001_MR1,F,R,74,2,3,29,5\n")
    with pytest.raises(DataError, match=r"row 2: OAS1_0001_MR1 has conflicting rows\n.*CDR is 5"):
        read("oasis")


def test_the_studys_own_table_gives_its_known_counts(real_data, read, write):
    table = real_data / "oasis1/oasis_cross-sectional.csv"
    for line in table.read_text().splitlines()[1:]:
        write(f"{line[:13]}_mpr_n4_anon_111_t88_masked_gfc.hdr")
    counts = read("oasis", table=str(table)).rows["label"].value_counts().to_dict()
    assert counts == {"CDR0": 98, "CDR0.5": 70, "CDR1+": 30}


def test_without_a_root_nilearns_folder_is_read(read, write, monkeypatch):
    def fetch(**_):
        write("oasis1/oasis_cross-sectional.csv", TABLE)
        for scan in SCANS:
            for tissue in "12":
                write(f"oasis1/{scan}/mwrc{tissue}{scan}_mpr_anon_fslswapdim_bet.nii.gz")
        return SimpleNamespace(data_usage_agreement=str(write("oasis1/data_usage_agreement.txt")))

    nilearn = SimpleNamespace(fetch_oasis_vbm=fetch)
    monkeypatch.setitem(sys.modules, "nilearn.datasets", nilearn)
    assert [path.name[:9] for path in read("oasis", root=None).paths] == ["mwrc1OAS1"] * 3

    def fail(**_):
        raise ConnectionError("no route")

    nilearn.fetch_oasis_vbm = fail
    with pytest.raises(DataError, match=r"could not download OASIS-1 \(no route\)"):
        read("oasis", root=None)
