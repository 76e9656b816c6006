"""The benchmark registry, and scoring on files small enough to verify manually."""

import subprocess
import sys

import pytest

from acd import score
from acd.benchmark.chair import Chair
from acd.benchmark.gqa import Gqa
from acd.benchmark.mentions import ObjectVocabulary
from acd.benchmark.pope import parse_strict_answer
from acd.datasets.responses import Response, Verdict
from acd.scoring import BENCHMARKS, get_benchmark_class, load_benchmark
from acd.utils.errors import InputError
from acd.utils.writing import write_json, write_rows

from helpers import OPTION_BY_BENCHMARK

pytestmark = pytest.mark.filterwarnings("ignore:.*no answers to")

GQA_QUESTION = {"imageId": "n1", "question": "What?", "answer": "a"}


@pytest.fixture
def score_pope(tmp_path):
    """Return a function that scores answer rows against two splits, each labeled yes, yes, no, no."""
    questions = [
        {"question_id": number, "image": f"{number}.jpg", "text": f"Is there a {number}?", "label": label}
        for number, label in enumerate(["yes", "yes", "no", "no"], 1)
    ]
    for split in ("random", "adversarial"):
        write_rows(tmp_path / f"coco_pope_{split}.json", questions)

    def score_pope(rows, **options):
        write_rows(tmp_path / "answers.jsonl", rows)
        return score("pope", tmp_path / "answers.jsonl", tmp_path, **options)

    return score_pope


def make_answers(*texts):
    return [{"category": "random", "question_id": number, "answer": text} for number, text in enumerate(texts, 1)]


def test_pope_strict_metrics_ignore_case_and_count_unreadable_as_incorrect(score_pope):
    metrics = score_pope(make_answers("Yes.", "", "NO", "Hmm")).metrics
    expected = {"accuracy": 50, "yes_share": 50, "strict_accuracy": 50, "strict_f1": 50, "unreadable": 50}
    assert {name: metrics[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("response", "expected"),
    [("No!", False), ("Answer:\nNo", False), (" yes\n", True), ("Nothing", None), ("yes,no", None), ("Answer", None)],
)
def test_parse_strict_answer_requires_leading_yes_or_no(response, expected):
    assert parse_strict_answer(response) is expected


@pytest.mark.parametrize(
    "text", ["NO", "**No**", "No!", "no\nThe image shows a cat.", "There isn't one.", "It is: __no__"]
)
def test_pope_score_ignores_case_and_markup(score_pope, text):
    result = score_pope(make_answers("YES", "**Yes**", text, text))
    assert result.score == result.metrics["accuracy"] == 100
    assert result.metrics["official_f1"] == pytest.approx(200 / 3)


@pytest.mark.parametrize("name", OPTION_BY_BENCHMARK)
def test_mostly_empty_responses_have_no_score(benchmark_settings, tmp_path, name):
    data = benchmark_settings[OPTION_BY_BENCHMARK[name]]
    benchmark = load_benchmark(name, data, benchmark_settings["vocabulary"])
    texts = ["A"] + [" \n"] * (len(benchmark.items) - 1)
    rows = map(benchmark.build_answer_row, benchmark.items.values(), map(Response, texts), strict=True)
    write_rows(tmp_path / "answers.jsonl", rows)
    result = score(name, tmp_path / "answers.jsonl", data, benchmark_settings["vocabulary"])
    assert (result.score, result.metrics, result.intervals) == (None, {}, {})
    assert (result.about["status"], result.about["empty"]) == ("mostly empty", len(texts) - 1)


def test_partly_empty_responses_are_incorrect_and_cause_warning(score_pope):
    result = score_pope(make_answers("Yes", "", "No", "No"))
    assert result.metrics["accuracy"] == 75
    assert result.about["warning"] == "1 of 4 responses are empty"


@pytest.mark.parametrize(
    ("name", "verdict", "expected"),
    [
        *(("mmhal", text, 5) for text in ["**Rating:** 5", "Rating: **5**", "*Rating*: 5", "### Rating\n5, good"]),
        *(("mmhal", text, None) for text in ["**Rating:** 5 or **Rating:** 1", "**Rating:** 10", "**Rating:** none"]),
        *(("mmvet", text, 0.5) for text in ["**0.5**", "`0.5`", "0.5\nPartly", "**Correctness:** 0.5"]),
        ("mmvet", "**1**", 1),
        *(("mmvet", text, None) for text in ["**0.", "**0", "**1.5**"]),
    ],
)
def test_parse_rating_reads_markdown(benchmark_settings, name, verdict, expected):
    assert load_benchmark(name, benchmark_settings[name]).parse_rating(verdict) == expected


def test_mmhal_reads_bold_label_in_requested_verdict(benchmark_settings):
    mmhal = load_benchmark("mmhal", benchmark_settings["mmhal"])
    verdict = mmhal.request_verdict(lambda prompt, **options: Verdict("judge", "- **Rating**: 5, good"), "prompt")
    assert mmhal.parse_rating(verdict.text) == 5


def test_custom_vocabulary_matches_irregular_plurals(tmp_path):
    plurals = {
        "shelf": "shelves",
        "book shelf": "book shelves",
        "knife": "knives",
        "hoof": "hooves",
        "cactus": "cacti",
        "mouse": "mice",
        "child": "children",
        "person": "people",
        "tomato": "tomatoes",
        "die": "dice",
        "olive": "olives",
        "roof": "roofs",
    }
    (tmp_path / "vocabulary.txt").write_text("\n".join(plurals))
    vocabulary = ObjectVocabulary(tmp_path / "vocabulary.txt")
    assert vocabulary.find_mentions(", ".join(plurals.values())) == list(plurals)
    assert vocabulary.find_mentions(", ".join(plurals)) == list(plurals)


def test_pope_warns_about_missing_split(score_pope):
    with pytest.warns(UserWarning, match="no answers to adversarial"):
        score_pope(make_answers(*"abcd"))


def test_pope_f1_is_zero_if_all_answers_are_no(score_pope):
    assert score_pope(make_answers(*["No"] * 4)).score == 0


@pytest.mark.parametrize(
    ("rows", "expected_error"),
    [
        (make_answers("a", "b", "c"), "1 not answered: random 4"),
        (make_answers(*"abcd") + make_answers("a"), "1 answered twice: random 1"),
        (make_answers(*"abcde"), "1 not in the data: random 5"),
        ([row | {"image": "9.jpg"} for row in make_answers(*"abcd")], "another split or edition"),
        ([row | {"question": "Is there a cat?"} for row in make_answers(*"abcd")], "another split or edition"),
        ([row | {"text": "No"} for row in make_answers(*"abcd")], "could be the response"),
        ([row | {"text": "Is there a 1?"} for row in make_answers("a", None, "c", "d")], "record 2: no response"),
        ([{"question_id": number, "text": "Yes"} for number in range(1, 5)], "do not identify their split"),
    ],
)
def test_pope_rejects_mismatched_answers(score_pope, rows, expected_error):
    with pytest.raises(InputError, match=expected_error):
        score_pope(rows)


def test_custom_vocabulary_applies_chair_phrase_rules(tmp_path):
    (tmp_path / "vocabulary.txt").write_text("person, baby, passenger\nelephant\ntrain\nchair, seat\ntoilet\nphone")
    vocabulary = ObjectVocabulary(tmp_path / "vocabulary.txt")
    caption = "A baby elephant, a passenger train on a train track, a toilet seat and a cell phone."
    assert vocabulary.find_mentions(caption) == ["elephant", "train", "toilet", "phone"]


def test_chair_sample_depends_on_seed_but_not_on_order(tmp_path):
    (tmp_path / "vocabulary.txt").write_text("dog")

    def sample_keys(image_ids, seed):
        write_json(tmp_path / "objects.json", dict.fromkeys(image_ids, ["dog"]))
        chair = Chair(tmp_path / "objects.json", tmp_path / "vocabulary.txt")
        return {item.key for item in chair.select_items(seed=seed)}

    keys = sample_keys(range(600), seed=0)
    assert len(keys) == 500
    assert sample_keys(reversed(range(600)), seed=0) == keys
    assert sample_keys(range(600), seed=1) != keys


def test_reliance_reads_given_question_file_and_normalizes_unanimous_references(tmp_path):
    questions = [{"question_id": number, "image_id": number, "question": "Which color?"} for number in (1, 2)]
    labels = {"multiple_choice_answer": "Red", "answers": [{"answer": "Red"}] * 10}
    annotations = [{"question_id": number} | labels for number in (1, 2)]
    answers = [{"question_id": 1, "blank": is_blank, "answer": "Red"} for is_blank in (False, True)]
    write_json(tmp_path / "all_annotations.json", {"annotations": annotations})
    write_json(tmp_path / "all_questions.json", {"questions": questions})
    write_json(tmp_path / "subset.json", {"questions": questions[:1]})
    write_rows(tmp_path / "answers.jsonl", answers)
    assert score("reliance", tmp_path / "answers.jsonl", tmp_path / "subset.json").score == 100


@pytest.mark.parametrize("overrides", [{"imageId": "n2"}, {"question": "Why?"}, {"answer": "b"}])
def test_sample_hash_depends_on_items_but_not_on_responses(tmp_path, overrides):
    def compute_sample_hash(question, response):
        write_json(tmp_path / "questions.json", {"1": question})
        write_rows(tmp_path / "answers.jsonl", [{"questionId": "1", "prediction": response}])
        return score("gqa", tmp_path / "answers.jsonl", tmp_path / "questions.json").about["sample"]

    sample_hash = compute_sample_hash(GQA_QUESTION, "a")
    assert compute_sample_hash(GQA_QUESTION, "b") == sample_hash
    assert compute_sample_hash(GQA_QUESTION | overrides, "a") != sample_hash


def test_score_rejects_verdicts_for_benchmark_without_judge(score_pope):
    with pytest.raises(InputError, match="requires a benchmark with a judge, .*, got 'pope'"):
        score_pope(make_answers(*"abcd"), verdicts="grades.json")


def test_score_rejects_verdicts_with_judge(mmvet):
    with pytest.raises(InputError, match="mutually exclusive, got 'grades.json' and 'custom'"):
        mmvet(verdicts="grades.json", judge="custom")


def test_registry_keys_equal_benchmark_names():
    assert [benchmark_class.name for benchmark_class in BENCHMARKS.values()] == list(BENCHMARKS)


def test_get_benchmark_class_ignores_case_and_hyphens():
    assert get_benchmark_class("MM-Vet") is BENCHMARKS["mmvet"]
    with pytest.raises(InputError, match="unknown benchmark 'vet'; choose from pope, chair"):
        get_benchmark_class("vet")


def test_score_uses_registered_class_and_passes_only_declared_options(tmp_path, monkeypatch):
    class CustomGqa(Gqa):
        name = "custom-gqa"

    monkeypatch.setitem(BENCHMARKS, CustomGqa.name, CustomGqa)
    write_json(tmp_path / "questions.json", {"1": GQA_QUESTION})
    write_rows(tmp_path / "answers.jsonl", [{"questionId": "1", "prediction": "a"}])
    result = score("custom-gqa", tmp_path / "answers.jsonl", tmp_path / "questions.json", vocabulary="missing.txt")
    assert result.benchmark == "custom-gqa"
    assert result.score == 100


def test_registry_does_not_import_heavy_libraries():
    script = (
        "import sys, acd.scoring\n"
        "assert not (imported := {'nltk', 'textblob', 'openai', 'openpyxl', 'datasets'} & set(sys.modules)), imported\n"
        "import acd.cli, acd.reports.html_report\n"
        "assert 'torch' not in sys.modules"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
