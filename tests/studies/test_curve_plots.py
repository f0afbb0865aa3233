import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import tapwise as tw

SCENARIO = tw.Scenario(tw.systems.Dense(taps=8), samples=200)
pytestmark = pytest.mark.filterwarnings("ignore::tapwise.studies.DivergenceWarning")


def get_legend_labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_learning_curves_use_distinct_markers_and_label_divergence():
    study = tw.simulate({"slow": tw.lms(step=0.01), "unstable": tw.lms(step=2)}, SCENARIO, trials=8)
    ax = tw.plot.learning_curves(study, measure="emse", models={"slow": study["slow"]})
    assert get_legend_labels(ax) == ["slow", "unstable (8 diverged)", "Model"]
    assert_allclose(ax.lines[0].get_ydata(), study["slow"].emse_db)
    assert ax.lines[0].get_marker() != ax.lines[1].get_marker()


def test_sweep_plot_has_one_line_per_value_of_other_settings():
    grid = {"factor": [1, 2], "step": [0.02, 0.001, 2]}
    result = tw.sweep(lambda step, factor: tw.lms(step=step * factor), grid, SCENARIO, trials=8)
    ax = tw.plot.sweep(result)
    assert (get_legend_labels(ax), ax.get_xscale()) == (
        ["factor=1", "factor=2", "Not converged", "Diverged"],
        "log",
    )
    assert_allclose(ax.lines[1].get_ydata(), result.scores()[1, [1, 0, 2]])


def test_model_has_the_color_and_marker_of_its_simulation():
    study = tw.sweep(tw.lms, {"step": [0.01, 0.02, 0.04]}, SCENARIO, trials=8)
    ax = tw.plot.learning_curves(study, models={"step=0.04": study["step=0.04"]})
    styles = [(line.get_color(), line.get_marker()) for line in ax.lines]
    assert styles[3] == styles[2] != styles[0]
    assert ax.lines[3].get_linestyle() == "--"


@pytest.mark.parametrize("layout", [None, "constrained", "resized"])
@pytest.mark.parametrize(("count", "label"), [(2, "A long label " * 4), (7, "CIM-PNMCC")])
def test_legend_fits_a_journal_column(layout, count, label):
    (curve,) = tw.simulate({"a": tw.lms(step=0.02)}, SCENARIO, trials=8).values()
    ax = None if layout == "resized" else Figure((3.5, 2.8), layout=layout).subplots()
    ax = tw.plot.learning_curves({f"{label}{index}": curve for index in range(count)}, ax=ax)
    ax.figure.set_size_inches(3.5, 2.8)
    ax.figure.draw_without_rendering()
    extent = ax.get_legend().get_window_extent()
    assert ax.figure.bbox.count_contains(extent.corners()) == 4
    assert not extent.overlaps(ax.xaxis.label.get_window_extent())
    assert (ax.bbox.size / ax.figure.dpi > [2.5, 1.2]).all()


def test_jupyter_kernel_displays_each_figure_once():
    manager = pytest.importorskip("jupyter_client.manager")
    setup = """
import numpy, types, tapwise as tw, tapwise.plot.style
curves = {"a": types.SimpleNamespace(msd=numpy.ones(9))}
"""
    image_counts = {
        setup + "tw.plot.learning_curves(curves)": 1,
        "ax = tw.plot.learning_curves(curves); tw.plot.learning_curves(curves, ax=ax);": 1,
        "tw.plot.style.create_figure()[0]": 1,
        "report_figure = tw.plot.style.create_figure()": 0,
        "%matplotlib inline\ntw.plot.learning_curves(curves).figure": 1,
    }
    with manager.run_kernel(kernel_name="python3") as client:
        assert client.ip == "127.0.0.1"
        for cell, expected in image_counts.items():
            messages = []
            reply = client.execute_interactive(cell, output_hook=messages.append, timeout=120)
            assert reply["content"]["status"] == "ok"
            images = [each["content"].get("data", {}).get("image/png") for each in messages]
            assert [image[:5] for image in images if image] == ["iVBOR"] * expected, cell
