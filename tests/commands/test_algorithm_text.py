from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tapwise as tw
from tapwise.io.algorithm_text import parse_algorithm


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("rls", lambda: tw.rls()),
        ("cim_pnmcc:step=0.3,width=1", lambda: tw.cim_pnmcc(step=0.3, width=1)),
        (" CIM-PNMCC : step = 3e-1, ", lambda: tw.cim_pnmcc(step=0.3)),
        ("widely_linear:rls", lambda: tw.widely_linear(tw.rls())),
        ("convex(lms(step=0.1), nlms)", lambda: tw.convex(tw.lms(step=0.1), tw.nlms())),
        (
            "memory_polynomial:rls(forgetting=0.999),order=7,conjugate=true",
            lambda: tw.memory_polynomial(tw.rls(forgetting=0.999), order=7, conjugate=True),
        ),
    ],
)
def test_parsed_algorithm_equals_recipe_call(text, expected):
    assert parse_algorithm(text) == expected()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("nlsm", "did you mean 'nlms'"),
        ("nlms:stpe=1", "did you mean 'step'"),
        ("lms", "no default step"),
        ("nlms:step=-1", "step must be"),
        ("nlms:step=fast", "must be a number"),
        ("nlms:step=0.1,step=0.2", "twice"),
        ("nlms:step=0,5", "cannot read"),
        ("convex:nlms", "wraps 2"),
        ("memory_polynomial:rls,order=3,conjugate=2", "true or false"),
        ("nlms:step=len('a')", "must be a number"),
        ("nlms.mro()", "cannot read"),
        ("with_dc(" * 40 + "rls" + ")" * 40, "nested"),
        ("nlms:step=" + "-" * 1900 + "1", "cannot read|must be a number"),
        ("", "cannot read"),
    ],
)
def test_invalid_text_error_names_remedy(text, message):
    with pytest.raises(tw.ParameterError, match=message):
        parse_algorithm(text)


@given(st.lists(st.sampled_from([*"(),:=-.1e \0", "nlms", "convex", "step", "true"]), max_size=12))
def test_arbitrary_text_is_parsed_or_refused(tokens):
    with suppress(tw.ParameterError):
        assert isinstance(parse_algorithm("".join(tokens)), tw.Algorithm)
