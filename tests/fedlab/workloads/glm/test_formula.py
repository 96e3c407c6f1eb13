"""The formula language, against patsy."""

import numpy as np
import patsy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from regressions import cohort

from fedlab.core import InputError
from fedlab.data.readers.frames import from_frame
from fedlab.data.table import Column, Table
from fedlab.workloads.glm.design import Design
from fedlab.workloads.glm.formula import columns_of, parse_formula
from fedlab.workloads.glm.frame import frame_of, variables_of

ROWS = cohort(120).rename(columns={"years": "follow up"})


def design_of(text, rows=ROWS):
    formula = parse_formula(text)
    like = Table(np.empty((0, 0)), list[Column]())
    variables = variables_of(from_frame(rows, like, None, False), columns_of(formula.factors))
    frame = frame_of(variables, formula.factors, len(rows))
    levels = {f.name: sorted(frame.levels(f)) for f in formula.factors if frame.levels(f)}
    design = Design(formula, levels)
    return dict(zip(design.names, design.matrix(frame).T, strict=True))


@pytest.mark.parametrize(
    "text",
    [
        "age + C(stage) + ward",
        "0 + ward + C(stage)",
        "age * ward - 1",
        "ward:C(stage)",
        "ward + ward:C(stage) + age:ward",
        "(age + ward + C(sex)) ** 2 - age:ward",
        "ward * C(stage) * C(sex)",
        "ward:C(stage):C(sex) + C(sex):age",
        "(age + dose):(sex + ward)",
        "np.log(dose) + I(age ** 2) + I(-age / 10 - 2 * dose) + I(2 ** -dose ** 0.5)",
    ],
)
def test_columns_and_names_are_those_of_patsy(text):
    found, wanted = design_of(text), patsy.dmatrix(text, ROWS, return_type="dataframe")
    assert found.keys() == {*wanted.columns}
    for name, values in found.items():
        np.testing.assert_allclose(values, wanted[name], rtol=1e-14)


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("I(age > 60 & sex == 1 | dose < 1)", (ROWS.age > 60) & (ROWS.sex == 1) | (ROWS.dose < 1)),
        ("I(not age >= 60 and ward != 'B')", (ROWS.age < 60) & (ROWS.ward != "b")),
        ('I("c" == ward)', ROWS.ward == "c"),
        ("I(-age^2)", -(ROWS.age**2)),
        ("log(`follow up`)", np.log(ROWS["follow up"])),
    ],
)
def test_expressions(text, wanted):
    np.testing.assert_allclose(design_of(text)[text], wanted.astype(float))


@pytest.mark.parametrize("how", ["ref=2", "Treatment(2)", 'Treatment(reference="2")'])
def test_a_reference_level_can_be_chosen(how):
    assert [*design_of(f"C(stage, {how})")] == ["Intercept", "C(stage)[T.1]", "C(stage)[T.3]"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y ~ __import__('os').system('true')", "cannot call '__import__'"),
        ("y ~ I(open('f'))", "cannot call 'open'"),
        ("y ~ I(age.__class__())", "cannot call"),
        ("y ~ I([c for c in age])", "belongs here"),
        ("y ~ I(lambda: 1)", r"'\)' belongs here"),
        ("y ~ lg(age)", "Did you mean 'log'"),
        ("y > 0 ~ age", r"inside I\(\)"),
        ("y ~ age > 60", r"comparisons go inside I\(\)"),
        ("y ~ age^2", r"I\(age \*\* 2\)"),
        ("y ~ .", "List the columns"),
        ("y ~ age + (1 | site)", "no random effects"),
        ("y ~ I(1 < age < 2)", "join two comparisons"),
        ("y ~ age +", "at its end"),
        ("y ~ y + age", "both sides"),
        ("y ~ age:offset(dose)", "offset cannot be part"),
        ("y ~ I(9 ** 9 ** 9)", "uses no column"),
        ("y ~ I(age * 1e999)", "too large"),
        ("y ~ " + "age + " * 1000, "5,000 characters"),
        ("y ~ " + "(" * 2000, "nested more than"),
        ("y ~ I(" + "-" * 2000, "nested more than"),
        ("y ~ I(" + "a + " * 1000 + "a)", "more than 100 operations"),
        ("y ~ " + "*".join(f"x{n}" for n in range(40)), "more than 5 factors"),
        ("y ~ (" + "+".join(f"x{n}" for n in range(150)) + ")**5", "more than 200 terms"),
    ],
    ids=lambda text: text[:30],
)
def test_what_is_no_formula_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        parse_formula(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("log(sex)", r"'log\(sex\)' is not a finite number in"),
        ("I(log(age - 60) > 0)", "not a finite number"),
        ("I(ward + 1)", "'ward' holds text"),
        ("I(age == 'old')", "only be compared with a column of text"),
        ("C(ward, ref='d')", "has the level 'd'"),
        ("C(age):C(dose)", "more than 500 coefficients"),
        ("aeg", "Did you mean 'age'"),
    ],
)
def test_what_the_rows_cannot_give_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        design_of(text)


WORDS = "age ward sex I( C( log( offset( ( ) ) + + - * : ** ^ ~ 0 1 2 'a' == < & not , ref= ` \0"


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(WORDS.split(" ")), max_size=9))
def test_any_text_gives_finite_columns_or_a_message(words):
    try:
        found = design_of(" ".join(words), ROWS[:12])
    except InputError:
        return
    assert np.isfinite([*found.values()]).all()
