import matplotlib
import numpy as np
import pytest
from matplotlib.text import Text
from PIL import Image

from sigmahat.report import figures, quality_figures
from sigmahat.report.drawing import draw


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("scatter", "R² = 0.95, size = 1.03"),  # of a method that the report has never heard of
        ("by_rank", "paper: stable from here"),
        ("by_phases", "Phases"),
        ("extremes", "$cat^$, is <dog>"),
    ],
)
def test_no_text_runs_off_a_figure(make_summary, tmp_path, monkeypatch, name, shown):
    texts, draw_text = {}, Text.draw

    def record(text, renderer):
        draw_text(text, renderer)
        if text.get_text() and text.get_visible():
            texts[text.get_text()] = text.get_window_extent(renderer)

    monkeypatch.setattr(Text, "draw", record)
    with matplotlib.rc_context():
        draw(name, make_summary(data="mnist", model="lenet"), tmp_path / "scratch")
    with Image.open(tmp_path / "scratch", formats=["png"]) as image:
        width, height = image.size
    assert shown in "\n".join(texts)
    for text, box in texts.items():
        assert 0 <= box.x0 < box.x1 <= width, text
        assert 0 <= box.y0 < box.y1 <= height, text


@pytest.mark.parametrize(
    ("scale", "largest", "label"), [([8.0], 8, "Its σ"), ([8.0, 2.0], 1, "Its σ, standardised")]
)
def test_the_scatter_is_in_the_targets_units_or_says_so(make_summary, scale, largest, label):
    axes = figures.scatter(make_summary(scale=scale)).panels[0]
    assert axes.lines[0].get_xydata().max(0) == pytest.approx([2.4 * largest, largest])
    assert axes.get_xlabel() == label


def test_k_stops_at_the_number_of_weights(make_summary):
    assert list(figures.by_rank(make_summary()).panels[0].lines[0].get_xdata()) == [10, 20, 40]


def test_the_extremes_are_the_recommended_methods(make_summary):
    summary = make_summary()
    summary.arrays["extremes/moonlight/inputs"] = np.zeros((4, 3, 2, 2))
    most, _ = quality_figures.extremes(summary).panels
    assert most.get_title() == "Most certain: scores 30 to 31"
    assert len(most.images) == 2
