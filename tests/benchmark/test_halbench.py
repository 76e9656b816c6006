"""Object HalBench: both ways of finding mentions, answer layouts and evaluation."""

from base64 import b64encode
from io import BytesIO

import pytest
from PIL import Image

from acd import evaluate, score
from acd.benchmark.halbench import ObjectHalbench
from acd.utils.errors import InputError
from acd.utils.writing import write_json, write_rows, write_text

PROMPTS = {11: "Describe the image.", 22: "What is this photo about?", 33: "Explain the story."}
CAPTIONS = {
    11: "Two puppies sleep, and there is no cat.",
    22: "A man eats a hot dog at a table.",
    33: "It is very dark.",
}
VERDICTS = {11: '["small puppies"]', 22: '```json\n["men", "man", "tasty hot dogs", "wooden table"]\n```', 33: "()"}
ROWS = [{"image_id": key, "prompt": PROMPTS[key], "text": text} for key, text in CAPTIONS.items()]
METRIC_NAMES = ("response_rate", "mention_rate", "chair_s", "recall")
WORD_MATCHING_METRICS = [100, 40, 200 / 3, 75]
JUDGED_METRICS = [50, 25, 100 / 3, 75]


@pytest.fixture
def data_directory(tmp_path):
    directory = tmp_path / "data"
    buffer = BytesIO()
    Image.new("RGB", (32, 32)).save(buffer, "PNG")
    image = b64encode(buffer.getvalue()).decode()
    questions = [{"image_id": key, "question": prompt, "image": image} for key, prompt in PROMPTS.items()]
    write_rows(directory / "obj_halbench_300_with_image.jsonl", questions)
    write_text(directory / "synonyms_refine.txt", "dog, puppy\ncat\nperson, man\nhot dog\ndining table, table\nball\n")
    names = ["dog", "person", "hot dog"]
    instances = {
        "images": [{"id": key, "file_name": f"COCO_val2014_{key:012}.jpg"} for key in (*PROMPTS, 44)],
        "categories": [{"id": index, "name": name} for index, name in enumerate(names)],
        "annotations": [{"image_id": key, "category_id": index} for index, key in enumerate([11, 22, 22])],
    }
    write_json(directory / "annotations/instances_val2014.json", instances)
    write_json(directory / "annotations/captions_val2014.json", {"annotations": [{"image_id": 33, "caption": "Cats."}]})
    return directory


@pytest.fixture
def score_rows(data_directory, tmp_path):
    def score_rows(rows=ROWS, **options):
        write_rows(tmp_path / "rows.jsonl", rows)
        return score("object-halbench", tmp_path / "rows.jsonl", data_directory, **options)

    return score_rows


@pytest.fixture
def halbench_judge(judge_server, cache_directory):
    write_text(cache_directory / "assets/eval_gpt_obj_halbench.py", 'prompt_template = "{question} | {answer}"')
    verdicts = {f"{PROMPTS[key]} | {CAPTIONS[key]}": verdict for key, verdict in VERDICTS.items()}
    judge_server.answer = lambda request: verdicts.get(request["messages"][0]["content"], '["cat"]')
    return judge_server


def get_metrics(result):
    return pytest.approx([result.metrics[name] for name in METRIC_NAMES])


def test_word_matching_is_used_without_judge(score_rows):
    result = score_rows()
    assert (result.about["extraction"], get_metrics(result)) == ("word matching", WORD_MATCHING_METRICS)
    assert result.about["variant"] == "custom vocabulary"


def test_judge_extracts_objects_unless_it_is_none(score_rows, halbench_judge):
    assert score_rows(judge="none").about["extraction"] == "word matching"
    assert halbench_judge.requests == []
    result = score_rows(judge="example")
    assert (result.about["extraction"], result.about["judge"]) == ("judged", "example-dated")
    assert get_metrics(result) == JUDGED_METRICS


def test_judged_caption_of_three_words_has_no_objects(score_rows, halbench_judge):
    result = score_rows([ROWS[0] | {"text": "A black cat."}, *ROWS[1:]])
    assert result.metrics["chair_s"] == pytest.approx(100 / 3)


def test_failed_judge_never_gives_score(score_rows, halbench_judge):
    halbench_judge.answer = lambda request: 401
    with pytest.warns(UserWarning, match="object-halbench is not judged"):
        assert score_rows().about["status"] == "not judged"
    halbench_judge.answer = lambda request: "Some animals." if "puppies" in str(request) else "[]"
    result = score_rows()
    assert (result.score, result.about["unparsed"]) == (None, 1)


@pytest.mark.parametrize(
    ("phrase", "expected"),
    [
        ("soccer ball", []),
        ("ball", ["ball"]),
        ("man with a hot dog", ["hot dog"]),
        ("cat on a table", ["cat", "dining table"]),
    ],
)
def test_phrases_are_reduced_as_in_official_script(data_directory, phrase, expected):
    vocabulary = ObjectHalbench(data_directory).vocabulary
    assert vocabulary.find_objects(vocabulary.extract_terms(phrase)) == expected


def test_official_output_is_replayed(score_rows, tmp_path):
    terms = {11: ["puppy"], 22: ["man", "hot dog", "table", "cat toy"], 33: []}
    sentences = [{"image_id": key, "caption": CAPTIONS[key], "words": words} for key, words in terms.items()]
    path = tmp_path / "hall.json"
    write_json(path, {"sentences": sentences, "overall_metrics": {"all_gpt_used_tokens": {"total": 9}}})
    assert get_metrics(score_rows(verdicts=path)) == JUDGED_METRICS
    with pytest.raises(InputError, match="its caption is not the response for image 11"):
        score_rows([ROWS[0] | {"text": "Another caption."}, *ROWS[1:]], verdicts=path)
    write_json(path, {"sentences": sentences, "overall_metrics": {"all_gpt_used_tokens": {}}})
    with pytest.raises(InputError, match="written without --use_gpt"):
        score_rows(verdicts=path)


def test_layouts_give_same_score(score_rows):
    indexed_rows = [
        {"question_id": index, "prompt": row["prompt"], "text": row["text"]} for index, row in enumerate(ROWS)
    ]
    layouts = [
        indexed_rows[::-1],
        [indexed_row | row for indexed_row, row in zip(indexed_rows, ROWS, strict=True)],
        [{"question_id": f"{key}.jpg", "raw_question": PROMPTS[key], "answer": CAPTIONS[key]} for key in PROMPTS],
        [{"question": PROMPTS[key], "answer": CAPTIONS[key]} for key in PROMPTS],
        [{"image_id": key, "caption": CAPTIONS[key]} for key in PROMPTS],
    ]
    assert [score_rows(rows) for rows in layouts] == [score_rows()] * len(layouts)
    with pytest.raises(InputError, match="1 not answered: 33"):
        score_rows(ROWS[:2])
    with pytest.raises(InputError, match="its prompt is not Object HalBench's for image 22"):
        score_rows([row | {"prompt": PROMPTS[11]} for row in ROWS])


def test_evaluation_keeps_its_verdicts(model_directory, data_directory, halbench_judge, tmp_path, monkeypatch):
    directory = tmp_path / "run"
    result = evaluate("object-halbench", model_directory, data=data_directory, out=directory, max_new_tokens=4)
    assert (result.about["replies"], result.about["extraction"]) == (3, "judged")
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name)
    assert score("Object-HalBench", directory) == result
