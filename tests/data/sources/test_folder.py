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


def test_a_folder_beside_the_splits_makes_them_no_classes(write, read):
    for name in ["Train Set/AD/sub-1.png", "test_data/CN/sub-2.png", "figures/x/sub-3.png"]:
        write(name)
    manifest = read("folder")
    assert manifest.classes == ("CN", "AD")
    assert manifest.left_out == (("figures/x/sub-3.png", "no label: not in a class's folder"),)


def test_hospitals_are_not_taken_for_classes(write, read):
    for name in ["oslo/AD/sub-1.png", "oslo/CN/sub-2.png", "rome/CN/sub-3.png"]:
        write(name)
    with pytest.raises(DataError, match="would be oslo, rome, but AD, CN inside them"):
        read("folder")


def test_dicom_files_need_no_ending(write, read):
    for name in ["AD/sub-1/IM1", "AD/sub-1/IM2", "CN/sub-2/1.2.840.1", "CN/sub-2/1.2.840.2"]:
        write(name, "\0" * 128 + "DICM")
    write("CN/README", "about")
    manifest = read("folder")
    assert manifest.rows["image"].tolist() == ["AD/sub-1", "CN/sub-2"]
    assert dict(manifest.left_out).keys() == {"CN/README"}


def test_an_oasis_id_is_one_person_however_it_is_spelled(write, read):
    for name in ["AD/OAS1_0001_MR1", "AD/sub-OAS10001", "CN/OAS30001_MR_d1", "CN/sub-OAS30001"]:
        write(f"{name}.png")
    assert read("folder").rows["subject"].tolist() == ["OAS1_0001"] * 2 + ["OAS30001"] * 2


def test_a_class_may_be_called_valid(write, read):
    write("valid/sub-1.png")
    write("blurred/sub-2.png")
    assert read("folder").classes == ("blurred", "valid")


def test_what_fedad_wrote_is_no_class(write, read):
    outputs = ["report/.written.json", "report/report.html", "report/figures/roc.png"]
    outputs += ["one/result.json", "one/config.yaml", "one/cohort.csv"]
    for name in ["AD/1.png", "CN/2.png", *(f"runs/{name}" for name in outputs)]:
        write(name)
    manifest = read("folder", one_file_per_person=True)
    assert (manifest.classes, manifest.left_out) == (("CN", "AD"), ())


def test_a_ready_made_split_is_followed_on_request(write, read):
    for name in ["Test Set/AD/sub-1.png", "training/CN/sub-2.png", "valid/CN/sub-3.png"]:
        write(name)
    manifest = read("folder", columns={"role": "split"})
    assert manifest.rows["role"].tolist() == ["test", "train", "val"]
    assert manifest.notes == ()


def test_a_tree_past_the_limit_is_refused(write, read):
    write("CN/sub-1.png")
    write("AD/" + "d/" * 101 + "sub-2.png")
    with pytest.raises(DataError, match="AD has folders more than 100 deep"):
        read("folder")
