"""The padasip table of docs/migrating.md, evaluated as it is written."""

import re
from pathlib import Path

import numpy as np
import padasip
import pytest
from numpy.testing import assert_allclose

import tapwise as tw

PAGE = (Path(__file__).parents[2] / "docs/migrating.md").read_text()
ROWS = re.findall(r"^\| `(Filter\w+\(n, .*)\)` \| `(tw\..*)` \|$", PAGE, re.MULTILINE)
RUN_ROW = re.search(r"^\| `(y, e, w = .*)` \| `(run = .*)`, then `(.*)` \|$", PAGE, re.MULTILINE)


def test_table_has_five_equivalent_filters():
    assert len(ROWS) == 5


@pytest.mark.slow  # compiles five filters; the page's example is the quick test
@pytest.mark.parametrize(("padasip_call", "recipe_call"), ROWS)
def test_documented_calls_give_equal_results(padasip_call, recipe_call):
    X = np.random.default_rng(0).standard_normal((100, 3))
    mu = 0.99 if "RLS" in padasip_call else 0.02
    names = {"tw": tw, "X": X, "d": X @ [0.2, 0.1, -0.4], "n": 3, "mu": mu}
    names |= {"eps": 0.1, "order": 2, "ifc": 0.01}
    expected = names | {"f": eval(f"{padasip_call}, w='zeros')", vars(padasip.filters) | names)}
    actual = names | {"f": tw.Filter(eval(recipe_call, names), taps=3, regressors=True)}
    exec(RUN_ROW[1], expected)
    exec(f"{RUN_ROW[2]}; {RUN_ROW[3]}", actual)
    for name in "yew":
        assert_allclose(actual[name], expected[name], atol=1e-9)
