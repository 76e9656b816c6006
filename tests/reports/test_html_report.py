"""The HTML report."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from acd import evaluate, table1
from acd.cli import main
from acd.comparison import Comparison
from acd.reports.page import render_page
from acd.utils.json_files import read_json
from acd.utils.writing import write_json

from helpers import MARKUP_TEXT, ParsedPage

STORED_ABLATION = Path(__file__).parents[1] / "stored_run/ablation"


@pytest.fixture
def runs_directory(chat_server, benchmark_settings, tmp_path):
    """Two CHAIR evaluations on two images of a house. One caption and one model name contain markup."""
    write_json(tmp_path / "objects.json", {"3": ["house"], "4": ["house"]})
    settings = {
        "endpoint": chat_server.url,
        "data": tmp_path / "objects.json",
        "images": benchmark_settings["images"],
        "vocabulary": benchmark_settings["vocabulary"],
    }
    captions = {"before": f"A Cottage, {MARKUP_TEXT} two cars", "<img src=x>": "A house."}
    for index, (model, caption) in enumerate(captions.items()):
        chat_server.answer = lambda request, caption=caption: caption
        evaluate("chair", model, out=tmp_path / "runs" / str(index), **settings)
    return tmp_path / "runs"


def generate_report(runs_directory):
    output_path = runs_directory.with_name("report.html")
    main(["report", str(runs_directory), "--out", str(output_path)])
    return ParsedPage(output_path.read_text())


def test_report_marks_objects_and_escapes_text(runs_directory):
    page = generate_report(runs_directory)
    assert page.marked == [("Cottage", "present"), ("cars", "hallucinated"), ("house", "present")] * 2
    assert f"A Cottage, {MARKUP_TEXT} two cars" in page.text
    assert "script" not in page.tags
    assert page.tags.count("img") == 3  # the plot against recall, and two thumbnails
    assert "<img src=x> − before" in page.text
    assert "-100.00" in page.text


def test_report_shows_stored_scores_when_data_is_missing(runs_directory, benchmark_settings, tmp_path):
    shutil.rmtree(benchmark_settings["images"])
    (tmp_path / "objects.json").unlink()
    page = generate_report(runs_directory)
    assert "This section is incomplete" in page.text
    assert "100.00" in page.text


@pytest.mark.parametrize("index", [0, 1])
def test_report_compares_common_images_when_answers_are_missing(runs_directory, index):
    path = runs_directory / str(index) / "answers.jsonl"
    path.write_text(path.read_text().splitlines()[0])
    assert "This section is incomplete" in generate_report(runs_directory).text
    path.with_name("scores.json").unlink()
    page = generate_report(runs_directory)
    assert "Differences are on the common images only (1)" in page.text
    assert "-100.00" in page.text
    assert page.tags.count("img") == 2  # the plot against recall, and one thumbnail


def test_report_shows_status_of_mostly_empty_answers(runs_directory):
    path = runs_directory / "1/answers.jsonl"
    path.write_text(path.read_text().replace("A house.", ""))
    page = generate_report(runs_directory)
    assert "mostly empty" in page.text
    assert "− before" not in page.text


@pytest.mark.parametrize("sample_hash_length", [8, 12])
def test_stored_official_pope_score_is_recomputed(chat_server, benchmark_settings, tmp_path, sample_hash_length):
    chat_server.answer = lambda request: "NO"  # the official parser reads this as yes
    settings = {"data": benchmark_settings["pope"], "images": benchmark_settings["images"], "limit": 1}
    evaluate("pope", "served", endpoint=chat_server.url, out=tmp_path / "runs/0", **settings)
    stored = read_json(tmp_path / "runs/0/scores.json")
    stored["score"] = stored["metrics"]["f1"] = stored["metrics"].pop("official_f1")
    stored["about"]["sample"] = stored["about"]["sample"][:sample_hash_length]
    write_json(tmp_path / "runs/0/scores.json", stored)

    page = generate_report(tmp_path / "runs")
    assert "official_f1" in page.text
    assert "incomplete" not in page.text
    assert table1(answers=tmp_path / "runs", out=tmp_path).rows["served"]["pope"].score == 0


def test_outdated_chair_score_is_recomputed(runs_directory, tmp_path):
    path = runs_directory / "0/scores.json"
    write_json(path, read_json(path) | {"score": 12.5})
    assert "before is rescored from its answers; its stored score was 12.50" in generate_report(runs_directory).text
    assert table1(answers=runs_directory, out=tmp_path).rows["before"]["chair"].score == 100


def test_report_overwrites_only_a_report(runs_directory, tmp_path):
    first_page = generate_report(runs_directory)
    assert generate_report(runs_directory).text == first_page.text
    (tmp_path / "report.html").write_text("Unrelated page")
    with pytest.raises(SystemExit, match="not an earlier report"):
        generate_report(runs_directory)
    assert (tmp_path / "report.html").read_text() == "Unrelated page"


def test_comparison_caption_is_escaped_in_html_and_markdown(tmp_path):
    comparison = replace(Comparison.load(STORED_ABLATION), caption=MARKUP_TEXT)
    page = ParsedPage(render_page([], [comparison]))
    assert "Ablation: ablation" in page.text
    assert MARKUP_TEXT in page.text
    assert "script" not in page.tags
    comparison.save(tmp_path)
    assert (tmp_path / "results.md").read_text().startswith("=&lt;script&gt;")
