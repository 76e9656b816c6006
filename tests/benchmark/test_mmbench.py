"""MMBench's files and scores."""

import csv

import openpyxl
import pytest

from acd import score
from acd.benchmark.mmbench import Mmbench
from acd.config.evaluation import EvalConfig
from acd.datasets.responses import Response
from acd.evaluation import Evaluation
from acd.utils.errors import InputError
from acd.utils.writing import write_rows


def test_mmbench_upload_stores_responses_as_text(tmp_path):
    lines = [
        "index\tquestion\thint\tA\tB\tC\tD",
        '1\tWhich?\t"Look\nclosely"\t007\t1.50\tNone\tx',
        "2\tAnd?\tnan\ta\tb",
    ]
    (tmp_path / "test.tsv").write_text("\n".join(lines))
    mmbench = Mmbench(tmp_path)
    instruction = "Answer with the option's letter from the given choices directly."
    assert mmbench.items["1"].prompt == f"Look\nclosely\nWhich?\nA. 007\nB. 1.50\n{instruction}"

    responses = {"1": Response('=HYPERLINK("x")'), "2": Response("")}
    assert mmbench.score(responses).about["status"] == "no labels"
    mmbench.export_official_answers(responses, tmp_path)
    header, first_row, _ = openpyxl.load_workbook(tmp_path / "official.xlsx").active.iter_rows()
    assert header[-1].value == "prediction"
    assert first_row[-1].value == '=HYPERLINK("x")'
    assert first_row[-1].data_type == "s"
    assert mmbench.read_answers(tmp_path / "official.xlsx") == responses


def test_mmbench_keeps_option_none_in_every_rotation(tmp_path):
    options = ["None", "one", "two"]
    rows = [["index", "question", *"ABCD", "answer", "L2 Category"]]
    for rotation, label in enumerate("ACB"):
        rotated_options = options[rotation:] + options[:rotation]
        rows.append([str(1 + 1_000_000 * rotation), "How many?", *rotated_options, "None", label, "counting"])
    (tmp_path / "dev.tsv").write_text("\n".join(map("\t".join, rows)))
    mmbench = Mmbench(tmp_path)
    assert [sorted(choices.values()) for choices in mmbench.choices.values()] == [options] * 3

    responses = {key: Response(mmbench.get_ground_truth(key)) for key in mmbench.items}
    metrics = mmbench.score(responses).metrics
    assert metrics["circular"] == metrics["l2-category: counting"] == 100
    mmbench.export_official_answers(responses, tmp_path)
    assert Mmbench(tmp_path / "official.xlsx").choices == mmbench.choices


@pytest.mark.parametrize(
    ("row_count", "expects_warning"), [(4377, False), (4376, True), (4329, True), (3000, True), (900, True)]
)
def test_mmbench_warns_if_labeled_answer_file_is_truncated(tmp_path, recwarn, row_count, expects_warning):
    fields = {"question": "Which?", "A": "a", "B": "b", "C": "c", "answer": "A", "prediction": "A"}
    rows = [{"index": index + 1_000_000 * rotation} | fields for rotation in range(3) for index in range(4377 // 3)]
    write_rows(tmp_path / "answers.jsonl", rows[:row_count])
    score("mmbench", tmp_path / "answers.jsonl")
    assert any("may be truncated" in str(warning.message) for warning in recwarn) == expects_warning


def test_mmbench_reads_spreadsheet_exports(benchmark_settings, tmp_path):
    def compute_digest(file_name, rows, **csv_options):
        with (tmp_path / file_name).open("w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file, **csv_options).writerows(rows)
        return Evaluation("mmbench", EvalConfig(data=tmp_path / file_name)).digest

    expected = Evaluation("mmbench", EvalConfig(data=benchmark_settings["mmbench"])).digest
    rows = [line.split("\t") for line in benchmark_settings["mmbench"].read_text().splitlines()]
    assert compute_digest("commas.csv", rows) == expected
    assert compute_digest("semicolons.csv", rows, delimiter=";") == expected

    float_index_rows = [[f"{index}.0", *cells] for index, *cells in reversed(rows[1:])]
    edited_rows = [rows[0], *float_index_rows, [""] * 7]
    assert compute_digest("edited.txt", edited_rows, delimiter="\t", quoting=csv.QUOTE_ALL) == expected

    truncated_rows = [[cell[:1001] for cell in row] for row in rows]
    with pytest.raises(InputError, match="row 2: cannot read the image.*32,767"):
        compute_digest("truncated.csv", truncated_rows)
