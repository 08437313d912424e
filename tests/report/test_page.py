import html
import re
import shlex

import pandas as pd
import pytest

from sigmahat.report.page import finding_text, page
from sigmahat.report.summary import Summary
from sigmahat.report.tables import summarise_trials


def text_of(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", markup.replace("<td>", " "))).split())


def tables_of(markup):
    """For each, the cells by row and column, and the names of the marked rows."""
    for table in re.findall(r"(?s)<table>.*?</table>", re.sub(r"<small>.*?</small>", "", markup)):
        (_, headings), *rows = (
            (attributes, [text_of(cell) for cell in re.findall(r"<t[hd][^>]*>(.*?)</t[hd]>", row)])
            for attributes, row in re.findall(r"<tr([^>]*)>(.*?)</tr>", table)
        )
        cells = {row[0]: dict(zip(headings[1:], row[1:], strict=True)) for _, row in rows}
        yield cells, [row[0] for attributes, row in rows if "recommended" in attributes]


@pytest.mark.parametrize(
    ("changes", "label"),
    [
        ({}, "Moon <b>light</b>"),
        ({"delta_ggn": {"slope": 0.9, "size": 1.1}}, "Delta, GGN"),
        ({"moonlight": {"size": 0.4}}, "Bootstrap"),
        ({"without": ["bootstrap", "moonlight"]}, "Delta, OPG"),
    ],
)
def test_sentences_tables_and_predictor_agree(make_summary, tmp_path, changes, label):
    make_summary(**changes).save(tmp_path / "summary")
    summary = Summary.load(tmp_path / "summary")
    markup = page(summary, {})
    tables = list(tables_of(markup))
    cells, marked = tables[0]
    assert summary.facts["methods"][summary.facts["recommended"]]["label"] == label
    assert marked == [label]
    assert all(name.startswith(label) for _, names in tables for name in names)
    assert label.lower() in text_of(re.search(r"<h1>.*</h1>", markup)[0]).lower()
    assert f"predictors/recommended holds “{label}”" in text_of(markup)
    assert cells["Delta, OPG"]["NLL"] == "0.301"  # the mean of two repetitions

    sentences = [text_of(each) for each in re.findall(r"<li>.*?</li>|<p><b>.*?</b></p>", markup)]
    sentences.append(" ".join(finding_text(summary).split()))
    checked = 0
    for sentence in sentences:
        # Each number belongs to the method that was last named before it.
        parts = re.split(r"(“.*?”|The bootstrap(?= took)|(?<=from )the bootstrap)", sentence)
        for name, said in zip(parts[1::2], parts[2::2], strict=True):
            row = cells[name.strip("“”") if "“" in name else "Bootstrap"]
            row = {column.lower(): cell for column, cell in row.items()}
            claims = re.findall(r"(R²|size|slope|NLL|AUROC by score) = ([\d.]*\d)", said)
            claims += [("size", size) for size in re.findall(r"([\d.]+) times the size", said)]
            for time, networks in re.findall(r"took (\d[\w. ]*? s) with (\d+) network", said):
                claims += [("time", time), ("networks", networks)]
            assert [(column, row[column.lower()]) for column, _ in claims] == claims
            checked += len(claims)
    assert checked >= (20 if "Bootstrap" in cells else 5)


def test_every_method_and_column_is_explained(make_summary):
    for summary in (make_summary(), make_summary(scale=[8.0])):
        markup = page(summary, {})
        terms = {text_of(name) for name in re.findall(r"<dt>(.*?)</dt> <dd>[^<]+</dd>", markup)}
        columns = {c for cells, _ in tables_of(markup) for row in cells.values() for c in row}
        assert columns - terms == {"K", "Device", "Count"}
        assert {f"{method['label']}:" for method in summary.facts["methods"].values()} < terms
        assert "All about moonlight." in markup


def test_the_page_says_what_its_numbers_are_for(make_summary):
    text = text_of(page(make_summary(), {}))
    assert "against a bootstrap of 100 networks" in text
    assert "are for the first 50 of those" in text
    assert "predictors/delta holds “Delta, OPG”" in text
    assert max(map(int, re.findall(r"K = (\d+)", text))) == 40  # the weights, not max_rank


def test_what_did_not_run_is_not_explained(make_summary):
    assert "SRWI" in page(make_summary(kinds=("drwi", "srwi")), {})
    assert "SRWI" not in page(make_summary(), {})
    alone = make_summary(without=["bootstrap", "moonlight", "delta_ggn"])
    alone.facts["study"]["model"]["weights"] = "mine.pt"
    text = text_of(page(alone, {}).partition("<h2>Settings")[0]).replace("No bootstrap ran", "")
    assert not re.findall(r"(?i)bootstrap|ensemble|hybrid|GGN|with training", text)


@pytest.mark.parametrize(
    ("scale", "units"), [([8.0], "in the target's own"), ([8.0, 2.0], "not in")]
)
def test_the_scatter_has_its_units(make_summary, scale, units):
    assert units in text_of(page(make_summary(scale=scale), {"scatter": b""}))


def test_the_papers_figures_stand_beside_ours(make_summary):
    markup = page(make_summary(data="mnist", model="lenet"), {})
    rows = {name: row for cells, _ in tables_of(markup) for name, row in cells.items()}
    assert rows["paper, B = 50"]["Time"] == "4 h 08 min"
    assert rows["paper, K = 600"]["Speed-up"] == "4.6×"
    assert "The paper found R² = 0.94" in markup


def test_the_page_is_self_contained_and_keeps_text_as_text(make_summary):
    markup = page(make_summary(), {"scatter": b"one", "by_phases": b"two"})
    sources = re.findall(r'(?:src|href)="([^"]*)', markup)
    assert sources == ["data:image/png;base64,b25l", "data:image/png;base64,dHdv"]
    for users in ("<rows>", "<dog>", "<script>", "<b>light"):
        assert users not in markup
        assert html.escape(users) in markup


def test_the_terminal_ends_with_a_few_lines_and_what_to_do_next(make_summary):
    lines = finding_text(make_summary()).splitlines()
    assert len(lines) <= 9
    assert max(map(len, lines)) <= 100
    assert lines[0].startswith("today's study: ")
    report, predict, browse = (line.split(maxsplit=1)[1] for line in lines[-3:])
    assert (report, browse) == ("results/today's study/report.html", "sigmahat ui")
    assert shlex.split(predict)[:4] == ["sigmahat", "predict", "results/today's study", "new.csv"]


def test_a_benchmark_of_one_repeat(make_summary):
    trials = pd.DataFrame(
        {"data": "yacht", "method": ["network", "moonlight"], "metric": "nll", "value": [2.0, 1.0]}
    )
    facts = {name: make_summary().facts[name] for name in ("study", "methods")}
    summary = Summary(facts, {"trials": trials, "quality": summarise_trials(trials)}, {})
    ((cells, marked),) = tables_of(page(summary, {}))
    assert [row["yacht"] for row in cells.values()] == ["2.00", "1.00", "1.18"]
    assert not marked
    text = " ".join(finding_text(summary).split())
    assert "“Moon <b>light</b>” on 1 of 1 data set." in text
    assert "sigmahat predict" not in text
