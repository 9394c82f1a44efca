import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text

from fedval.synthetic import hospitals
from fedval_core.report.figures import figures, image
from fedval_core.report.plots.canvas import SERIES, drawing, fitted
from tests.support.report_results import SITES, awkward, colombia, run, zurich

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")


def named(result, name):
    return next(spec for spec in figures(result) if spec.name == name)


def texts(spec):
    svg = ElementTree.fromstring(image(spec, "svg"))
    return [each.text for each in svg.iter("{http://www.w3.org/2000/svg}text")]


@pytest.mark.parametrize("result", [colombia, zurich, awkward])
def test_text_stays_inside_every_figure_and_says_which_data_it_shows(result):
    study = result().study.file
    for spec in figures(result()):
        with drawing():
            figure = spec.draw()
            renderer = FigureCanvasAgg(figure).get_renderer()
            labels = [a.label for axes in figure.axes for a in (axes.xaxis, axes.yaxis)]
            written = [each for each in figure.texts + labels if each.get_text()]
            for text in written:
                box = Text.get_window_extent(text, renderer).padded(-1)
                assert figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max), text
        said = " ".join(each.get_text() for each in written)
        assert ("Synthetic data" in said) == study.synthetic
        if study.imputation and spec.name != "flow":
            assert "complete cases" in said.lower()


def test_names_are_unique_and_safe_even_if_the_models_are_not():
    models = ["a b", "a-b", "A/B", "../", "北"]
    text = 'outcome = "died"\n' + "".join(f'models."{m}".builtin = "crb65"\n' for m in models)
    names = [spec.name for spec in figures(run(text, hospitals(400, sites=1)))]
    assert sum(name.startswith("decision-") for name in set(names)) == len(models)
    assert all(re.fullmatch("[a-z0-9-]+", name) for name in names)


def test_names_are_drawn_as_they_were_typed():
    forest = named(awkward(), "sites-constant")
    assert set(SITES[:3]) <= set(texts(forest))
    assert "_$\\no$" in texts(named(awkward(), "survival"))
    assert image(forest, "png", dpi=40).startswith(b"\x89PNG")
    assert image(forest, "pdf").startswith(b"%PDF")


def test_long_names_keep_both_ends():
    assert fitted("University Hospital of the North, campus 2", 20) == "University… campus 2"


def test_the_forest_plot_has_each_sites_estimate_or_says_withheld():
    found = [colombia().estimate("curb65", "auc", subset=f"site:{s}") for s in colombia().sites]
    stored = np.array([each.estimate for each in found], dtype=float)
    axes = named(colombia(), "sites-curb65").draw().axes[0]
    (squares,) = (line for line in axes.lines if line.get_marker() == "s")
    np.testing.assert_array_equal(squares.get_xdata(), stored)
    assert [each.get_text() for each in axes.texts] == ["withheld"] * np.isnan(stored).sum() != []


def test_many_sites_go_on_to_further_figures():
    text = 'outcome = "died"\nmodels.m.builtin = "qsofa"'
    result = run(text, hospitals(3000, sites=55), min_group=1)
    parts = [spec for spec in figures(result) if spec.name.startswith("sites-")]
    assert len(parts) == 2 and all(spec.size[1] < 9.5 for spec in parts)
    assert [t for spec in parts for t in texts(spec) if t in result.sites] == result.sites


def test_the_drawn_roc_curve_encloses_the_auc():
    curve = named(colombia(), "roc").draw().axes[2].lines[-1]
    area = np.trapezoid(curve.get_ydata(), curve.get_xdata())
    assert area == pytest.approx(colombia().estimate("curb65", "auc").estimate)


def test_survival_steps_fall_on_the_day_of_the_event():
    stored = colombia().tables_of("survival", "4c-logistic")[0].columns["survival"]
    x, y = named(colombia(), "survival").draw().axes[0].lines[0].get_data()
    assert np.interp(np.arange(30) + 0.5, x, y).tolist() == stored[:30]


def test_series_differ_without_colour():
    assert len({style["linestyle"] for style in SERIES}) == len(SERIES)


@pytest.mark.parametrize("kind", ["svg", "png", "pdf"])
def test_bytes_are_the_same_across_threads_and_whatever_the_users_settings(kind):
    specs = [named(colombia(), name) for name in ("flow", "sites-qsofa")]
    alone = [image(spec, kind, dpi=50) for spec in specs]
    with matplotlib.rc_context({"text.usetex": True, "font.size": 20}):
        with ThreadPoolExecutor(4) as pool:
            together = list(pool.map(lambda spec: image(spec, kind, dpi=50), specs * 3))
        assert matplotlib.rcParams["font.size"] == 20
    assert together == alone * 3


def test_pyplot_is_never_loaded():
    code = "import sys, fedval_core.report.word; sys.exit('matplotlib.pyplot' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
