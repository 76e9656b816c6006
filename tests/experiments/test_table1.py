"""Table 1."""

import csv
from unittest.mock import patch

import pytest

from acd import evaluate, table1
from acd.models.vlm import VLM
from acd.reports.benchmark_table import build_reported_table
from acd.utils.errors import InputError
from acd.utils.json_files import read_json
from acd.utils.writing import write_json, write_rows

from helpers import MARKUP_TEXT, ParsedPage


def test_joint_benchmarks_encode_shared_images_once(model_directory, demo_settings, tmp_path, monkeypatch):
    monkeypatch.setenv("ACD_CACHE_GB", "0")
    settings = {name: demo_settings[name] for name in ("pope", "chair", "images", "vocabulary")}
    with patch.object(VLM, "encode_images", autospec=True, side_effect=VLM.encode_images) as encode_images:
        table1(models=[model_directory], out=tmp_path / "out", max_new_tokens=4, **settings)
    image_count = sum(len(call.args[1]) for call in encode_images.call_args_list)
    assert image_count == len(read_json(demo_settings["chair"]))


def write_mmvet_answers(path, questions_path, verdicts):
    """Write MM-Vet answers to `path`, and `verdicts`, one per question, beside them."""
    question_ids = read_json(questions_path)
    write_json(path, dict.fromkeys(question_ids, "2"))
    verdicts_by_id = {
        question_id: {"model": ["gpt-4"], "content": [verdict]}
        for question_id, verdict in zip(question_ids, verdicts, strict=True)
    }
    write_json(path.with_suffix(".verdicts.json"), verdicts_by_id)


def get_column(table, title):
    """Return the text and the rank of every cell in the measured column `title`, by model."""
    return {model: (cell.text, cell.rank) for model, cell in table.build_measured_table().frame[title].items()}


@pytest.fixture
def external_directory(benchmark_settings, tmp_path):
    """External answer files that score 100 on GQA and 50 on MM-Vet."""
    directory = tmp_path / "external"
    questions = read_json(benchmark_settings["gqa"])
    answers = [{"questionId": key, "prediction": question["answer"]} for key, question in questions.items()]
    write_rows(directory / "gqa.jsonl", answers)
    write_mmvet_answers(directory / "mmvet.json", benchmark_settings["mmvet"], ["0.5"] * 3)
    return directory


@pytest.fixture
def table_settings(benchmark_settings, tmp_path):
    return {
        "gqa": benchmark_settings["gqa"],
        "mmvet": benchmark_settings["mmvet"],
        "judge": "none",
        "max_new_tokens": 2,
        "out": tmp_path / "table",
    }


def test_table1_ranks_checkpoints_with_answer_files(run_training, external_directory, table_settings):
    run_directory, _ = run_training(lr=1e-2)
    table = table1(models=run_directory, answers={"povid": external_directory}, **table_settings)
    assert get_column(table, "MMBench ↑") == {"run": ("not run", None), "povid": ("not run", None)}
    assert get_column(table, "MM-Vet ↑") == {"run": ("not judged", None), "povid": ("50.0", None)}
    assert get_column(table, "GQA ↑") == {"run": ("0.0", 2), "povid": ("100.0", 1)}


def test_table1_escapes_row_names_in_every_format(external_directory, table_settings):
    table = table1(answers={MARKUP_TEXT: external_directory}, **table_settings)
    page = ParsedPage(table._repr_html_())
    assert "script" not in page.tags
    assert MARKUP_TEXT in page.text
    assert "<script" not in table.to_markdown()
    assert r"\textless{}script" in table.to_latex()
    assert r"\input" not in table.to_latex()
    with (table.directory / "table1.csv").open(encoding="utf-8-sig") as file:
        records = list(csv.DictReader(file))
    assert {record["model"] for record in records if record["source"] == "measured"} == {f"'{MARKUP_TEXT}"}


def test_table1_does_not_rank_different_length_limits(
    run_training, model_directory, external_directory, table_settings, tmp_path
):
    run_directory, _ = run_training(lr=1e-2)
    evaluate("gqa", model_directory, data=table_settings["gqa"], out=tmp_path / "evaluation", max_new_tokens=2)
    table = table1(models=run_directory, answers=[external_directory, tmp_path / "evaluation"], **table_settings)
    assert [rank for _, rank in get_column(table, "GQA ↑").values()] == [None, None, None]
    assert "gqa is not ranked, since its rows have different length limits." in table.build_measured_table().notes


def test_table1_requires_questions_for_external_answers(external_directory):
    with pytest.raises(InputError, match="set gqa to the questions"):
        table1(answers=external_directory)


def test_table1_does_not_rank_score_with_many_unparsed_verdicts(benchmark_settings, tmp_path):
    for model, verdicts in {"a": ["1", "1", "Hmm"], "b": ["0.5"] * 3, "c": ["0"] * 3}.items():
        write_mmvet_answers(tmp_path / f"external/{model}.mmvet.json", benchmark_settings["mmvet"], verdicts)
    table = table1(answers=tmp_path / "external", mmvet=benchmark_settings["mmvet"], out=tmp_path)
    assert get_column(table, "MM-Vet ↑") == {"a": ("66.7", None), "b": ("50.0", 1), "c": ("0.0", 2)}
    assert "mmvet is not ranked for a, because of that warning." in table.build_measured_table().notes


def test_table1_ranks_legacy_sample_hash_while_data_exists(chat_server, benchmark_settings, tmp_path):
    questions_path = benchmark_settings["gqa"]
    first_question = next(iter(read_json(questions_path).values()))
    for model, response in {"legacy": first_question["answer"], "current": "nothing"}.items():
        chat_server.answer = lambda request, response=response: response
        evaluate("gqa", model, chat_server.url, data=questions_path, out=tmp_path / "runs" / model)
    stored_score = read_json(tmp_path / "runs/legacy/scores.json")
    stored_score["about"]["sample"] = "0123abcd"
    write_json(tmp_path / "runs/legacy/scores.json", stored_score)

    text, rank = get_column(table1(answers=tmp_path / "runs", out=tmp_path), "GQA ↑")["legacy"]
    assert float(text) > 0
    assert rank == 1
    questions_path.unlink()
    assert get_column(table1(answers=tmp_path / "runs", out=tmp_path), "GQA ↑")["legacy"] == (text, None)


def test_table1_merges_pope_split_files(benchmark_settings, tmp_path):
    for path in benchmark_settings["pope"].glob("pope_*.json"):
        answers = [{"question_id": row["question_id"], "text": row["label"]} for row in read_json(path)]
        write_rows(tmp_path / "povid" / path.name, answers)
    table = table1(answers=tmp_path / "povid", pope=benchmark_settings["pope"], out=tmp_path)
    pope_score = table.rows["povid"]["pope"]
    assert pope_score.score == 100
    assert pope_score.about["splits"] == "random popular adversarial"


def test_reported_table_matches_paper(shared_directory):
    lines = [line.split("\t") for line in (shared_directory / "paper.md").read_text().splitlines()]
    expected_rows = {model: cells for model, *cells in lines if model not in ("", "MODEL") and len(cells) == 7}
    rows = build_reported_table().rows
    assert rows.keys() == expected_rows.keys()
    for model, expected_cells in expected_rows.items():
        for cell, expected in zip(rows[model], expected_cells, strict=True):
            assert cell.text.replace("not given", "-") == expected.removeprefix("<u>").removesuffix("</u>")
            if expected.startswith("<u>"):
                assert cell.rank == 2
