import os
import random
import re

import pytest

from tests.support.pages import Page, copy_of, study

JUNK = ["", " ", "-1", "1e999", "nan", "9" * 30, "%", "'", '"', "\\", "é\u202e\n", "x" * 3000, "²"]


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_no_form_or_filter_meets_a_server_error(history, tmp_path, kind):
    """Each field of each page's forms, with one odd value at a time among its usual ones."""
    rng, tried = random.Random(os.environ.get("FEDVAL_TEST_SEED", "1")), set()
    paths = f"""
        /sites /sites/one?name=spare /studies/new /studies/upload /runs /compare /trends /audit
        /audit/verify /registry/versions/3 /users /users/second /account /runs/{history.waiting}
    """
    usual = {"title": "T", "models": "builtin:curb65", "text": study(), "step": "review"}
    usual |= {"label": "L", "missing": "impute", "time": "days", "horizon": "30"}
    with copy_of(history, tmp_path, kind) as served:
        admin = served.person("admin")
        for path in paths.split():
            for form in re.findall(r"<form.*?</form>", admin.get(path).text, re.S)[1:]:
                page = Page(form)
                method, action = (page.elements[0][1].get(key) for key in ("method", "action"))
                sent = page.fields | (usual if method == "post" else {})
                for name in sorted(page.fields.keys() - {"csrf"}):
                    for value in rng.sample(JUNK, int(os.environ.get("FEDVAL_TEST_JUNK", "2"))):
                        part = {
                            "data" if method == "post" else "query_string": sent | {name: value}
                        }
                        response = admin.http.open(action or path, method=method, **part)
                        assert response.status_code < 500, (path, name, value)
                        tried.add((name, response.status_code))
    assert {("thresholds", 422), ("about_setting", 200), ("since", 422)} <= tried
