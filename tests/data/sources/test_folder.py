import pytest

from fedad.errors import ConfigError, DataError


def test_people_are_recognised_from_known_names(write, read, tmp_path):
    expected = {
        "AD/ADNI_011_S_0001_MR_I1-slice080.jpg": "011_S_0001",
        "AD/sub-ADNI011S0001_ses-M012_T1w.nii.gz": "011_S_0001",
        "CN/OAS1_0012_MR1_t88.hdr": "OAS1_0012",
        "CN/sub-07/series": "sub-07",
    }
    for name in [*list(expected)[:3], "CN/OAS1_0012_MR1_t88.img", "CN/._x.jpg", "CN/notes.txt"]:
        write(name)
    write("CN/sub-07/series/1.dcm")
    write("CN/sub-07/series/2.dcm")
    write("stray.png")
    (tmp_path / "CN/loop").symlink_to(tmp_path)
    manifest = read("folder")
    assert dict(zip(manifest.rows["image"], manifest.rows["subject"], strict=True)) == expected
    assert manifest.classes == ("CN", "AD")
    assert dict(manifest.left_out).keys() == {"CN/notes.txt", "stray.png"}


def test_unknown_names_need_a_pattern_or_a_statement(write, read):
    for name in ["ill/rome_p1_a.png", "ill/rome_p1_b.png", "healthy/oslo_p2_a.png"]:
        write(name)
    with pytest.raises(DataError, match=r"(?s)3 of 3 images.*data\.pattern.*one_file_per_person"):
        read("folder")
    assert read("folder", pattern=r"p\d").rows["subject"].tolist() == ["p2", "p1", "p1"]
    rows = read("folder", pattern=r"(?P<site>[a-z]+)_p(\d)").rows
    assert rows[["subject", "site"]].iloc[0].tolist() == ["2", "oslo"]
    with pytest.raises(DataError, match=r"1 of 3 images\):\n  healthy/oslo_p2_a.png"):
        read("folder", pattern="p1")
    with pytest.raises(ConfigError, match="not a regular expression"):
        read("folder", pattern="(p")
    stated = read("folder", one_file_per_person=True)
    assert stated.rows["subject"].nunique() == 3
    assert "each file is another person" in stated.notes[0]


def test_a_ready_made_split_is_not_taken_for_classes(write, read):
    for name in ["train/AD/sub-1_a.png", "test/AD/sub-1_b.png", "test/CN/sub-2.png"]:
        write(name)
    manifest = read("folder")
    assert manifest.classes == ("CN", "AD")
    assert "split anew" in manifest.notes[0]
