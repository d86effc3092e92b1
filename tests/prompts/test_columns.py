"""Missing cells, columns as numbers, and the operators of a condition."""

import operator

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from basinscope import InputError
from basinscope.prompts.columns import flag_missing, mark_analysis_columns, read_numbers
from basinscope.prompts.selection import select_rows

TABLE = mark_analysis_columns(
    pd.DataFrame(
        {
            "score": ["-1", "2.5", " 10 ", "", "NA", "1e1"],
            "cluster": ["-1", "0", "1", "", "10", "1"],
            "label": ["fact", "Fact", "story", " ", "", "none"],
            "income": [">50K", "<=50K", ">50K", "<=50K", "a!=b", ">50K"],
            "age>30": ["yes", "no", "no", "no", "no", "yes"],
        }
    ),
    ["cluster"],
)


def test_minus_one_is_missing_only_in_an_analysis_column():
    assert np.flatnonzero(flag_missing(TABLE["score"])).tolist() == [3]
    assert np.flatnonzero(flag_missing(TABLE["label"])).tolist() == [3, 4]
    subset = TABLE.iloc[[0, 1, 3]].reset_index(drop=True).assign(other="")
    assert flag_missing(subset["cluster"]).tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("score>2.5", [2, 5]),
        ("Score >= 2.5", [1, 2, 5]),
        ("score<=-1", [0]),
        (["score>-1", "score<10"], [1]),
        (["score>0", "label=story", "label=none"], [2, 5]),
        ("score!=10", [0, 1, 4]),
        ("cluster<2", [1, 2, 5]),
        ("cluster!=1", [1, 4]),
        ("cluster!=7", [1, 2, 4, 5]),
        ("cluster=-1", [0]),
        (["cluster=0", "cluster=1", "cluster!=0"], [2, 5]),
        ("label!=fact", [2, 5]),
        ("label!==fact", [1, 2, 5]),
        (["label!=fact", "label!=story"], [5]),
        ("label!=", [0, 1, 2, 5]),
        ("label=", [3, 4]),
        ("income=>50K", [0, 2, 5]),
        ("income==>50K", [0, 2, 5]),
        ("income=<=50K", [1, 3]),
        ("income!=>50K", [1, 3, 4]),
        ("income=a!=b", [4]),
        ("age>30=yes", [0, 5]),
    ],
)
def test_condition_selects_expected_rows(where, expected):
    assert select_rows(TABLE, where).tolist() == expected


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("income>50K", "write income=>50K"),
        ("score>nan", "needs a number"),
        ("score>", "needs a number"),
        ("label>1", "'label' must hold numbers, and 3 cell"),
        ("label!=fatc", "No prompt has label='fatc'"),
        ("scoer>1", "no column 'scoer'"),
        ("score", "quoted in a shell"),
        ("score>10", "No prompt meets"),
    ],
)
def test_invalid_condition_is_an_error(where, message):
    with pytest.raises(InputError, match=message):
        select_rows(TABLE, where)


@given(st.lists(st.none() | st.floats(allow_nan=False), max_size=8), st.floats(allow_nan=False))
def test_comparisons_agree_with_python_floats(numbers, bound):
    numbers = [*numbers, bound]
    table = pd.DataFrame({"x": ["" if number is None else repr(number) for number in numbers]})
    np.testing.assert_array_equal(read_numbers(table["x"]), np.array(numbers, dtype=float))
    for symbol, compare in {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}.items():
        if expected := [row for row, number in enumerate(numbers) if number is not None and compare(number, bound)]:
            assert select_rows(table, f"x{symbol}{bound!r}").tolist() == expected
        else:
            with pytest.raises(InputError, match="No prompt meets"):
                select_rows(table, f"x{symbol}{bound!r}")
