import csv
import io

import numpy as np
import pytest

from fedval_core.report.estimates import estimates_csv
from fedval_core.report.spreadsheet import csv_text
from tests.support.report_results import awkward, colombia


def read_back(cell, **dialect):
    return list(csv.reader(io.StringIO(csv_text(["a"], [[cell, "end"]]), newline=""), **dialect))[1]


@pytest.mark.parametrize(
    "text",
    ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t=1", "\r=1", "\n=1", "＝1+1", "-1e5+cmd", "-"],
)
def test_text_that_would_run_starts_with_an_apostrophe(text):
    assert read_back(text)[0].startswith("'")


@pytest.mark.parametrize(
    "text", ["log(nlr)", "0.04", "-0.5", "-1e-07", "site:a", "age >= 18", 'a,"b"', "Zürich", ""]
)
def test_other_text_is_untouched(text):
    assert read_back(text)[0] == text


def test_no_formula_appears_where_semicolons_separate_cells():
    assert not any(cell.startswith("=") for cell in read_back("a;=1+1;b", delimiter=";"))


def test_headings_are_disarmed_too():
    assert csv_text(["=1+1"], []) == "'=1+1\r\n"


@pytest.mark.parametrize("value", [-0.1 - 0.2, 1e-300, np.float64(-1) / 3, np.int64(-3), -7])
def test_numbers_come_back_exactly(value):
    assert float(read_back(value)[0]) == value


def test_estimates_come_back_exactly_with_blanks_and_their_reasons():
    reader = csv.DictReader(io.StringIO(estimates_csv(colombia())))
    numbers = ["estimate", "se", "low", "high", "p"]
    assert reader.fieldnames == ["model", "subset", "measure", "term", *numbers, "note"]
    for line, stored in zip(reader, colombia().estimates, strict=True):
        line |= {name: float(line[name]) if line[name] else None for name in numbers}
        assert line == stored.model_dump()


def test_a_model_named_like_a_formula_stays_text():
    models = {line["model"] for line in csv.DictReader(io.StringIO(estimates_csv(awkward())))}
    assert "'@constant" in models and "@constant" not in models
