import pytest

from fedad.config import load
from fedad.data import sources
from fedad.data.sources import labels
from fedad.errors import ConfigError, DataError


@pytest.fixture
def study(write, read):
    """Read 20 people, in rows 2 to 21, after `edits` such as {(5, "label"): "x"}."""

    def study(edits=(), names=("CN", "AD"), **settings):
        rows = {
            i + 2: {"image": f"{i}.png", "subject": f"p{i}", "label": names[i % 2], "age": 60 + i}
            for i in range(20)
        }
        for row in rows.values():
            write(row["image"])
        for (number, column), value in dict(edits).items():
            rows[number][column] = value
        header = list(dict.fromkeys(name for row in rows.values() for name in row))
        lines = [[row.get(name, "") for name in header] for row in rows.values()]
        return read("table", root=None, table=str(write("t.csv", [header, *lines])), **settings)

    return study


def test_every_bad_row_is_listed_at_once_by_its_number(study):
    edits = {
        (3, "image"): "gone.png",
        (4, "label"): "",
        (5, "label"): "ADD",
        (6, "subject"): "",
        (7, "image"): "./0.png",
        (8, "age"): "7O",
    }
    with pytest.raises(DataError) as refusal:
        study(edits, features=("age",))
    causes = ["gone.png", "no label", "Did you mean 'AD'", "no subject", "as in row 2", "'7O'"]
    lines = str(refusal.value).splitlines()[1:]
    for number, (line, cause) in enumerate(zip(lines, causes, strict=True), start=3):
        assert line.startswith(f"  row {number}: ")
        assert cause in line


def test_case_and_spaces_make_no_new_class_or_person(study):
    manifest = study({(2, "label"): " \uff43\uff4e", (3, "label"): "Ad ", (4, "subject"): "P0"})
    assert manifest.classes == ("CN", "AD")
    assert manifest.rows["label"].tolist() == ["CN", "AD"] * 10
    assert manifest.rows["subject"].nunique() == 19
    assert "count as one person" in manifest.notes[0]


def test_leading_zeros_are_kept_and_never_guessed_away(study):
    assert study({(2, "subject"): "007"}).rows["subject"][0] == "007"
    with pytest.raises(DataError, match="row 2: the IDs 007, 7 differ only in zeros"):
        study({(2, "subject"): "007", (3, "subject"): "7"})


@pytest.mark.parametrize(
    "expected",
    [
        ("CN", "EMCI", "MCI", "LMCI", "AD"),
        ("mild", "severe"),
        ("NonDemented", "VeryMildDemented", "MildDemented", "ModerateDemented"),
        ("CDR0", "CDR0.5", "CDR1+"),
        ("-1", "0", "0.5", "2", "10"),
        ("Control", "ALS"),
        ("no", "yes"),
    ],
)
def test_classes_run_from_health_to_disease(expected):
    assert labels.order(reversed(expected)) == expected


def test_the_users_labels_keep_their_case(study):
    assert study(names=("Severe", "Mild")).classes == ("Mild", "Severe")


def test_classes_select_and_order(study):
    manifest = study({(2, "label"): "MCI"}, classes=("ad", "CN"))
    assert manifest.classes == ("AD", "CN")
    assert manifest.left_out == (("row 2", "the label 'MCI' is not in data.classes"),)
    assert manifest.row_numbers == tuple(range(3, 22))


def test_a_typo_is_not_taken_for_a_class_that_was_not_chosen(study):
    with pytest.raises(DataError, match="row 2: the label 'DA'"):
        study({(2, "label"): "DA"}, classes=("CN", "AD"))
    with pytest.raises(DataError, match=r"lists MCI, which no row has\. The labels are CN, AD"):
        study(classes=("CN", "MCI"))


def test_a_rare_label_needs_to_be_asked_for(study):
    with pytest.raises(DataError, match="row 2: the label 'unclear' belongs to only 1 person"):
        study({(2, "label"): "unclear"})
    assert len(study({(2, "label"): "FTD"}, classes=("CN", "AD", "FTD")).rows) == 20


def test_numeric_labels_from_the_command_line_match_any_spelling(study, tmp_path):
    study({(2, "label"): "0.0", (3, "label"): "0,50"}, names=("0", "0.5"))
    config = load(["data=table", f"data.table={tmp_path / 't.csv'}", "data.classes=[0.5,0]"])
    manifest = sources.read(config.data)
    assert manifest.classes == ("0.5", "0")
    assert manifest.rows["label"].tolist() == ["0", "0.5"] * 10


def test_one_class_is_refused(study):
    with pytest.raises(DataError, match="Every row has the label 'CN'"):
        study(names=("CN", "cn"))
    assert study(names=("CN", "cn"), classes=("CN", "AD"), partial=True).classes == ("CN", "AD")


@pytest.mark.parametrize("feature", ["Label", "subject", "image"])
def test_the_label_and_ids_are_no_features(study, feature):
    with pytest.raises(ConfigError, match=f"must not include {feature}"):
        study(features=("age", feature))


def test_nor_are_they_under_another_name(study):
    with pytest.raises(DataError, match="dx: it repeats the label"):
        study({(row, "dx"): ("cn", "ad")[row % 2] for row in range(2, 22)}, features=("dx",))


def test_a_missing_feature_stops_only_a_model_that_reads_it(study):
    with pytest.raises(DataError, match="no column named:\n  'weight'"):
        study(features=("weight",))
    assert study(features=("weight",), with_features=False).features.shape == (20, 0)


def test_sites_are_read_if_present_and_then_needed_for_all(study):
    assert set(study().rows["site"]) == {""}
    sites = {(row, "site"): "NA" if row % 2 else "na" for row in range(2, 22)}
    assert set(study(sites).rows["site"]) == {"NA"}
    assert set(study(sites, columns={"site": None}).rows["site"]) == {""}
    with pytest.raises(DataError, match="row 9: has no site"):
        study({**sites, (9, "site"): ""})
    with pytest.raises(DataError, match=r"data\.columns\.site=NAME"):
        study(columns={"site": "hospital"})


def test_file_names_keep_their_spaces_and_accents_and_may_come_from_windows(study, write):
    write(name := "a/e\u0301  b.png")
    assert study({(2, "image"): " " + name.replace("/", "\\")}).rows["image"][0] == name


def test_the_covid_cohort_is_read_as_its_authors_left_it(real_data):
    config = load(["data=covid_cxr", f"data.root={real_data / 'covid-cxr'}"])
    manifest = sources.read(config.data)
    assert config.partition.name == "site"
    assert manifest.classes == ("mild", "severe")
    assert manifest.features.shape == (1589, 23)
    sizes = manifest.rows["site"].value_counts().to_dict()
    assert sizes == {"A": 120, "B": 104, "C": 151, "D": 139, "E": 101, "F": 974}
    assert (manifest.rows["label"] == "severe").sum() == 748


@pytest.mark.parametrize("feature", ["Death", "row_number", "Prognosis", "ImageFile"])
def test_the_covid_cohorts_outcomes_and_ids_are_no_features(read, feature):
    with pytest.raises(ConfigError, match=f"must not include {feature}"):
        read("covid_cxr", features=("Age", feature))


@pytest.mark.parametrize(
    "ids",
    [
        ("OAS1_0061_MR1", "OAS1_0061_MR2"),
        ("011_S_0002_bl", "011_S_0002_m06"),
        ("sub-7_ses-1", "sub-7_ses-2"),
        ("sub-7_run-1", "sub-7_acq-fast_run-2"),
    ],
)
def test_ids_of_scans_are_not_taken_for_people(study, ids):
    with pytest.raises(DataError, match=r"(?s)row 2: .*scans of one person.*row 3: "):
        study({(2, "subject"): ids[0], (3, "subject"): ids[1]})
    assert len(study({(2, "subject"): ids[0], (3, "subject"): "b_sub-7"}).rows) == 20


@pytest.mark.parametrize(
    "expected",
    [
        ("non-COVID", "COVID"),
        ("no cancer", "cancer"),
        ("A-", "A+"),
        ("MCInc", "MCIc"),
        ("stable", "progressive"),
        ("Non Demented", "Very mild Dementia", "Mild Dementia", "Moderate Dementia"),
    ],
)
def test_the_positive_class_is_the_one_with_the_finding(expected):
    assert labels.order(reversed(expected)) == expected


def test_a_missing_site_is_no_site_of_its_own(study):
    sites = {(row, "site"): "Oslo" for row in range(2, 22)} | {(5, "site"): "#N/A"}
    with pytest.raises(DataError, match="row 5: has no site"):
        study(sites)


def test_a_split_that_is_not_followed_is_reported(study):
    assert "'Split' is not used" in study({(2, "Split"): "test"}).notes[0]


@pytest.mark.parametrize(
    ("source", "setting", "named"),
    [
        ("adni", {"columns": {"label": "DX_bl"}}, "data.columns.label"),
        ("oasis", {"columns": {"site": "scanner"}}, "data.columns.site"),
        ("folder", {"table": "labels.csv"}, "data.table"),
        ("table", {"people": 40}, "data.people"),
    ],
)
def test_a_setting_that_the_source_would_ignore_is_refused(read, source, setting, named):
    with pytest.raises(ConfigError, match=named):
        read(source, **setting)


def test_a_name_that_starts_with_a_tilde_is_only_a_name(read):
    with pytest.raises(DataError, match=r"Cannot read .*~\$scans.xlsx"):
        read("table", table="~$scans.xlsx")


def test_a_feature_without_any_value_is_reported(study):
    manifest = study({(2, "apoe4"): "NA"}, features=("age", "apoe4"))
    assert manifest.notes == ("Features that nobody has a value for: apoe4.",)


def test_the_label_in_another_code_is_no_feature(write, read):
    def study(rows):
        table = write("t.csv", [["subject", "label", "dx"], *rows])
        return read("table", table=str(table), columns={"image": None}, features=("dx",))

    rows = [[f"p{i}", ("CN", "AD")[i % 2], i % 2 if i else ""] for i in range(40)]
    with pytest.raises(DataError, match="must not include dx: it is the label"):
        study(rows)
    assert len(study([*rows, ["q", "CN", 1]]).rows) == 41
