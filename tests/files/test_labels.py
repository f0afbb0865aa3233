"""pandas and xarray inputs, whose labels return on the output."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

from tapwise.labels import copy_labels, unwrap_labels

VALUES = np.arange(10.0).reshape(2, 5)
TIMES = pd.date_range("2024-03-01", periods=5)
FRAME = pd.DataFrame(VALUES.T, TIMES, ["Fz", "Cz"])
ARRAY = xr.DataArray(VALUES.T, {"time": TIMES, "sensor": ["Fz", "Cz"]}, ("time", "sensor"))


@pytest.mark.parametrize("source", [FRAME, FRAME["Fz"], ARRAY, ARRAY.T, ARRAY[:, 0]])
def test_labels_round_trip_with_time_last(source):
    samples = unwrap_labels(source)
    assert_array_equal(samples, VALUES if source.ndim == 2 else VALUES[0])
    assert copy_labels(2 * samples, source).equals(2 * source)


def test_single_output_of_several_inputs_gets_their_index():
    assert copy_labels(VALUES[1], FRAME).equals(pd.Series(VALUES[1], TIMES))
    assert copy_labels(VALUES[1], ARRAY).equals(xr.DataArray(VALUES[1], {"time": TIMES}))


def test_unlabelled_input_and_other_length_are_unchanged():
    assert (
        unwrap_labels(VALUES)
        is copy_labels(VALUES, VALUES)
        is copy_labels(VALUES, FRAME[:3])
        is VALUES
    )


def test_missing_value_becomes_nan():
    frame = pd.DataFrame({"a": pd.array([1, None], "Int64"), "b": [0.5, 2]})
    assert_array_equal(unwrap_labels(frame), [[1, np.nan], [0.5, 2]])
