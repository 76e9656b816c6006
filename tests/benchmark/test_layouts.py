"""Answer files in the layouts of other tools, and the selection of the response field."""

import pytest

from acd import score
from acd.datasets.responses import Response
from acd.scoring import load_benchmark, read_answers
from acd.utils.errors import InputError
from acd.utils.json_files import read_json
from acd.utils.spreadsheets import write_workbook
from acd.utils.writing import write_json, write_rows

from helpers import OPTION_BY_BENCHMARK

POPE_QUESTIONS = {
    "random": [("Is there a dog?", "yes"), ("Is there a kite?", "no")],
    "adversarial": [("Is there a dog?", "yes"), ("Is there a cat?", "no")],
}


@pytest.fixture
def load_demo_benchmark(benchmark_settings):
    """Return a function that loads a demo benchmark. GQA's and MMHal's questions are made distinct."""

    def load_demo_benchmark(name):
        data = benchmark_settings[OPTION_BY_BENCHMARK[name]]
        if name in ("gqa", "mmhal"):
            content = read_json(data)
            for index, row in enumerate(content.values() if name == "gqa" else content):
                row["question"] = f"Question {index}?"
            write_json(data, content)
        return load_benchmark(name, data, benchmark_settings["vocabulary"])

    return load_demo_benchmark


@pytest.fixture
def read_texts(tmp_path):
    """Return a function that writes answer rows, and returns the response texts that a benchmark reads by key."""

    def read_texts(benchmark, rows, file_name="answers.jsonl"):
        write_file = write_workbook if file_name.endswith(".xlsx") else write_rows
        write_file(tmp_path / file_name, rows)
        return {key: response.text for key, response in benchmark.read_answers(tmp_path / file_name).items()}

    return read_texts


@pytest.fixture
def pope(tmp_path):
    for split, questions in POPE_QUESTIONS.items():
        rows = [
            {"question_id": number, "image": "a.jpg", "text": text, "label": label}
            for number, (text, label) in enumerate(questions, 1)
        ]
        write_rows(tmp_path / f"data/pope_{split}.json", rows)
    return load_benchmark("pope", tmp_path / "data")


@pytest.fixture
def mmbench(tmp_path):
    (tmp_path / "dev.tsv").write_text("index\tquestion\tA\tB\tanswer\n1\tWhich one?\tcat\t1.50\tA\n")
    return load_benchmark("mmbench", tmp_path / "dev.tsv")


def make_texts(benchmark):
    return {key: f"Response {index}" for index, key in enumerate(benchmark.items)}


@pytest.mark.parametrize("name", OPTION_BY_BENCHMARK)
def test_model_field_is_read_instead_of_reference(load_demo_benchmark, read_texts, name):
    benchmark = load_demo_benchmark(name)
    expected = make_texts(benchmark)
    for field_name in ("prediction", "pred", "response", "model_answer", "output"):
        rows = []
        for key, item in benchmark.items.items():
            reference = benchmark.get_ground_truth(key) if name == "mmbench" else "Reference"
            rows.append({**item.fields, "answer": reference, "caption": reference, field_name: expected[key]})
        assert read_texts(benchmark, rows) == expected


@pytest.mark.parametrize(
    ("name", "fields", "expected_names"),
    [
        ("gqa", {"pred": "a", "response": "b"}, "'pred' and 'response'"),
        ("gqa", {"text": "a", "output": "b"}, "'output' and 'text'"),
        ("vqav2", {"answer": "a", "text": "b"}, "'answer' and 'text'"),
        ("vqav2", {"answer": "a", "llava_answer": "b"}, "'answer' and 'llava_answer'"),
        ("chair", {"caption": "a", "text": "b"}, "'caption' and 'text'"),
        ("chair", {"caption": "a", "pred_caption": "b"}, "'caption' and 'pred_caption'"),
    ],
)
def test_two_candidate_fields_are_rejected(load_demo_benchmark, read_texts, name, fields, expected_names):
    benchmark = load_demo_benchmark(name)
    with pytest.raises(InputError, match=f"record 1: both {expected_names} could be the response"):
        read_texts(benchmark, [{**item.fields, **fields} for item in benchmark.items.values()])


def test_missing_prediction_never_falls_back_to_reference(pope, read_texts):
    rows = [{**item.fields, "answer": "yes", "prediction": "No"} for item in pope.items.values()]
    rows[0]["prediction"] = None
    rows[1]["prediction"] = "Failed to obtain answer via API."
    assert list(read_texts(pope, rows).values()) == ["", "", "No", "No"]

    del rows[0]["prediction"]
    with pytest.raises(InputError, match="record 1: no response in 'prediction'"):
        read_texts(pope, rows)


@pytest.mark.parametrize(
    ("name", "metric_name", "id_field"),
    [
        ("pope", "pope_accuracy", "question_id"),
        ("chair", "coco_cap_chair_i", "image_id"),
        ("mmbench", "gpt_eval_score", "index"),
        ("mmvet", "gpt_eval_score", "question_id"),
        ("gqa", None, None),
        ("vqav2", None, None),
    ],
)
def test_lmms_eval_samples_are_read(load_demo_benchmark, pope, read_texts, name, metric_name, id_field):
    benchmark = pope if name == "pope" else load_demo_benchmark(name)
    expected = make_texts(benchmark)
    rows = []
    for index, (key, item) in enumerate(benchmark.items.items()):
        row = {"doc_id": index, "target": "Reference", "filtered_resps": [expected[key]], "input": item.prompt}
        if metric_name:
            row[metric_name] = {id_field: item.fields[id_field], "prediction": "parsed", "pred": ["parsed"]}
        rows.append(row)
    assert read_texts(benchmark, rows[::-1]) == expected


def test_older_lmms_eval_log_is_read(pope, read_texts):
    expected = make_texts(pope)
    logs = [
        {"doc_id": index, "doc": {**item.fields, "answer": "yes"}, "filtered_resps": [expected[key]]}
        for index, (key, item) in enumerate(pope.items.items())
    ]
    assert read_texts(pope, [{"args": {}, "logs": logs}]) == expected


def test_chair_reads_llava_and_rlhf_v_rows(load_demo_benchmark, read_texts):
    chair = load_demo_benchmark("chair")
    expected = make_texts(chair)
    llava_rows = [
        {"question_id": key, "prompt": "Describe.", "text": text, "answer_id": "a", "caption": "Reference"}
        for key, text in expected.items()
    ]
    rlhf_v_rows = [
        {"question_id": index, "raw_question": "Describe.", "answer": text, "metainfos": {"image_id": key}}
        for index, (key, text) in enumerate(expected.items())
    ]
    assert read_texts(chair, llava_rows) == read_texts(chair, rlhf_v_rows) == expected
    with pytest.raises(InputError, match="no 'image_id'"):
        read_texts(chair, [{"question": chair.prompt, "answer": text} for text in expected.values()])


@pytest.mark.parametrize("name", ["mmhal", "mmvet", "gqa"])
def test_rows_without_ids_are_joined_only_if_questions_match(load_demo_benchmark, read_texts, name):
    benchmark = load_demo_benchmark(name)
    expected = make_texts(benchmark)
    rows = [
        {"index": index, "question": item.prompt, "answer": "Reference", "prediction": expected[key]}
        for index, (key, item) in enumerate(benchmark.items.items())
    ]
    assert read_texts(benchmark, rows, "model.xlsx") == expected
    with pytest.raises(InputError, match="no id, and its question is not"):
        read_texts(benchmark, rows[1:] + rows[:1], "model.xlsx")


@pytest.mark.filterwarnings("ignore:.*no answers to")
@pytest.mark.parametrize("splits", [["random"], ["adversarial"], ["adversarial", "random"]])
def test_pope_infers_splits_from_questions(pope, read_texts, splits):
    expected = {f"{split} {number}": f"{split} response {number}" for split in splits for number in (1, 2)}
    rows = [{"question": pope.items[key].prompt, "answer": text} for key, text in expected.items()]
    assert read_texts(pope, rows) == expected
    with pytest.raises(InputError, match="not those of exactly one split, in order"):
        read_texts(pope, rows[::-1])


def test_vlmevalkit_pope_is_scored_with_its_own_labels(tmp_path):
    cells = [
        ("dog", "Yes", "popular,random", "Yes"),
        ("cat", "No", "random", "No"),
        ("kite", "No", "popular", "Yes"),
        ("dog", "Yes", "random", "Yes"),
    ]
    rows = [
        {"index": index, "question": f"Is there a {name}?", "answer": label, "category": splits, "prediction": text}
        for index, (name, label, splits, text) in enumerate(cells)
    ]
    write_workbook(tmp_path / "model_POPE.xlsx", rows)
    metrics = score("pope", tmp_path / "model_POPE.xlsx").metrics
    assert [metrics[name] for name in ("random_f1", "popular_f1", "f1")] == pytest.approx([100, 200 / 3, 250 / 3])


def test_vlmevalkit_gqa_and_mmvet_are_read_with_their_own_labels(tmp_path):
    rows = [
        {"index": 1, "question": "What color?", "answer": "red", "category": "rec,ocr", "prediction": "Red."},
        {"index": 2, "question": "How many?", "answer": "2", "category": "math", "prediction": None},
    ]
    write_workbook(tmp_path / "model.xlsx", rows)
    assert score("gqa", tmp_path / "model.xlsx").score == 50

    mmvet, responses, _ = read_answers("mmvet", tmp_path / "model.xlsx")
    assert responses == {"v1_0": Response("Red."), "v1_1": Response("")}
    assert (mmvet.references["v1_0"], mmvet.capabilities["v1_0"]) == ("red", ["ocr", "rec"])


@pytest.mark.parametrize(
    ("matching_fields", "other_fields", "expected_error"),
    [
        ({"A": "cat", "B": "1.5"}, {"A": "1.50", "B": "cat"}, "'A' .'1.50', expected 'cat'."),
        ({"options": ["cat", "1.50"]}, {"options": ["cat", "dog"]}, "'B' .'dog', expected '1.50'."),
        ({"prompt": "Which one?\nA. cat\nB. 1.50"}, {"prompt": "Which one?\nA. 1.50\nB. cat"}, "option A of"),
        ({"question": "Which one?"}, {"question": "How many?"}, "the question 'How many"),
        ({"answer": "A"}, {"answer": "B"}, "'answer' .'B', expected 'A'."),
    ],
)
def test_mmbench_rejects_answers_to_other_edition(mmbench, read_texts, matching_fields, other_fields, expected_error):
    assert read_texts(mmbench, [{"index": 1, "prediction": "A", **matching_fields}]) == {"1": "A"}
    with pytest.raises(InputError, match=f"{expected_error}.*differs from index 1 of the data"):
        read_texts(mmbench, [{"index": 1, "prediction": "A", **other_fields}])


def test_mmbench_rejects_own_answers_to_other_edition(mmbench, read_texts, tmp_path):
    rows = [mmbench.build_answer_row(mmbench.items["1"], Response("A"))]
    assert read_texts(mmbench, rows) == {"1": "A"}
    (tmp_path / "other.tsv").write_text("index\tquestion\tA\tB\tanswer\n1\tWhich one?\t1.50\tcat\tB\n")
    with pytest.raises(InputError, match="option A of the prompt"):
        read_texts(load_benchmark("mmbench", tmp_path / "other.tsv"), rows)


def test_chair_reads_output_of_official_script(load_demo_benchmark, tmp_path):
    chair = load_demo_benchmark("chair")
    key = next(iter(chair.items))
    write_json(tmp_path / "chair.json", {"sentences": [{"image_id": key, "caption": "A."}], "overall_metrics": {}})
    assert chair.read_answers(tmp_path / "chair.json") == {key: Response("A.")}


@pytest.mark.parametrize(
    ("build_fields", "cause"),
    [
        (lambda question, label: {"answer": label, "outputs": "Maybe"}, "both 'answer' and 'outputs'"),
        (lambda question, label: {"question": question, "text": question, "pred_ans": label}, "no response in"),
        (lambda question, label: {"answer": label, "pred": int(label == "yes")}, "'pred' holds only 0 and 1"),
    ],
)
def test_ambiguous_response_field_is_refused(pope, read_texts, build_fields, cause):
    rows = [
        item.fields | build_fields(item.prompt.split("\n")[0], "yes" if pope.labels[key] else "no")
        for key, item in pope.items.items()
    ]
    with pytest.raises(InputError, match=cause):
        read_texts(pope, rows)


def test_pope_inline_label_and_image_come_from_their_own_fields(tmp_path):
    rows = [
        {"question": f"Is there a {name}?", "response": "No.", "answer": "no", "gt_answer": "yes", "image_source": "7"}
        for name in ("dog", "cat")
    ]
    write_rows(tmp_path / "answers.jsonl", rows)
    result = score("pope", tmp_path / "answers.jsonl")
    assert (result.metrics["accuracy"], result.about["images"]) == (0, 1)
