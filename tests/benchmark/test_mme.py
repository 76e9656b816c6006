"""MME: the published scores, answer layouts, data sources and evaluation."""

import math

import pytest
from datasets import Dataset
from PIL import Image

from acd import evaluate, score
from acd.benchmark.mme import SUBTASK_GROUPS, Mme
from acd.datasets.responses import Response
from acd.datasets.vqa import SHORT_ANSWER_SUFFIX
from acd.scoring import load_benchmark
from acd.utils.errors import InputError
from acd.utils.spreadsheets import write_workbook
from acd.utils.writing import write_rows, write_text

SUBTASKS = [*SUBTASK_GROUPS["hallucination"], "artwork"]
QUESTIONS = {"Yes": "Is there a dog?", "No": "Is there a cat?"}
INSTRUCTION = "  Please answer yes or no."
# The subtask, image stem, question, label and response. Each subtask scores 75 + 50.
ITEMS = [
    (subtask, stem, question, label, label if stem == "0001" else "Yes, there is.")
    for subtask in SUBTASKS
    for stem in ("0001", "0002")
    for label, question in QUESTIONS.items()
]


def make_llava_rows(items=ITEMS):
    return [
        {"question_id": f"{subtask}/images/{stem}.png", "prompt": question + SHORT_ANSWER_SUFFIX, "text": response}
        for subtask, stem, question, _, response in items
    ]


@pytest.fixture
def release_directory(tmp_path):
    """The image release, in which `artwork` has separate directories for images and questions."""
    for subtask, stem, *_ in ITEMS[::2]:
        directory = tmp_path / "release" / subtask
        names = ("images", "questions_answers_YN") if subtask == "artwork" else (".", ".")
        lines = [f"{question}{INSTRUCTION}\t{label}\n" for label, question in QUESTIONS.items()]
        write_text(directory / names[1] / f"{stem}.txt", "".join(lines))
        (directory / names[0]).mkdir(exist_ok=True)
        Image.new("RGB", (32, 32), (SUBTASKS.index(subtask), int(stem), 0)).save(directory / names[0] / f"{stem}.png")
    return tmp_path / "release"


@pytest.fixture
def score_rows(release_directory, tmp_path):
    def score_rows(rows, data=release_directory):
        write_rows(tmp_path / "rows.jsonl", rows)
        return score("mme", tmp_path / "rows.jsonl", data)

    return score_rows


@pytest.mark.parametrize(
    ("answers", "data", "expected"),
    [
        ("lavin", None, [411.67, 963.61, 185, 88.33, 63.33, 75]),
        ("llava-v1.5-13b.jsonl", "lavin", [643.33, 1531.32, 185, 155, 133.33, 170]),
    ],
)
def test_scores_equal_published_figures(shared_directory, answers, data, expected):
    directory = shared_directory / "golden/mme"
    result = score("mme", directory / answers, data and directory / data)
    metrics = [result.metrics[name] for name in ("perception", *SUBTASK_GROUPS["hallucination"])]
    assert [round(value, 2) for value in (result.score, *metrics)] == expected


def test_layouts_give_same_score(score_rows, release_directory, tmp_path):
    expected = score_rows(make_llava_rows(ITEMS[::-1]))
    assert (expected.score, expected.metrics["artwork"]) == (500, 125)
    assert "perception" not in expected.metrics

    lmms_eval_rows = [
        {
            "doc_id": index,
            "target": label,
            "filtered_resps": [response],
            "input": f"Look closely. {question}\nOne word.",
            "mme_perception_score": {"question_id": f"{subtask}/{stem}.png", "category": subtask, "score": 1.0},
        }
        for index, (subtask, stem, question, label, response) in enumerate(ITEMS)
    ]
    assert score_rows(lmms_eval_rows) == expected
    assert score_rows(lmms_eval_rows, data=None).metrics == expected.metrics

    columns = ("category", "image_path", "question", "answer", "prediction")
    write_workbook(tmp_path / "MME.xlsx", [dict(zip(columns, item, strict=True)) for item in ITEMS])
    assert score("mme", tmp_path / "MME.xlsx") == score("mme", tmp_path / "MME.xlsx", release_directory) == expected


def test_export_keeps_pairs_together_and_responses_on_one_line(release_directory, tmp_path):
    mme = Mme(release_directory)
    responses = {key: Response("Yes\n\tit is") for key in sorted(mme.items, key=lambda key: key[-4:])}
    mme.export_official_answers(responses, tmp_path)
    assert (tmp_path / "official/count.txt").read_text().splitlines()[:2] == [
        "0001.txt\tIs there a dog? Please answer yes or no.\tYes\tYes  it is",
        "0001.txt\tIs there a cat? Please answer yes or no.\tNo\tYes  it is",
    ]
    assert score("mme", tmp_path / "official") == mme.score(responses)


def test_incomplete_subset_is_named_and_carries_warning(score_rows):
    result = score_rows(make_llava_rows(ITEMS[4:8]))
    assert (result.score, result.about["metric"]) == (125, "count")
    assert result.about["warning"] == "no answers to existence, position, color, so the score is count"


def test_lenient_score_reveals_markup(score_rows):
    metrics = score_rows([row | {"text": f"**{row['text']}**"} for row in make_llava_rows()]).metrics
    assert [metrics[name] for name in ("score", "lenient_score", "unreadable")] == [100, 500, 75]


@pytest.mark.parametrize(
    ("rows", "expected_error"),
    [
        (make_llava_rows()[1:], r"1 not answered: existence/0001: Is there a dog\?"),
        ([make_llava_rows()[0] | {"prompt": "Is it red?"}], r"1 not in the data: existence/0001: Is it red\?"),
        ([make_llava_rows()[0] | {"question_id": "0001.png"}], "no MME subtask"),
        ([make_llava_rows()[0] | {"question_id": 1}], "no image name"),
    ],
)
def test_mismatched_answers_raise(score_rows, rows, expected_error):
    with pytest.raises(InputError, match=expected_error):
        score_rows(rows)


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("a.jpg\tDog?\tYes\tYes.\nIt is brown.\n", "count.txt, line 2: expected the tab-separated fields"),
        ("a.jpg\tDog?\tYes\tYes\n", "each image must have two questions, unlike count/a"),
        ("a.jpg\tDog?\tMaybe\tYes\n", "'answer' must be yes or no"),
        ("", "no MME questions"),
    ],
)
def test_invalid_text_file_raises(tmp_path, text, expected_error):
    write_text(tmp_path / "results/count.txt", text)
    with pytest.raises(InputError, match=expected_error):
        score("mme", tmp_path / "results")


def test_hub_dataset_has_same_items_and_images(release_directory, tmp_path):
    rows = [
        {
            "question_id": f"{subtask}/{stem}.png",
            "image": Image.open(next((release_directory / subtask).rglob(f"{stem}.png"))),
            "question": question + INSTRUCTION,
            "answer": label,
            "category": subtask,
        }
        for subtask, stem, question, label, _ in ITEMS
    ]
    Dataset.from_list(rows).to_parquet(tmp_path / "hub/test-00000-of-00001.parquet")
    contents = []
    for mme in (load_benchmark("mme", tmp_path / "hub"), Mme(release_directory)):
        images = mme.resolve_images([mme.items[key] for key in sorted(mme.items)], None, "")
        contents.append((mme.hash_sample(mme.items), [image.open().getpixel((0, 0)) for image in images]))
    assert contents[0] == contents[1]


def test_limit_samples_pairs_of_every_subtask(model_directory, release_directory, tmp_path):
    result = evaluate("mme", model_directory, data=release_directory, limit=1, out=tmp_path / "run", max_new_tokens=3)
    assert [result.about[name] for name in ("replies", "subtasks", "metric")] == [10, 5, "hallucination"]
    assert all(math.isfinite(bound) for interval in result.intervals.values() for bound in interval)
    assert score("mme", tmp_path / "run") == result
    assert score("mme", tmp_path / "run/official").metrics == result.metrics
