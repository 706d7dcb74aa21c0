import pandas as pd
import pytest

from fedad.data.sources.adni_columns import without_codes
from fedad.errors import ConfigError, DataError

A, B, C = "011_S_0001", "022_S_0002", "022_S_10003"
MERGE = "PTID,RID,COLPROT,VISCODE,EXAMDATE,EXAMDATE_bl,DX,DX_bl,AGE,PTGENDER,APOE4,PTEDUCAT\n"
HEADER = "Image Data ID,Subject,Group,Sex,Age,Visit,Modality,Description,Acq Date"


class Download:
    def __init__(self, write):
        self.write, self.rows = write, []

    def scan(self, subject, day, group="", description="MPRAGE", dicom=False, **cells):
        number = 100 + len(self.rows)
        time = cells.pop("time", "10_00_00")
        folder = f"ADNI/{subject}/{description.replace('; ', '__')}/{day}_{time}.0"
        if dicom:
            image = f"{folder}/I{number}"
            self.write(f"{image}/1.dcm")
            self.write(f"{image}/2.dcm")
        else:
            image = f"{folder}/S9/ADNI_{subject}_MR_x_Br_20300101120000000_S9_I{number}.nii"
            self.write(image)
        cells = {"sex": "F", "age": 70, "visit": "", "modality": "MRI", **cells}
        self.rows.append([f"I{number}", subject, group, *cells.values(), description, day])
        self.save()
        return image

    def save(self):
        self.write("my_collection_1_01_2030.csv", [HEADER.split(","), *self.rows])


@pytest.fixture
def adni(write):
    download = Download(write)
    download.scan(A, "2010-01-05", "MCI")
    download.scan(B, "2010-02-01", "CN", dicom=True, sex="M", age=81)
    return download


def labels(manifest):
    return manifest.rows["label"].tolist()


def test_the_collection_table_alone_is_enough(adni, read, tmp_path):
    manifest = read("adni", features=("age", "sex"))
    assert manifest.rows[["subject", "site", "label"]].to_numpy().tolist() == [
        [A, "011", "MCI"],
        [B, "022", "CN"],
    ]
    assert [path.is_dir() for path in manifest.paths] == [False, True]
    assert manifest.features.to_dict("list") == {"age": [70, 81], "sex": ["F", "M"]}
    inner = read("adni", root=str(tmp_path / "ADNI"), with_features=False)
    assert inner.paths == manifest.paths
    with pytest.raises(DataError, match="apoe4 needs ADNIMERGE or APOERES"):
        read("adni")


def test_adnimerge_gives_the_nearest_diagnosis_and_the_age_at_the_scan(adni, read, write):
    adni.scan(A, "2012-01-20", "MCI")
    write(
        "ADNIMERGE_30Aug2023.csv",
        f"""{MERGE}{A},1,ADNI1,bl,2010-01-10,2010-01-10,MCI,LMCI,70.4,Female,2,16
{A},1,ADNI2,m24,2012-01-18,2010-01-10,,LMCI,70.4,Female,2,16
{A},1,ADNI2,m30,2012-07-01,2010-01-10,Dementia,LMCI,70.4,Female,2,16
{B},2,ADNI2,bl,2010-02-01,2010-02-01,,CN,-4,Male,-1,-4
099_S_0099,99,ADNI1,bl,never,never,?!,CN,old,Male,7,0
""",
    )
    write("ADNIMERGE_DICT_30Aug2023.csv", "FLDNAME,TEXT\nDX,Diagnosis\n")
    manifest = read("adni", features=("age", "apoe4", "PTEDUCAT"), site_by="phase")
    assert labels(manifest) == ["MCI", "AD", "CN"]
    assert manifest.features.astype(object).fillna("?").to_dict("list") == {
        "age": [70.4, 72.4, 81],
        "apoe4": [2, 2, "?"],
        "PTEDUCAT": [16, 16, "?"],
    }
    assert manifest.rows["site"].tolist() == ["ADNI1", "ADNI1", "ADNI2"]
    assert "2 by the nearest diagnosis; 1 by the group at enrolment" in manifest.notes[-1]
    assert labels(read("adni", visits="baseline")) == ["MCI", "CN"]
    assert labels(read("adni", classes=("CN", "AD"))) == ["AD", "CN"]
    [(_, reason)] = read("adni", within_days=90).left_out
    assert "the nearest is 163 days away" in reason
    assert labels(read("adni", groups={"LMCI": "LMCI"})) == ["LMCI", "AD", "CN"]


@pytest.mark.parametrize(
    ("dxsum", "apoeres"),
    [
        (
            f"PHASE,PTID,EXAMDATE,DIAGNOSIS\nADNI4,{C},2024-05-20,3\nADNI4,{C},-4,1\n",
            f"PTID,GENOTYPE\n{C},3/4\n",
        ),
        (
            "Phase;RID;EXAMDATE;DXCHANGE;DXCURREN\nADNI2;10003;20.05.2024;5;-4\n",
            "RID,APGEN1,APGEN2\n10003.0,4.0,3E+00\n",
        ),
    ],
)
def test_the_separate_clinical_tables_do_the_same(adni, read, write, dxsum, apoeres):
    adni.scan(C, "2024-06-01", "Patient", sex="X", age=0)
    write("tables/DXSUM_01Jan2030.csv", dxsum)
    write("tables/APOERES_01Jan2030.csv", apoeres)
    write("tables/PTDEMOG.csv", f"PTID,PTGENDER,PTDOB,PTDOBYY\n{C},-4,,\n{C},2,03/1950,1950\n")
    manifest = read("adni")
    assert labels(manifest) == ["MCI", "CN", "AD"]
    assert manifest.features.iloc[2].tolist() == [74.2, "F", 1]


def test_finer_groups_map_as_set(adni, read):
    early = adni.scan(C, "2011-01-01", "EMCI")
    adni.scan("033_S_0004", "2011-01-01", "smc")
    assert labels(read("adni", with_features=False)) == ["MCI", "CN", "MCI", "CN"]
    manifest = read("adni", with_features=False, groups={"EMCI": None, "SMC": "SMC"})
    assert manifest.classes == ("CN", "SMC", "MCI")
    assert manifest.left_out == ((early, "data.groups.EMCI is null"),)


def test_a_visit_keeps_its_most_corrected_scan(adni, read):
    corrected = "; GradWarp; B1 Correction; N3; Scaled"
    adni.scan(C, "2011-01-01", "AD", "MPR; GradWarp", visit="sc")
    best = adni.scan(C, "2011-01-01", "AD", f"MPR{corrected}", visit="sc")
    adni.scan(C, "2011-01-01", "AD", f"MPR-R{corrected}", visit="sc")
    adni.scan(C, "2011-01-01", "AD", f"MPR{corrected}_2", visit="sc")
    adni.scan(C, "2011-01-20", "AD", visit="sc")
    years_later = adni.scan(C, "2016-01-20", "AD", visit="sc")
    manifest = read("adni", with_features=False, within_days=None)
    assert manifest.rows["image"].tolist()[2:] == [best, years_later]
    assert len(manifest.left_out_by_kind()["another scan of the same visit is used"]) == 4


def test_all_that_is_not_used_is_listed_with_its_reason(adni, read, write):
    expected = {
        adni.scan(C, "2011-01-01", "Patient"): "no label: its group is 'PATIENT'",
        adni.scan(A, "2011-02-01", "MCI", "AV45", modality="PET"): "not structural MRI: PET",
        adni.scan(A, "2011-03-01", "MCI", "Axial FLAIR"): "does not match data.description",
        adni.scan(A, "2011-03-01", "MCI", "MPR; N3; Mask"): "does not match data.description",
        adni.scan(
            "044_S_0044", "2011-04-01", "AD"
        ): "conflicting diagnoses: CN in DXSUM.csv, row 2",
        adni.scan("055_S_0055", "2011-05-01", "AD"): "no label: it is in no collection table",
        "my_collection_1_01_2030.csv, row 9": "listed but not in the download: I7",
        "template.nii": "does not name one ADNI subject",
    }
    adni.rows[-1][0] = "7"
    adni.save()
    write("template.nii")
    write("DXSUM.csv", "RID,EXAMDATE,DIAGNOSIS\n44,2011-04-02,1\n44,2011-04-02,3\n")
    manifest = read("adni", with_features=False)
    assert len(manifest.rows) == 2
    reasons = dict(manifest.left_out)
    assert reasons.keys() == expected.keys()
    for name, reason in expected.items():
        assert reason in reasons[name]


def test_conflicting_collection_rows_are_refused(adni, read):
    adni.rows += [adni.rows[0], ["100", A, "AD", *adni.rows[0][3:]]]
    adni.save()
    with pytest.raises(DataError, match=rf"rows:\n  my.*csv, row 5: I100 is {A} AD, but .* row 2$"):
        read("adni")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("APOERES.csv", f"PTID,GENOTYPE\n{A},04-Mar\n", "row 2: GENOTYPE is '04-MAR'"),
        ("APOERES.csv", f"PTID,GENOTYPE\n{A},3/4\n{A},3/3\n", f"row 3: APOE4 of {A} conflicts"),
        ("APOERES.csv", "RID,GENOTYPE\none,3/4\n", "row 2: RID is 'ONE'"),
        ("APOERES.csv", f"PTID,RESULT\n{A},3/4\n", "no column named:\n  'GENOTYPE'"),
        ("DXSUM.csv", f"PTID,EXAMDATE,DIAGNOSIS\n{A},2010-01-01,8\n", "row 2: DIAGNOSIS is '8'"),
        ("DXSUM.csv", f"PTID,EXAMDATE,DIAGNOSIS\n{A},1/2/2010,1\n", "row 2: .* unknown order"),
    ],
)
def test_a_damaged_clinical_table_is_refused(adni, read, write, name, content, message):
    write(name, content)
    with pytest.raises(DataError, match=message):
        read("adni")


def test_missing_parts_are_explained(read, write):
    with pytest.raises(ConfigError, match=r"add data\.root=DIR"):
        read("adni", root=None)
    with pytest.raises(DataError, match="is the download unpacked"):
        read("adni")
    write(f"ADNI/{A}/MPRAGE/2010-01-01_10_00_00.0/I1/a.nii")
    with pytest.raises(DataError, match="Found no labels"):
        read("adni")
    with pytest.raises(ConfigError, match="DX_bl: it is the label"):
        read("adni", features=("DX_bl",))


def test_sites_can_be_ignored(adni, read):
    assert set(read("adni", with_features=False, columns={"site": None}).rows["site"]) == {""}


def test_a_mask_is_never_taken_for_the_scan(adni, read):
    mask = adni.scan(A, "2010-01-05", "MCI", "MPR; GradWarp; B1 Correction; Mask <- MPRAGE")
    adni.scan(C, "2010-01-05", "AD", modality="MR")
    manifest = read("adni", with_features=False)
    assert labels(manifest) == ["MCI", "CN", "AD"]
    assert dict(manifest.left_out).keys() == {mask}


def test_an_unlisted_version_of_a_scan_does_not_cost_its_visit(adni, read):
    corrected = adni.scan(A, "2010-01-05", description="MPR; GradWarp; N3")
    adni.rows.pop()
    adni.save()
    manifest = read("adni", features=("age", "sex"))
    assert manifest.rows.loc[0, ["image", "label"]].tolist() == [corrected, "MCI"]
    assert manifest.features.loc[0].tolist() == [70, "F"]


def test_codes_are_missing_only_where_a_value_cannot_be_negative(adni, read, write):
    names = ("age", "PTEDUCAT", "RAVLT_forgetting", "mPACCdigit_bl")
    row = f"{A},1,ADNI1,bl,2010-01-10,2010-01-10,-4,LMCI,-4,Female,2,-1,-1,-4"
    write("ADNIMERGE.csv", f"{MERGE.strip()},RAVLT_forgetting,mPACCdigit_bl\n{row}\n")
    assert read("adni", features=names).features.loc[0].fillna(99).tolist() == [70, 99, -1, -4]
    new = pd.DataFrame({"MMSE": [-1.0, 28], "apoe4": ["-4", "1"], "RAVLT_learning": [-1.0, -4]})
    assert without_codes(new).isna().to_numpy().tolist() == [[True, True, False], [False] * 3]


def test_a_renamed_clinical_table_is_explained(adni, read, write):
    table = write(
        "merge.csv", f"{MERGE}{A},1,ADNI1,bl,2010-01-10,2010-01-10,MCI,LMCI,70,Female,2,9"
    )
    assert "name must hold one of ADNIMERGE" in read("adni", with_features=False).notes[0]
    with pytest.raises(DataError, match="name must hold one of ADNIMERGE"):
        read("adni", table=str(table))


def kept_of_c(read, **settings):
    manifest = read("adni", with_features=False, **settings)
    return manifest.rows["image"][manifest.rows["subject"] == C].tolist()


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("Accelerated Sagittal MPRAGE", "Sagittal 3D FLAIR_MPR_Tra"),
        ("Accelerated Sagittal MPRAGE REPEAT", "AAHead_Scout_MPR_sag"),
        ("Sag IR-SPGR", "Sagittal 3D T2 SPACE_MPR_Cor"),
        ("MP-RAGE REPEAT", "MPR_Cor"),
        ("MP-RAGE", "Axial T1 FLAIR"),
        ("MPRAGE", "T1 post GAD"),
        ("MPRAGE", "MPRAGE_MPR_Tra"),
        ("Accelerated Sagittal MPRAGE", "Accelerated Sagittal MPRAGE_ND"),
        ("MPRAGE", "MPRAGE ND"),
    ],
)
def test_the_t1_is_kept_whichever_came_first(adni, read, right, wrong):
    adni.scan(C, "2019-03-20", "AD", wrong, time="09_00_00")
    image = adni.scan(C, "2019-03-20", "AD", right)
    adni.scan(C, "2019-03-20", "AD", wrong, time="11_00_00")
    assert kept_of_c(read) == [image]


def test_the_first_acquisition_is_kept_and_counted(adni, read):
    adni.scan(C, "2019-03-20", "AD", "MPRAGE", time="10_10_00")
    first = adni.scan(C, "2019-03-20", "AD", "MPRAGE SENSE2")
    adni.scan(C, "2019-03-20", "AD", "MPRAGE GRAPPA2", time="10_20_00")
    adni.scan(C, "2020-02-20", "AD", "MPRAGE GRAPPA2")
    unaccelerated = adni.scan(C, "2020-02-20", "AD", "MPRAGE")
    assert kept_of_c(read) == [first, unaccelerated]
    assert read("adni", with_features=False).notes[0].endswith("MPRAGE (3), MPRAGE SENSE2 (1).")


def test_another_sequence_can_be_asked_for(adni, read):
    flair = adni.scan(C, "2019-03-20", "AD", "Axial FLAIR")
    assert kept_of_c(read, description="flair", partial=True) == [flair]


@pytest.mark.parametrize(
    ("columns", "cells", "is_ad"),
    [
        ("DIAGNOSIS,DXDDUE", "3,1", True),
        ("DIAGNOSIS,DXDDUE", "3,2", False),
        ("DXCHANGE,DXDDUE", "5,2.0", False),
        ("DXCURREN,DXOTHDEM", "3,-4", True),
        ("DXCURREN,DXOTHDEM", "3,1", False),
    ],
)
def test_dementia_of_another_cause_is_not_ad(adni, read, write, columns, cells, is_ad):
    image = adni.scan(C, "2019-03-20", "AD")
    write("DXSUM.csv", f"PTID,EXAMDATE,{columns}\n{C},2019-03-01,{cells}\n")
    write("ADNIMERGE.csv", f"PTID,EXAMDATE,DX\n{C},2019-03-20,Dementia\n")
    manifest = read("adni", with_features=False)
    assert labels(manifest) == (["MCI", "CN", "AD"] if is_ad else ["MCI", "CN"])
    assert is_ad or "dementia of another cause" in dict(manifest.left_out)[image]


@pytest.mark.parametrize(
    ("visit", "merge", "entered", "label"),
    [
        ("", "", "2019-03-21", "AD"),
        ("y1", "", "", "AD"),
        ("", "y1,2019-03-19", "", "AD"),
        ("", "y1,2012-03-19", "2019-03-21", "AD"),
        ("", "", "", "MCI"),
    ],
)
def test_an_undated_diagnosis_is_matched_or_counted(
    adni, read, write, visit, merge, entered, label
):
    adni.scan(C, "2019-03-20", "MCI", visit=visit)
    header = "PTID,VISCODE,EXAMDATE,DIAGNOSIS,USERDATE"
    write("DXSUM.csv", f"{header}\n{C},bl,2018-04-01,2,\n{C},y1,,3,{entered}\n")
    if merge:
        write("ADNIMERGE.csv", f"PTID,VISCODE,EXAMDATE,DX\n{C},{merge},\n")
    manifest = read("adni", with_features=False)
    assert labels(manifest)[-1] == label
    lost = [note.public for note in manifest.notes if note.important]
    assert lost == ([] if label == "AD" else ["Diagnoses without any date, not used: 1."])


@pytest.mark.parametrize(("after", "is_kept"), [("", False), ("3", False), ("2", True)])
def test_a_distant_diagnosis_needs_a_later_one_that_agrees(adni, read, write, after, is_kept):
    image = adni.scan(C, "2019-03-20", "MCI")
    write("DXSUM.csv", f"PTID,EXAMDATE,DIAGNOSIS\n{C},2012-02-15,2\n{C},2023-01-01,{after}\n")
    assert kept_of_c(read) == ([image] if is_kept else [])
    assert kept_of_c(read, within_days=None) == [image]


def test_the_group_at_enrolment_grows_old_too(adni, read, write):
    first, late = adni.scan(C, "2012-02-15", "MCI"), adni.scan(C, "2019-03-20", "MCI")
    assert kept_of_c(read) == [first]
    lifted = read("adni", with_features=False, within_days=None)
    [note] = [note for note in lifted.notes if note.important]
    assert note.names == (late,)
    write("ADNIMERGE.csv", f"PTID,EXAMDATE,DX\n{C},2012-02-15,\n")
    assert kept_of_c(read) == [first]


def test_a_feature_is_the_nearest_value_in_time(adni, read, write):
    write(
        "ADNIMERGE.csv",
        f"""PTID,EXAMDATE,DX,MMSE,ABETA,PTEDUCAT
{A},2009-10-02,MCI,27,,
{A},2010-01-05,,,>1700,
{A},2010-07-05,MCI,22,,
{B},2006-02-01,CN,30,,12
{B},2010-02-01,CN,-1,900,
""",
    )
    manifest = read("adni", features=("MMSE", "ABETA", "PTEDUCAT"))
    assert manifest.features.astype(object).fillna("?").to_numpy().tolist() == [
        [27, 1700, "?"],
        ["?", 900, 12],
    ]
    assert "ABETA that are read as their limit (>1700): 1." in manifest.notes[-1]
    assert list(manifest.covariates) == ["age", "sex", "MMSE", "ABETA", "PTEDUCAT"]


@pytest.mark.parametrize("name", ["RMT_APOERES.csv", "All_RMT_PTDEMOG_2030.csv", "DXSUM_web.csv"])
def test_the_remote_cohorts_tables_are_ignored(adni, read, write, name):
    write("APOERES.csv", f"PTID,GENOTYPE\n{A},3/4\n{B},4/4\n")
    write(name, "PHASE,ADNIOnlineID,GENOTYPE\nADNI4,x1,3/3\n")
    assert read("adni").features["apoe4"].tolist() == [1, 2]


def test_a_split_added_to_the_collection_table_is_followed(adni, read, write):
    rows = [[*row, role] for row, role in zip(adni.rows, ["Test", "Train"], strict=True)]
    write("my_collection_1_01_2030.csv", [[*HEADER.split(","), "split"], *rows])
    manifest = read("adni", with_features=False, columns={"role": "split"})
    assert manifest.rows["role"].tolist() == ["test", "train"]


@pytest.fixture
def followed(adni, write):
    """A converts, C does not, and B has no MCI. A's second scan shows dementia already."""
    adni.scan(A, "2012-01-05", "MCI")
    adni.scan(C, "2010-01-05", "MCI")
    write(
        "ADNIMERGE.csv",
        f"""PTID,EXAMDATE,DX,MMSE
{A},2009-07-05,MCI,28
{A},2010-01-06,MCI,20
{A},2011-07-06,Dementia,18
{A},2012-01-05,Dementia,15
{B},2010-02-01,CN,30
{B},2012-02-01,Dementia,20
{C},2010-01-20,MCI,26
{C},2013-01-05,CN,29
{C},2014-01-05,,29
""",
    )


def test_survival_uses_only_what_was_known_at_the_scan(followed, read):
    manifest = read("adni", task="survival", features=("MMSE",))
    assert manifest.rows["subject"].tolist() == [A, C]
    assert manifest.targets.round(2).tolist() == [[1.5, 1], [3, 0]]
    assert manifest.features["MMSE"].fillna(-1).tolist() == [28, -1]
    assert manifest.left_out_by_kind().keys() == {"not MCI at the scan"}


def test_dementia_of_another_cause_is_censored(followed, read, write):
    write("DXSUM.csv", f"PTID,EXAMDATE,DIAGNOSIS,DXDDUE\n{C},2012-01-05,3,2\n")
    assert read("adni", task="survival").targets.round(2).tolist() == [[1.5, 1], [2, 0]]


def test_a_score_or_the_age_can_be_the_target(followed, read):
    scores = read("adni", task="regression", columns={"label": "mmse"})
    assert scores.targets.tolist() == [20, 15, 30, 26]
    assert scores.covariates["diagnosis"].tolist() == ["MCI", "AD", "CN", "MCI"]
    ages = read("adni", task="regression", columns={"label": "age"}, where=("diagnosis!=AD",))
    assert ages.targets.tolist() == [70, 81, 70]
    assert list(ages.features) == ["sex", "apoe4"]
    with pytest.raises(DataError, match=r"data\.columns\.label=NAME"):
        read("adni", task="regression")
