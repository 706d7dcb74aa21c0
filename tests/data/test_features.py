import msgspec
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fedad.data.features import Summary, TableEncoder, summarize
from fedad.errors import DataError

NA = np.nan


def fit(*clients, clip=None):
    return TableEncoder.fit([summarize(pd.DataFrame(client)) for client in clients], clip)


def encode(encoder, **columns):
    return encoder.transform(pd.DataFrame(columns))


def test_hand_computed_numbers_and_categories():
    encoder = fit(
        {"age": [60.0, NA], "sex": ["F", "M"]}, {"age": [80.0, NA], "sex": ["F", "F"]}, clip=3
    )
    encoded = encode(encoder, sex=["M", "F", "X", None], age=[75, 200, 0, NA])
    assert (encoder.columns, encoder.numeric, encoder.width) == (("age", "sex"), ("age",), 4)
    assert encoded.dtype == np.float32
    assert encoded.tolist() == [
        [0.5, 0, 0, 1],
        [3, 0, 1, 0],
        [-3, 0, 0.75, 0.25],
        [0, 1, 0.75, 0.25],
    ]


@pytest.mark.parametrize("offset", [0, -1e6, 1e12])
@pytest.mark.parametrize("seed", range(3))
def test_clients_sums_give_the_pooled_scale_at_any_offset(seed, offset):
    rng = np.random.default_rng(seed)
    parts = [rng.uniform(0, 1, size) + offset + shift for shift, size in enumerate([1, 5, 40, 300])]
    pooled = np.concatenate(parts)
    centred = pooled - offset
    encoded = encode(fit(*({"x": part} for part in parts)), x=pooled)
    assert_allclose(encoded[:, 0], (centred - centred.mean()) / centred.std(), atol=1e-3)


@pytest.mark.parametrize("size", [12, 100, 1000])
@pytest.mark.parametrize(("mean", "deviation", "slip"), [(1.1, 0.2, 105), (7.45, 0.04, 4.53)])
def test_a_gross_outlier_does_not_flatten_the_column(size, mean, deviation, slip):
    clean = np.random.default_rng(size).normal(mean, deviation, size)
    encoder = fit({"x": [*clean, slip]}, clip=5)
    assert_allclose(encode(encoder, x=clean)[:, 0], (clean - clean.mean()) / clean.std(), atol=1e-5)
    assert abs(encode(encoder, x=[slip]).item()) == 5


def test_a_rare_flag_is_no_outlier():
    assert_allclose(encode(fit({"x": [0.0] * 99 + [1.0]}), x=[1]), [[99**0.5]], rtol=1e-6)


def test_an_input_that_training_left_still_stays_still():
    training = pd.DataFrame(
        {"whole": [1.0, 2, 3], "same": 0.1, "none": NA, "word": "A", "gaps": [0.1, 0.1, NA]}
    )
    encoder = fit(training, training[:2])
    seen = encoder.transform(training)
    later = pd.DataFrame(
        {"whole": [NA, 9], "same": [NA, 5], "none": [3, "B"], "word": [None, "B"], "gaps": [7, NA]}
    )
    still = np.ptp(seen, axis=0) == 0
    assert still.tolist() == [False, True, True, True, True, False]
    assert_array_equal(encoder.transform(later)[:, still], seen[:2, still])


@pytest.mark.parametrize("blank", [NA, None, pd.NA])
def test_a_wholly_missing_row_is_the_mean_and_its_flags(blank):
    encoder = fit({"x": [1.0, 3, NA], "c": ["A", None, "B"]})
    assert encode(encoder, x=[blank], c=[blank]).tolist() == [[0, 1, 0.5, 0.5, 1]]


def test_a_client_without_a_column_s_values_defers_to_the_others():
    encoder = fit({"c": [NA, NA]}, {"c": ["B"]}, {"c": pd.array(["A"], "string")})
    assert encode(encoder, c=["A", "B"]).tolist() == [[1, 0, 0], [0, 1, 0]]


def test_summaries_and_encoders_survive_json():
    frame = pd.DataFrame({"z": [1.5, NA, 2.25], "c": ["B", "A", None], "none": NA})
    summary = msgspec.json.decode(msgspec.json.encode(summarize(frame)), type=Summary)
    encoder = TableEncoder.fit([summary], 3.0)
    assert msgspec.json.decode(msgspec.json.encode(encoder), type=TableEncoder) == encoder
    assert encoder == fit(frame, clip=3.0)
    assert encoder.transform(frame[:0]).shape == (0, encoder.width)


def test_a_summary_holds_counts_and_sums_in_any_row_order():
    frame = pd.DataFrame({"x": [1.0, 2.0, 6.0, NA], "c": ["B", "A", "B", "B"]})
    assert msgspec.to_builtins(summarize(frame))["columns"] == {
        "x": {"missing": 1, "moments": {"count": 3, "total": 9, "squares": 14}, "categories": {}},
        "c": {"missing": 0, "moments": None, "categories": {"A": 1, "B": 3}},
    }
    assert msgspec.json.encode(summarize(frame[::-1])) == msgspec.json.encode(summarize(frame))


@pytest.mark.parametrize(
    ("clients", "message"),
    [
        ([{"x": [1.0]}, {"x": ["A"]}], "'x' holds numbers at one client and text at another"),
        ([{"x": [1.0]}, {"y": [1.0]}], "differ in data.features: x, y"),
        ([{"x": [1.0, np.inf]}], "'x' must hold numbers.*'inf'"),
        ([{"x": [f"id{n}" for n in range(201)]}], "'x' has 201 categories"),
    ],
)
def test_unusable_training_tables_are_refused(clients, message):
    with pytest.raises(DataError, match=message):
        fit(*clients)


def test_unusable_later_tables_are_refused():
    encoder = fit({"x": [1.0, 2.0]})
    with pytest.raises(DataError, match="lacks columns that the model reads:\n  x"):
        encode(encoder, y=[1.0])
    with pytest.raises(DataError, match="but has 'old'"):
        encode(encoder, x=["old"])
