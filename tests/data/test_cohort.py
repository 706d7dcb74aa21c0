from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fedad.config.schema import Partition
from fedad.data.cohort import Cohort
from fedad.data.holdout import independent_roles
from fedad.data.manifest import Manifest
from fedad.data.people import gather
from fedad.data.splitting import SplitSettings, split, split_site, subset
from fedad.errors import ConfigError, DataError

IID, SITE = Partition("iid"), Partition("site")
SKEWED, EQUAL = Partition("dirichlet", 0.3, False), Partition("dirichlet", 0.3, True)


def manifest(labels, sites="", subjects=None):
    labels = list(labels)
    subjects = [f"p{n:05}" for n in range(len(labels))] if subjects is None else subjects
    rows = pd.DataFrame({"subject": subjects, "site": sites, "label": labels})
    rows["image"] = [f"{n}.png" for n in rows.index]
    return Manifest(rows, pd.DataFrame(index=rows.index), tuple(sorted(set(labels))), Path())


def cohort(data, fingerprints=None, **settings):
    config = SplitSettings(**{"clients": 3} | settings)
    return split(data, fingerprints or [""] * len(data.rows), config)


def study(seed, people=None):
    """Repeat visits, changing labels, uneven sites and a few copied images."""
    rng = np.random.default_rng(seed)
    people = people or rng.integers(60, 200)
    owner = np.repeat(np.arange(people), rng.integers(1, 4, people))
    labels = rng.choice(list("abc"), people, p=[0.5, 0.3, 0.2])[owner]
    labels[rng.random(len(owner)) < 0.05] = "c"
    sites = rng.choice(list("XYZ"), people, p=[0.55, 0.25, 0.2])[owner]
    fingerprints = np.arange(len(owner)).astype(str)
    fingerprints[rng.choice(len(owner), 4)] = rng.choice(fingerprints, 4)
    return manifest(labels, sites, [f"p{n}" for n in owner]), fingerprints.tolist()


def table(rows, *columns):
    return pd.crosstab(*(rows[column] for column in columns))


@pytest.mark.parametrize("partition", [IID, SKEWED, EQUAL, SITE], ids=str)
@pytest.mark.parametrize("seed", range(8))
def test_nobody_and_no_image_is_in_two_roles_or_at_two_clients(seed, partition):
    data, prints = study(seed)
    fold = [None, 0, 3][seed % 3]
    made = cohort(data, prints, seed=seed, fold=fold, partition=partition, clients=1 + 4 * seed)
    rows = made.rows.assign(fingerprint=prints)
    for key in ("subject", "fingerprint"):
        assert rows.groupby(key)[["role", "client"]].nunique().max(axis=None) == 1
    assert all(len(made.indices("train", client)) for client in made.clients)
    dealt = [made.indices(role, at) for role in ("train", "val", "test") for at in made.clients]
    assert sorted(np.concatenate(dealt)) == list(rows.index)


@pytest.mark.parametrize("fold", [None, 2])
@pytest.mark.parametrize("seed", range(3))
def test_roles_depend_on_the_people_the_seed_and_the_fold_alone(seed, fold):
    data, prints = study(seed)
    expected = cohort(data, prints, fold=fold).rows
    order = np.random.default_rng(seed).permutation(len(prints))
    rows = data.rows.iloc[order].reset_index(drop=True).assign(image="elsewhere")
    moved = replace(data, rows=rows, classes=data.classes[::-1])
    shuffled = cohort(moved, [f"new {prints[row]}" for row in order], fold=fold).rows
    for column in ("role", "client"):
        assert shuffled[column].tolist() == expected[column].iloc[order].tolist()
    for settings in ({"clients": 7}, {"partition": SITE}, {"partition": EQUAL}):
        assert cohort(data, prints, fold=fold, **settings).rows["role"].equals(expected["role"])
    assert not cohort(data, prints, fold=fold, seed=1).rows["role"].equals(expected["role"])


@pytest.mark.parametrize("sites", [1, 4, 25])
@pytest.mark.parametrize("fold", [None, 1])
def test_roles_keep_their_shares_of_every_label_and_site(sites, fold):
    rng = np.random.default_rng(sites)
    data = manifest(
        rng.choice(list("abc"), 600, p=[0.6, 0.3, 0.1]), rng.integers(sites, size=600).astype(str)
    )
    rows = cohort(data, fold=fold).rows
    for keys, slack in (("site", 1), (["site", "label"], 2)):
        counts = rows.groupby(keys)["role"].value_counts().unstack(fill_value=0)
        fair = np.outer(counts.sum(axis=1), [0.2, 0.1])
        assert abs(counts[["test", "val"]] - fair).max(axis=None) < slack


def test_many_small_sites_favour_no_label():
    data = manifest("aaaaaaabbc" * 1000, np.repeat(np.arange(1000), 10).astype(str))
    counts = table(cohort(data).rows, "role", "label")
    assert counts.sum(axis=1).to_dict() == {"train": 7000, "val": 1000, "test": 2000}
    assert abs(counts.div(counts.sum(axis=1), axis=0) - [0.7, 0.2, 0.1]).max(axis=None) < 0.04


@pytest.mark.parametrize("fold", [None, 0, 4])
def test_a_site_alone_gives_its_people_the_same_roles(fold):
    data, _ = study(0)
    for _, own in cohort(data, fold=fold).rows.groupby("site"):
        alone = manifest(own["label"], own["site"].tolist(), own["subject"].tolist())
        assert cohort(alone, fold=fold).rows["role"].tolist() == own["role"].tolist()


@pytest.mark.parametrize(("seed", "folds"), [(0, 5), (1, 5), (2, 2), (3, 3), (4, 10)])
def test_the_folds_test_everybody_once(seed, folds):
    data, prints = study(seed)
    made = (cohort(data, prints, fold=fold, folds=folds, seed=seed) for fold in range(folds))
    tested = [each.indices("test") for each in made]
    assert sorted(np.concatenate(tested)) == list(data.rows.index)


@pytest.mark.parametrize("seed", range(10))
def test_every_site_trains_and_one_of_ten_fills_every_role(seed):
    sizes = {"one": 1, "two": 2, "ten": 10, "large": 57}
    data = manifest("ab" * 35, np.repeat(list(sizes), list(sizes.values())))
    made = cohort(data, seed=seed, partition=SITE)
    assert made.clients == tuple(sorted(sizes))
    assert made.notes[0] == "Sites of one person, who always trains and is never tested: one."
    counts = table(made.rows, "client", "role")
    assert counts.loc[["ten", "large"]].min(axis=None) >= 1
    for fold in (None, seed % 5):
        rows = cohort(data, seed=seed, fold=fold, partition=SITE).rows
        assert table(rows, "client", "role")["train"].min() >= 1


@pytest.mark.parametrize("seed", range(10))
def test_without_sites_a_label_of_three_is_in_every_role(seed):
    rows = cohort(manifest("ab" * 33 + "accc"), seed=seed).rows
    assert table(rows, "label", "role").loc["c"].tolist() == [1, 1, 1]


@pytest.mark.parametrize("fold", [None, 0])
def test_many_small_sites_still_add_up_to_the_shares(fold):
    rows = cohort(manifest("ab" * 500, [f"s{n // 4}" for n in range(1000)]), fold=fold).rows
    shares = rows["role"].value_counts(normalize=True)
    assert shares[["train", "val", "test"]].tolist() == pytest.approx([0.7, 0.1, 0.2], abs=0.03)


@pytest.mark.parametrize("fold", [None, 1])
def test_a_few_small_sites_fill_every_role_whatever_the_lot(fold):
    data = manifest("ab" * 7 + "a", np.repeat(list("XYZ"), 5))
    for seed in range(25):
        counts = table(cohort(data, seed=seed, fold=fold, partition=SITE).rows, "client", "role")
        assert set(counts) == {"train", "val", "test"}
        assert counts["train"].min() >= 1


def test_sites_of_one_are_split_as_one_pool():
    made = cohort(manifest("ab" * 10, [f"s{n}" for n in range(20)]))
    counts = table(made.rows, "role", "label")
    assert counts.loc[["train", "val", "test"]].to_numpy().tolist() == [[7, 7], [1, 1], [2, 2]]
    assert made.notes[0].endswith("and 9 more.")  # only the 14 who train are never tested


@pytest.mark.parametrize("seed", range(60))
def test_a_tiny_cohort_splits_soundly_or_says_why_not(seed):
    rng = np.random.default_rng(seed)
    people = rng.integers(1, 12)
    data = manifest(rng.choice(list("abc"), people), rng.choice(list("XYZ"), people))
    partition = [IID, SKEWED, EQUAL, SITE][seed % 4]
    try:
        rows = cohort(data, fold=[None, None, 4][seed % 3], partition=partition, clients=2).rows
    except (ConfigError, DataError) as error:
        assert any(key in str(error) for key in ("data.c", "clients=", "partition="))
    else:
        training = rows[rows["role"] == "train"]
        assert set(rows["role"]) == {"train", "val", "test"}
        assert set(training["label"]) == set(data.classes)
        assert set(training["client"]) == set(rows["client"])


def moved(data, column, **settings):
    """How many people change when the last one is removed."""
    fewer = subset(data, np.arange(len(data.rows) - 1))
    before, after = (cohort(each, **settings).rows[column] for each in (fewer, data))
    return (before != after[:-1]).sum()


@pytest.mark.parametrize("sites", [[""], list("XYZ")])
@pytest.mark.parametrize("fold", [None, 3])
def test_one_more_person_moves_a_handful(sites, fold):
    roles, clients = [], []
    for seed in range(12):
        rng = np.random.default_rng(seed)
        ids = [f"p{n}" for n in rng.permutation(197)]
        data = manifest(rng.choice(list("abc"), 197), rng.choice(sites, 197), ids)
        roles.append(moved(data, "role", seed=seed, fold=fold))
        clients.append(moved(data, "client", seed=seed, partition=[IID, SKEWED][seed % 2]))
    assert max(roles) <= 6
    assert np.mean(roles) < 3
    assert np.mean(clients) < 8


def test_a_seed_draws_the_same_people_in_every_release():
    rows = cohort(manifest("ab" * 10)).rows
    assert "".join(role[:2] for role in rows["role"]) == "trtrtrvatrtrtrtrtrtrtrtrtrtetetrvatetetr"


def test_an_independent_role_depends_on_nobody_else():
    names = [f"p{n}" for n in range(5000)]
    ids = gather(pd.DataFrame({"subject": names, "site": "", "label": "a"}), [""] * 5000)
    roles = independent_roles(ids, seed=0)
    assert np.bincount(roles) / 5000 == pytest.approx([0.7, 0.1, 0.2], abs=0.02)
    assert [independent_roles(ids.only([one]), 0)[0] for one in range(50)] == roles[:50].tolist()
    assert (independent_roles(ids, seed=1) == roles).mean() == pytest.approx(0.54, abs=0.03)
    assert (sum(independent_roles(ids, 0, fold, 3) == 2 for fold in range(3)) == 1).all()


def test_a_large_site_has_a_rare_label_in_every_role():
    for seed in range(20):
        rows = cohort(manifest("ab" * 30 + "ccc", "X"), seed=seed).rows
        assert table(rows, "label", "role").loc["c"].tolist() == [1, 1, 1]


def with_roles(data, roles):
    return replace(data, rows=data.rows.assign(role=roles))


def test_a_role_column_moves_nobody():
    roles = ["train"] * 20 + ["val"] * 4 + ["test"] * 16
    data = with_roles(manifest("ab" * 20, ["X"] * 24 + ["Y"] * 16), roles)
    for settings in ({"seed": 1}, {"seed": 2, "partition": SKEWED}, {"partition": SITE}):
        assert cohort(data, **settings).rows["role"].tolist() == roles
    assert cohort(data, partition=SITE).training_clients == ("X",)


def test_a_role_column_without_val_takes_an_eighth_of_train():
    data = with_roles(manifest("ab" * 50), ["train"] * 80 + ["test"] * 20)
    rows = cohort(data).rows
    assert rows.index[rows["role"] == "test"].tolist() == list(range(80, 100))
    assert table(rows, "role", "label").loc["val"].tolist() == [5, 5]


@pytest.mark.parametrize(
    ("subjects", "prints", "roles", "settings", "message"),
    [
        ("aacdef", "123456", "train test train val test train", {}, "a: test and train"),
        ("abcdef", "113456", "train test train val test train", {}, "a, b: test and train"),
        ("abcdef", "123456", "train train train val val train", {}, "nobody .* the role test"),
        ("abcdef", "123456", "train test train val test train", {"fold": 1}, "fold=null"),
        ("abcdef", "123456", "train test train val test train", {"roles_from": "x"}, "use one"),
    ],
)
def test_a_role_column_that_cannot_hold_is_refused(subjects, prints, roles, settings, message):
    data = with_roles(manifest("aaabbb", subjects=list(subjects)), roles.split())
    with pytest.raises((ConfigError, DataError), match=message):
        cohort(data, list(prints), **settings)


@pytest.mark.parametrize("partition", [IID, SKEWED, EQUAL, SITE], ids=str)
def test_a_test_site_is_the_test_set_and_moves_nobody_else(partition):
    data, _ = study(1)
    unseen = data.rows["site"] == "Y"
    made = cohort(data, test_site="y", partition=partition)
    assert (made.rows["role"] == "test").equals(unseen)
    assert made.clients == (*made.training_clients, "Y")
    assert set(made.rows["client"][unseen]) == {"Y"}
    other = replace(data, rows=data.rows.assign(label=data.rows["label"].mask(unseen, "a")))
    other = subset(other, np.flatnonzero(~unseen | (data.rows.index % 2 == 0)))
    again = cohort(other, test_site="Y", partition=partition).rows
    for column in ("role", "client"):
        assert again[column][again["site"] != "Y"].tolist() == made.rows[column][~unseen].tolist()


@pytest.mark.parametrize("partition", [IID, SITE], ids=str)
def test_people_and_images_shared_with_a_test_site_do_not_train(partition):
    subjects = [f"p{n}" for n in range(60)]
    apart = cohort(manifest("ab" * 30, list("XYZ" * 20), subjects), test_site="Z").rows
    subjects[2] = "p0"
    prints = ["", "same", "", "", "", "same"] + [""] * 54
    data = manifest("ab" * 30, list("XYZ" * 20), subjects)
    made = cohort(data, prints, test_site="Z", partition=partition)
    assert made.rows["role"].equals(apart["role"].drop([0, 1]))
    (note,) = (note for note in made.notes if "left out" in note)
    assert (note.names, note.important) == (("p0", "p1"), True)


@pytest.mark.parametrize("settings", [{}, {"fold": 2, "folds": 3}, {"test_site": "Z"}], ids=str)
@pytest.mark.parametrize("column", [False, True])
def test_a_deployed_site_gives_the_roles_of_a_simulation(settings, column):
    data, _ = study(2, people=200)
    if column:
        settings = {key: value for key, value in settings.items() if key == "test_site"}
        data = with_roles(data, np.where(data.rows["subject"].str[-1] == "1", "test", "train"))
    whole = cohort(data, **settings).rows
    for site, expected in whole.groupby("site"):
        own = subset(data, np.flatnonzero(data.rows["site"] == site))
        unseen = site == settings.get("test_site")
        alone = split_site(own, [""] * len(own.rows), SplitSettings(**settings), site, unseen)
        assert alone.rows["role"].tolist() == expected["role"].tolist()


def test_only_a_site_without_val_rows_draws_some_whether_simulated_or_deployed():
    data = manifest("ab" * 60, ["X"] * 60 + ["Y"] * 60)
    given = ["test"] * 10 + ["val"] * 10 + ["train"] * 40 + ["test"] * 10 + ["train"] * 50
    data = with_roles(data, given)
    roles = cohort(data).rows["role"].tolist()
    assert roles[:70] == given[:70]
    assert set(roles[70:]) == {"train", "val"}
    alone = split_site(subset(data, np.arange(60, 120)), [""] * 60, SplitSettings(), "Y")
    assert alone.rows["role"].tolist() == roles[60:]


def test_a_number_is_stratified_by_each_sites_own_quartiles():
    data = manifest(map(str, range(160)), ["X"] * 80 + ["Y"] * 80)
    data = replace(data, classes=(), task="regression")
    roles = cohort(data).rows["role"]
    assert (roles == "test").to_numpy().reshape(8, 20).sum(axis=1).tolist() == [4] * 8
    alone = split_site(subset(data, np.arange(80)), [""] * 80, SplitSettings(), "X")
    assert alone.rows["role"].equals(roles[:80])


def test_copies_chain_people_together_and_are_reported():
    subjects = ["ann", "bob", "bob", "cy", *(f"p{n}" for n in range(30))]
    data = manifest("aaab" + "ab" * 15, ["X", "X", "X", "Y"] + ["X", "Y", "Y"] * 10, subjects)
    made = cohort(data, ["1", "1", "2", "2"] + [""] * 30, partition=SITE)
    assert made.rows["role"][:4].nunique() == 1
    assert set(made.rows["client"][:4]) == {"X"}
    assert made.rows["site"][3] == "Y"
    assert [note.rpartition(": ")[2] for note in made.notes] == [
        "ann = bob, bob = cy.",
        "bob = cy.",
        "cy.",
    ]
    assert "conflicting labels" in made.notes[1]
    assert "several sites" in made.notes[2]


def test_a_label_that_changes_is_kept_and_reported():
    data = manifest("aab" + "ab" * 15, subjects=["ann"] * 3 + [f"p{n}" for n in range(30)])
    made = cohort(data)
    assert made.rows["label"][:3].tolist() == list("aab")
    assert made.notes == (
        "People whose label changes between scans, stratified by their commonest: ann.",
    )


def test_iid_clients_are_alike():
    rows = cohort(manifest("aaabbc" * 50), clients=7).rows
    for _, own in rows.groupby("role"):
        counts = table(own, "client", "label")
        assert (counts.max() - counts.min()).max() <= 1
        assert np.ptp(counts.sum(axis=1)) <= 1


def mixes(rows, role):
    counts = table(rows[rows["role"] == role], "client", "label")
    return counts.div(counts.sum(axis=1), axis=0)


@pytest.mark.parametrize("equal", [False, True])
def test_alpha_sets_the_skew_and_held_out_people_share_it(equal):
    data = manifest("aaabbc" * 500)
    skews = []
    for alpha in (0.1, 1.0, 1000.0):
        rows = cohort(data, clients=6, partition=Partition("dirichlet", alpha, equal)).rows
        skews.append(abs(mixes(rows, "train") - [1 / 2, 1 / 3, 1 / 6]).mean(axis=None))
        counts = {role: table(own, "client", "label") for role, own in rows.groupby("role")}
        assert abs(counts["test"] - counts["train"] * 2 / 7).max(axis=None) <= 3
        assert abs(counts["val"] - counts["train"] / 7).max(axis=None) <= 3
    assert skews[0] > skews[1] > 0.05 > skews[2]


@pytest.mark.parametrize("alpha", [1e-6, 0.05, 0.5, 1e9])
@pytest.mark.parametrize("clients", [3, 7, 40])
def test_equal_sizes_are_equal_at_any_alpha(alpha, clients):
    data = manifest("aaabbc" * 100)
    rows = cohort(data, clients=clients, partition=Partition("dirichlet", alpha, True)).rows
    counts = table(rows, "client", "role")
    assert abs(counts["train"] - 420 / clients).max() <= 2
    assert counts.min(axis=None) >= 1


@pytest.mark.parametrize("partition", [IID, EQUAL, Partition("dirichlet", 1e-6, False)], ids=str)
def test_as_many_clients_as_people(partition):
    made = cohort(manifest("aab" * 10), clients=21, partition=partition)
    assert [len(made.indices("train", client)) for client in made.clients] == [1] * 21
    assert made.clients[:2] == ("client-01", "client-02")
    assert made.notes[0].startswith("Clients with nobody in the validation set")


def test_a_large_federation():
    made = cohort(manifest("aaabc" * 10_000), clients=100, partition=SKEWED)
    assert made.rows["role"].value_counts().tolist() == [35_000, 10_000, 5_000]
    assert table(made.rows, "client", "role").min(axis=None) >= 1


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (manifest("ab"), {}, "found 2, need 3.*data.columns.subject"),
        (manifest("abab"), {"fold": 0}, "fold=0: found 4, need 5"),
        (manifest("ab" * 5), {"clients": 8}, "clients=8, but only 6"),
        (manifest("ab" * 5), {"partition": SITE}, "partition=site.*data.columns.site"),
        (manifest("ab" * 5, ["X"] * 9 + [""]), {"partition": SITE}, "have none:\n  p00009"),
        (manifest("ab" * 5, list("QRSTUVWXYZ")), {"fold": 0}, "too small.*data.columns.site=null"),
        (manifest("ab" * 5, list("QRSTUVWXYZ")), {"partition": SITE}, "too small.*partition=iid"),
        (manifest("ab" * 5), {"test_site": "X"}, "names no sites"),
        (manifest("ab" * 5, "X"), {"test_site": "X"}, "only site"),
        (manifest("ab" * 5, list("XY" * 5)), {"test_site": "Q"}, "one of the sites: X, Y"),
        (replace(manifest("ab" * 5), classes=("a", "b", "c")), {}, "label c.*data.classes"),
    ],
)
def test_what_cannot_be_split_names_the_key(data, settings, message):
    with pytest.raises((ConfigError, DataError), match=message):
        cohort(data, **settings)


@pytest.mark.parametrize(
    ("roles", "clients", "message"),
    [
        (["train", "test"], ["A", "A"], "more than one role: ann"),
        (["train", "train"], ["A", "B"], "more than one client: ann"),
        (["train", "train"], ["A", None], "Unknown client"),
        (["dev", "dev"], ["A", "A"], "Unknown role"),
    ],
)
def test_a_leaking_cohort_cannot_be_built(roles, clients, message):
    with pytest.raises(DataError, match=message):
        Cohort(pd.DataFrame({"subject": "ann", "role": roles, "client": clients}), ("A", "B"))
