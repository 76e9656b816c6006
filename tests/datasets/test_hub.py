"""Benchmarks that are read from a Hugging Face data set."""

import errno
import shutil
from pathlib import Path
from types import SimpleNamespace
from zipfile import ZipFile

import datasets
import huggingface_hub
import pytest
from datasets import Dataset
from PIL import Image

from acd import ablate
from acd.config.evaluation import EvalConfig
from acd.datasets.hub import HubDataset, resolve_data_source
from acd.datasets.records import load_records
from acd.evaluation import Evaluation
from acd.utils.errors import InputError
from acd.utils.hashing import hash_values
from acd.utils.json_files import read_json
from acd.utils.spreadsheets import read_spreadsheet
from acd.utils.writing import write_rows

from helpers import OPTION_BY_BENCHMARK


def save_hub_layout(directory, configs):
    """Write Parquet files and a data set card. `configs` maps a configuration name to (split, rows)."""
    card = "---\nconfigs:\n"
    for name, (split, rows) in configs.items():
        (directory / name).mkdir(parents=True)
        Dataset.from_list(rows).to_parquet(directory / name / f"{split}-00000-of-00001.parquet")
        card += f"- config_name: {name}\n  data_files:\n  - split: {split}\n    path: {name}/{split}-*\n"
    (directory / "README.md").write_text(card + "---\n")
    return directory


def open_image(settings, image_id):
    return Image.open(settings["images"] / f"{str(image_id).removesuffix('.png')}.png")


def build_pope_configs(settings):
    rows = []
    for split in ("random", "popular", "adversarial"):
        rows.extend(
            {
                "question_id": str(entry["question_id"]),
                "question": entry["text"],
                "answer": entry["label"],
                "category": split,
                "image_source": entry["image"].removesuffix(".png"),
                "image": open_image(settings, entry["image"]),
            }
            for entry in read_json(settings["pope"] / f"pope_{split}.json")
        )
    return {"default": ("test", rows)}


def build_chair_configs(settings):
    rows = [
        {"question_id": int(image_id), "gt_object": objects, "image": open_image(settings, image_id)}
        for image_id, objects in read_json(settings["chair"]).items()
    ]
    return {"default": ("test", rows)}


def build_mmhal_configs(settings):
    rows = [entry | {"image_path": open_image(settings, entry["image_src"])} for entry in read_json(settings["mmhal"])]
    return {"default": ("test", rows)}


def build_mmvet_configs(settings):
    rows = [
        {
            "question_id": question_id,
            "question": entry["question"],
            "answer": entry["answer"],
            "capability": ",".join(entry["capability"]),
            "image": open_image(settings, entry["imagename"]),
        }
        for question_id, entry in read_json(settings["mmvet"]).items()
    ]
    return {"default": ("test", rows)}


def build_mmbench_configs(settings):
    rows = []
    for row in read_spreadsheet(settings["mmbench"]):
        index = int(row.fields["index"])
        image = open_image(settings, index % 1_000_000)
        rows.append(row.fields | {"index": index, "hint": "nan", "D": "nan", "image": image})
    return {"en": ("dev", rows)}


def build_gqa_configs(settings):
    question_rows = [
        entry | {"id": question_id, "imageId": str(entry["imageId"])}
        for question_id, entry in read_json(settings["gqa"]).items()
    ]
    image_rows = [{"id": row["imageId"], "image": open_image(settings, row["imageId"])} for row in question_rows]
    return {
        "testdev_balanced_instructions": ("testdev", question_rows),
        "testdev_balanced_images": ("testdev", image_rows),
    }


def build_vqa_configs(settings):
    questions = read_json(settings["vqa"] / "questions.json")["questions"]
    annotations = read_json(settings["vqa"] / "annotations.json")["annotations"]
    rows = [
        question | annotation | {"image": open_image(settings, question["image_id"])}
        for question, annotation in zip(questions, annotations, strict=True)
    ]
    return {"default": ("validation", rows)}


# Each function converts a benchmark's official files to the configurations and columns of its Hub data set.
CONFIG_BUILDERS = {
    "pope": build_pope_configs,
    "chair": build_chair_configs,
    "mmhal": build_mmhal_configs,
    "mmvet": build_mmvet_configs,
    "mmbench": build_mmbench_configs,
    "gqa": build_gqa_configs,
    "vqav2": build_vqa_configs,
    "reliance": build_vqa_configs,
}


def redirect_hub(monkeypatch, directory):
    """Resolve every Hub id to the local data set in `directory`."""
    load_builder = datasets.load_dataset_builder
    monkeypatch.setattr(datasets, "load_dataset_builder", lambda name, config: load_builder(str(directory), config))


@pytest.mark.parametrize("name", OPTION_BY_BENCHMARK)
def test_hub_dataset_matches_official_files(benchmark_settings, tmp_path, monkeypatch, name):
    def load_items(**settings):
        evaluation = Evaluation(name, EvalConfig(vocabulary=benchmark_settings["vocabulary"], **settings))
        return {
            item.key: (item.prompt, image.open().tobytes(), evaluation.benchmark.get_ground_truth(item.key))
            for item, image in zip(evaluation.items, evaluation.images, strict=True)
        }

    directory = save_hub_layout(tmp_path / "copy", CONFIG_BUILDERS[name](benchmark_settings))
    expected = load_items(data=benchmark_settings[OPTION_BY_BENCHMARK[name]], images=benchmark_settings["images"])
    assert load_items(data=directory) == expected
    redirect_hub(monkeypatch, directory)
    assert load_items(data="example/copy") == expected


def test_cached_dataset_loads_offline(benchmark_settings, tmp_path, monkeypatch):
    directory = save_hub_layout(tmp_path / "hub", build_gqa_configs(benchmark_settings))
    redirect_hub(monkeypatch, directory)
    expected_digest = Evaluation("gqa", EvalConfig(data=directory)).digest
    assert Evaluation("gqa", EvalConfig()).digest == expected_digest

    shutil.rmtree(directory)
    # Offline, `datasets` returns a builder from its cache, which has no data files.
    offline_builder = SimpleNamespace(config=SimpleNamespace(data_files=None))
    monkeypatch.setattr(datasets, "load_dataset_builder", lambda *_: offline_builder)
    assert Evaluation("gqa", EvalConfig()).digest == expected_digest
    with pytest.raises(InputError, match="the first download requires a network connection"):
        Evaluation("gqa", EvalConfig(split="val"))


def test_failed_save_leaves_no_partial_file(cache_directory, tmp_path, monkeypatch):
    def write_partially(path, schema):
        Path(path).write_text("ARROW1")
        raise OSError(errno.ENOSPC, "No space left on device")

    redirect_hub(monkeypatch, save_hub_layout(tmp_path / "hub", {"default": ("test", [{"question": "Q"}])}))
    source = HubDataset("example/questions")
    with monkeypatch.context() as patch:
        patch.setattr("pyarrow.ipc.new_file", write_partially)
        with pytest.raises(InputError, match="No space left on device"):
            source.load_rows(None, "test")
    assert list(cache_directory.rglob("*.arrow")) == []
    assert [row.get_text("question") for row in source.load_rows(None, "test")] == ["Q"]


def test_split_saved_by_earlier_version_loads_offline(cache_directory):
    directory = cache_directory / "data" / f"questions-{hash_values('example/questions', None, 'test')[:8]}"
    Dataset.from_list([{"question": "Q"}]).save_to_disk(directory)
    assert [row.fields for row in HubDataset("example/questions").load_rows(None, "test")] == [{"question": "Q"}]


def test_stray_files_do_not_change_kind_of_data_source(benchmark_settings, tmp_path):
    official_directory = shutil.copytree(benchmark_settings["pope"], tmp_path / "official")
    (official_directory / "notes").mkdir()
    for name in ("results.parquet", "notes/results.parquet"):
        (official_directory / name).touch()
    assert resolve_data_source(official_directory) == official_directory

    copy_directory = save_hub_layout(tmp_path / "copy", {"default": ("test", [{"question": "Q"}])})
    (copy_directory / "answers.jsonl").touch()
    (copy_directory / "default/._test-00000-of-00001.parquet").touch()
    assert [row.fields for row in resolve_data_source(copy_directory).load_rows(None, "test")] == [{"question": "Q"}]


def test_mmhal_loads_from_repository_archive(benchmark_settings, tmp_path, monkeypatch):
    with ZipFile(tmp_path / "test_data.zip", "w") as archive:
        archive.write(benchmark_settings["mmhal"], "response_template.json")
        for path in benchmark_settings["images"].iterdir():
            archive.write(path, f"images/{path.name}")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda repo_id, filename, repo_type: tmp_path / filename)
    expected_digest = Evaluation("mmhal", EvalConfig(data=benchmark_settings["mmhal"])).digest
    assert Evaluation("mmhal", EvalConfig()).digest == expected_digest


MESSAGES = [{"role": "user", "content": [{"type": "text", "text": "Q"}]}, {"role": "assistant", "content": "A"}]


def test_hub_training_data_may_be_json_lines(tmp_path, monkeypatch):
    (tmp_path / "hub").mkdir()
    write_rows(tmp_path / "hub/train.jsonl", [{"query": "Q", "response": "A"}])
    redirect_hub(monkeypatch, tmp_path / "hub")
    load_dataset = datasets.load_dataset
    monkeypatch.setattr(
        datasets,
        "load_dataset",
        lambda name, config, split: load_dataset(str(tmp_path / "hub"), split=split, cache_dir=tmp_path / "cache"),
    )
    assert [turn.text for turn in load_records("example/records")[0].turns] == ["Q", "A"]


def test_hub_training_data_decodes_json_features(tmp_path, monkeypatch):
    features = datasets.Features(messages=datasets.List({"role": datasets.Value("string"), "content": datasets.Json()}))
    Dataset.from_list([{"messages": MESSAGES}], features).to_parquet(tmp_path / "hub/train.parquet")
    redirect_hub(monkeypatch, tmp_path / "hub")
    assert [turn.text for turn in load_records("example/records")[0].turns] == ["Q", "A"]


def test_ablation_trains_on_hub_id(model_directory, demo_settings, tmp_path, monkeypatch):
    directory = save_hub_layout(tmp_path / "hub", {"default": ("train", read_json(demo_settings["data"])[:1])})
    redirect_hub(monkeypatch, directory)
    settings = demo_settings | {"data": "example/records", "pope": None, "vqa": None, "eval_limit": 1}
    comparison = ablate(model=model_directory, out=tmp_path / "run", **settings)
    assert "Training records: 1." in comparison.caption
