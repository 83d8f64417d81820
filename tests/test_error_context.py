import pickle

import numpy as np
import pytest

import batchwire as bw
from batchwire.errors import DamagedImageError, faults_in


def test_places_are_said_from_the_outermost_in():
    error = bw.FormatError("it is cut short").at('"a.png"').at(key=("next", "x")).at(sample=3, stage="stage 1, Pad")
    assert str(error) == 'sample 3, stage 1, Pad: ("next", "x"): "a.png": it is cut short'
    assert error.args == (str(error),)
    assert (type(error), error.sample, error.key, error.stage) == (bw.FormatError, 3, ("next", "x"), "stage 1, Pad")


def test_a_key_or_a_sample_is_not_said_twice():
    error = bw.SchemaError("no").at(key=("x",))
    assert str(error.at(key=("x",))) == '"x": no'
    assert str(error.at(sample=2, stage='read "x"')) == 'sample 2, read "x": no'
    assert str(error.at(sample=2, stage='read "y", "x"')) == 'sample 2, read "y", "x": "x": no'
    assert str(error.at(sample=2).at('sample 2 (in "f")', sample=2)) == 'sample 2 (in "f"): "x": no'
    assert str(error) == '"x": no'


def test_an_error_keeps_its_context_through_pickling():
    error = pickle.loads(pickle.dumps(bw.SchemaError("no").at(sample=4, key=("x",))))
    assert (str(error), error.sample, error.key) == ('sample 4: "x": no', 4, ("x",))
    assert str(error.at("sample 4 of many", sample=4)) == 'sample 4 of many: "x": no'


def test_damage_stays_damage_whatever_it_was_wrapped_in():
    wrapper = bw.SchemaError("no")
    wrapper.__cause__ = DamagedImageError("cut short")
    assert isinstance(wrapper.at(sample=0), bw.FormatError)


def test_a_loaders_error_carries_the_sample_the_key_and_the_stage():
    samples = [{"x": np.zeros(3 if row == 5 else 2), "y": row} for row in range(8)]
    with pytest.raises(bw.SchemaError) as caught:
        list(bw.Loader(samples, 4))
    assert (caught.value.sample, caught.value.key, caught.value.stage) == (5, ("x",), 'read "x", "y"')


@pytest.mark.parametrize("faulty", [[], [0], [10], [3, 4, 9], list(range(11))])
def test_the_search_finds_exactly_the_rows_that_fail_alone(faulty):
    def attempt(part):
        met = [row for row in faulty if part.start <= row < part.stop]
        return ValueError(*met) if met else None

    found = faults_in(slice(0, 11), ValueError(), attempt)
    assert [(row, error.args) for row, error in found] == [(row, (row,)) for row in faulty]
