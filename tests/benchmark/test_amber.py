"""AMBER: the official script's results, answer layouts, data sources and evaluation."""

import json

import pytest
from datasets import Dataset
from PIL import Image

from acd import evaluate, score
from acd.benchmark.amber import Amber
from acd.benchmark.amber_objects import SIMILAR_WORDS
from acd.datasets.responses import Response
from acd.scoring import load_benchmark
from acd.utils.errors import InputError
from acd.utils.io import read_rows
from acd.utils.json_files import read_json
from acd.utils.spreadsheets import write_workbook
from acd.utils.writing import write_json, write_text

pytestmark = pytest.mark.filterwarnings("ignore:.* is not the official file")

CAPTION_PROMPT = "Describe this image."
# The image number, query, type, truth and response of ids 1 to 8.
ITEMS = [
    (1, CAPTION_PROMPT, "generative", ["dog", "grass"], "A dog sits under a cloud. The dog is brown."),
    (2, CAPTION_PROMPT, "generative", ["tree"], "There are two trees."),
    (1, "Is the dog brown?", "discriminative-attribute-state", "yes", "Yes"),
    (2, "Is the tree red?", "discriminative-attribute-state", "no", "No"),
    (1, "Is there a cloud?", "discriminative-hallucination", "no", "Yes"),
    (2, "Is there a cloud?", "discriminative-hallucination", "no", "No"),
    (1, "Does the dog touch the grass?", "discriminative-relation", "yes", "Yes"),
    (2, "Does the tree touch the dog?", "relation", "no", "No"),
]
ROWS = [
    {"id": key, "image": f"AMBER_{number}.jpg", "query": query, "type": kind, "truth": truth, "response": response}
    for key, (number, query, kind, truth, response) in enumerate(ITEMS, 1)
]


def select_fields(rows, **sources):
    """Return `rows` with each field of `sources` taken from the field that it names."""
    return [{name: row[source] for name, source in sources.items()} for row in rows]


@pytest.fixture
def data_directory(tmp_path):
    """A repository in the official layout."""
    directory = tmp_path / "AMBER"
    queries = select_fields(ROWS, id="id", image="image", query="query")
    write_json(directory / "data/query/query_all.json", queries)
    write_json(directory / "data/query/query_generative.json", queries[:2])
    annotations = select_fields(ROWS, id="id", type="type", truth="truth")
    write_json(directory / "data/annotations.json", [row | {"hallu": ["cloud"]} for row in annotations])
    write_json(directory / "data/relation.json", {"dog": [], "grass": [], "tree": [], "cloud": []})
    write_text(directory / "data/safe_words.txt", "light\n")
    (directory / "image").mkdir()
    for number in (1, 2):
        Image.new("RGB", (32, 32), (100 * number, 0, 0)).save(directory / f"image/AMBER_{number}.jpg")
    return directory


@pytest.fixture
def score_rows(data_directory, tmp_path):
    def score_rows(rows, data=data_directory):
        write_json(tmp_path / "answers.json", rows)
        return score("amber", tmp_path / "answers.json", data)

    return score_rows


def test_captions_match_official_script_item_by_item(shared_directory):
    directory = shared_directory / "golden/amber"
    expected = read_json(directory / "expected.json")["generative"]
    amber = Amber(directory)
    responses = amber.read_answers(directory / expected.pop("answers"))
    metrics = amber.score(responses).metrics
    assert {name: round(metrics[name], 1) for name in expected} == expected
    assert {frozenset(pair) for pair in read_json(directory / "similar_pairs.json")} == SIMILAR_WORDS

    count_names = {"hallucinated": "invented", "mentions": "mentions", "covered": "found", "truth_slots": "present"}
    count_names |= {"cog_hits": "plausible found", "cog_slots": "plausible"}
    counts = amber.aggregate_counts(responses).counts
    rows = [json.loads(line) for line in (directory / "per_item.jsonl").read_text().splitlines()]
    assert len(rows) == 1004
    for row in rows:
        key = str(row.pop("id"))
        assert amber.vocabulary.find_mentions(responses[key].text) == row.pop("nouns"), key
        assert {name: counts[f"AMBER_{key}.jpg"][count_name] for name, count_name in count_names.items()} == row, key


def test_yes_no_probe_matches_official_script(shared_directory, score_rows):
    directory = shared_directory / "golden/amber"
    expected = read_json(directory / "expected.json")["discriminative"]
    rows = []
    for row in read_json(directory / "annotations.json")[1004:]:
        is_inverted = row["id"] % 5 == 0 or row["id"] % 7 == 0
        rows.append({"id": row["id"], "response": "Yes" if (row["truth"] == "yes") != is_inverted else "No"})
    result = score_rows(rows, directory)
    for category in expected.keys() - {"answers", "columns"}:
        prefix = "" if category == "all" else f"{category}_"
        assert [round(result.metrics[prefix + name], 1) for name in expected["columns"]] == expected[category]
    assert result.score == result.metrics["official_f1"] == result.metrics["strict_f1"] == 74.3


def test_primary_metric_depends_on_answered_parts(score_rows):
    rows = select_fields(ROWS, id="id", response="response")
    result = score_rows(rows)
    assert [result.metrics[name] for name in ("chair", "hal", "cog")] == [25, 50, 50]
    assert result.metrics["chair_distinct"] == pytest.approx(100 / 3)
    assert result.metrics["f1"] == pytest.approx(600 / 7, abs=0.1)
    assert result.score == result.metrics["amber_score"] == (100 - 25 + result.metrics["f1"]) / 2
    for subset, metric in [(rows[:2], "chair"), (rows[2:], "f1"), (rows[:4], "chair")]:
        part_result = score_rows(subset)
        assert (part_result.about["metric"], part_result.score) == (metric, result.metrics[metric])
        assert "amber_score" not in part_result.metrics


def test_sentences_are_read_and_exported_as_exact_strings(data_directory, tmp_path):
    amber = Amber(data_directory)
    texts = ["Yes.", "no, it is green", "There isn't one.", "**No**", "yes", ""]
    responses = {str(key): Response(text) for key, text in enumerate(texts, 3)}
    metrics = amber.score(responses).metrics
    assert [metrics[name] for name in ("precision", "recall", "official_f1")] == [100, 75, 0]
    assert metrics["unreadable"] == pytest.approx(100 / 3)
    amber.export_official_answers(responses, tmp_path)
    assert [row["response"] for row in read_json(tmp_path / "official.json")] == ["Yes", "No", "No", "No", "Yes", ""]
    assert score("amber", tmp_path / "official.json", data_directory).metrics["official_f1"] == metrics["f1"]


def test_empty_captions_have_no_score_beside_answered_questions(score_rows):
    rows = [{"id": row["id"], "response": row["response"] if row["id"] > 2 else ""} for row in ROWS]
    assert score_rows(rows).about["status"] == "mostly empty"


@pytest.mark.parametrize(
    ("rows", "row_count"),
    [
        (select_fields(ROWS[::-1], question_id="id", prompt="query", text="response", answer_id="id"), 8),
        (select_fields(ROWS, id="id", answer="truth", prediction="response"), 8),
        (select_fields(ROWS[::-1], image_path="image", question="query", prediction="response"), 8),
        (select_fields(ROWS[:2], image_id="id", caption="response"), 2),
        ({str(row["id"]): row["response"] for row in ROWS}, 8),
        (select_fields(ROWS[1::-1], doc_id="id", target="truth", input="query", filtered_resps="response"), 2),
    ],
)
def test_layouts_give_same_score(score_rows, rows, row_count):
    assert score_rows(rows) == score_rows(select_fields(ROWS[:row_count], id="id", response="response"))


def test_vlmevalkit_sheet_needs_no_data(score_rows, tmp_path):
    sources = {"question": "query", "answer": "truth", "category": "type", "image_path": "image"}
    write_workbook(tmp_path / "AMBER.xlsx", select_fields(ROWS[2:], index="id", prediction="response", **sources))
    assert score("amber", tmp_path / "AMBER.xlsx").metrics == score_rows(ROWS[2:]).metrics


@pytest.mark.parametrize(
    ("rows", "expected_error"),
    [
        (ROWS[:7], "1 not answered: 8"),
        ([*ROWS, ROWS[0]], "1 answered twice: 1"),
        ([row | {"id": row["id"] - 2} for row in ROWS[2:]], "is not that of AMBER's id 1"),
        ([ROWS[0] | {"image": "AMBER_2.jpg"}], "is not that of AMBER's id 1"),
        ([{"doc_id": 0, "target": ["tree"], "filtered_resps": ["A tree."]}], "is not that of AMBER's id 1"),
        ([{"response": "Yes"}], "no 'id', 'question_id' or 'image' field"),
    ],
)
def test_mismatched_answers_raise(score_rows, rows, expected_error):
    with pytest.raises(InputError, match=expected_error):
        score_rows(rows)


def test_hub_dataset_supplies_images_for_both_halves(data_directory, cache_directory, tmp_path):
    for path in data_directory.rglob("data/**/*.*"):
        write_text(cache_directory / "assets" / path.name, path.read_text())
    rows = [
        {"image": Image.open(data_directory / "image" / row["image"]), "question_id": row["id"], "truth": row["truth"]}
        for row in ROWS[:2]
    ]
    Dataset.from_list(rows).to_parquet(tmp_path / "hub/train-00000-of-00001.parquet")
    amber = load_benchmark("amber", tmp_path / "hub")
    assert amber.hash_sample(amber.items) == Amber(data_directory).hash_sample(amber.items)
    red_values = [image.open().getpixel((0, 0))[0] for image in amber.resolve_images(amber.select_items(), None, "")]
    assert red_values == pytest.approx([100, 200] * 4, abs=3)
    assert list(load_benchmark("amber", tmp_path / "hub", split="existence").items) == ["5", "6"]
    with pytest.raises(InputError, match="split must be one of all, discriminative"):
        load_benchmark("amber", tmp_path / "hub", split="test")

    Dataset.from_list([rows[0] | {"question_id": 2}]).to_parquet(tmp_path / "shifted/train-00000-of-00001.parquet")
    with pytest.raises(InputError, match="'truth' differs from AMBER's annotation with id 2"):
        load_benchmark("amber", tmp_path / "shifted")


def test_evaluation_samples_every_part_of_an_image(model_directory, data_directory, tmp_path):
    result = evaluate("amber", model_directory, data=data_directory, limit=1, out=tmp_path / "run", max_new_tokens=4)
    assert (result.about["replies"], result.about["metric"]) == (4, "amber_score")
    assert score("amber", tmp_path / "run") == result
    assert len(read_rows(tmp_path / "run/official.json")) == 4
    assert list(Amber(data_directory / "data/query/query_generative.json").items) == ["1", "2"]
