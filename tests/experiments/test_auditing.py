"""Captions, audits and tuning on unlabeled images."""

import shutil
from pathlib import Path

import papermill
import pytest

from acd import ACDConfig, ACDTrainer, audit, merge
from acd.datasets.responses import Response
from acd.text.objects import find_object_mentions
from acd.tiny import create_tiny_records
from acd.utils.errors import InputError
from acd.utils.json_files import read_json

from helpers import ParsedPage, get_request_content, run_cli


@pytest.fixture
def image_directory(demo_settings, tmp_path):
    directory = tmp_path / "photos"
    (directory / "trip").mkdir(parents=True)
    for number, name in [(1, "007.png"), (2, "b.png"), (3, "trip/b.png"), (4, "c.png")]:
        shutil.copy(demo_settings["images"] / f"{number}.png", directory / name)
    return directory


def test_caption_writes_row_per_image(model_directory, image_directory, tmp_path):
    settings = {"model": model_directory, "images": image_directory, "max_new_tokens": 4}
    run_cli("caption", out=tmp_path / "default", **settings)
    run_cli("caption", out=tmp_path / "other", prompt="What color is the sun?", **settings)
    rows = read_json(tmp_path / "default/captions.jsonl")
    assert [row["image"] for row in rows] == ["007.png", "b.png", "c.png", "trip/b.png"]
    assert read_json(tmp_path / "other/scores.json")["about"]["prompt"] == "What color is the sun?"


def test_object_mentions_omit_abstract_and_negated_nouns():
    caption = "The image has a calm atmosphere. Two women are holding umbrellas near a fire hydrant; there are no cars."
    assert [mention.name for mention in find_object_mentions(caption)] == ["woman", "umbrella", "fire hydrant"]


def test_audit_counts_checker_answers(get_tiny_model, image_directory, chat_server, tmp_path, monkeypatch):
    texts = iter(["A dog, a dog and a <b>cat</b> near a cat.", "A dog on a bench."])

    def generate_captions(evaluation, model, directory, title):
        return dict.fromkeys(evaluation.benchmark.items, Response(next(texts), False))

    monkeypatch.setattr("acd.evaluation.EvaluationSet.generate_responses", generate_captions)
    chat_server.answer = lambda request: "No." if "a cat" in get_request_content(request)[1]["text"] else "Yes."
    settings = {
        "images": image_directory,
        "checker": "checker",
        "checker_endpoint": chat_server.url,
        "out": tmp_path / "out",
    }
    models = [get_tiny_model("idefics3"), get_tiny_model("llava")]
    base, tuned = audit(models, **settings).arms
    assert (base.measures["audit.doubted"].value, base.measures["audit.verified"].value) == (50, 1)
    assert (tuned.minus_base["audit.doubted"].value, tuned.minus_base["audit.verified"].value) == (-50, 1)
    assert len(chat_server.requests) == 4 * 3

    assert audit(models, **settings).arms == [base, tuned]
    assert len(chat_server.requests) == 4 * 3
    page = (tmp_path / "out/audit.html").read_text()
    assert '<mark class="hallucinated" title="cat">cat</mark>' in page
    assert "&lt;b&gt;" in page
    assert ParsedPage(page).tags.count("img") == 4


def test_audit_rejects_related_checker(model_directory, image_directory, tmp_path):
    run = ACDTrainer(model_directory, ACDConfig(out=tmp_path / "run", max_steps=1), create_tiny_records()).train()
    for model in (model_directory, run, merge(run, tmp_path / "merged")):
        with pytest.raises(InputError, match="has the same base model"):
            audit(model, images=image_directory, checker=model_directory, out=tmp_path / "out")


def test_notebook_trains_without_held_out_images(model_directory, image_directory, chat_server, tmp_path):
    for path in image_directory.glob("*.png"):  # a copy of a held-out image must not be trained on
        shutil.copy(path, image_directory / "trip" / f"copy-{path.name}")
    chat_server.answer = lambda request: "Yes"
    parameters = {"model": model_directory, "images": image_directory, "out": tmp_path / "out", "checker": "checker"}
    parameters = {name: str(value) for name, value in parameters.items()}
    parameters |= {"checker_endpoint": chat_server.url, "held_out": 1, "max_new_tokens": 8}
    papermill.execute_notebook(Path(__file__).parents[2] / "nbs/tune.ipynb", None, parameters, progress_bar=False)

    (row, _) = (read_json(path) for path in (tmp_path / "out/audit").glob("captions/*/captions.jsonl"))
    assert read_json(tmp_path / "out/model/run.json")["records"] == (6 if row["image"] == "trip/b.png" else 5)
    assert [arm["name"] for arm in read_json(tmp_path / "out/audit/results.json")["arms"]] == ["Base", "Tuned"]
