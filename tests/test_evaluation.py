"""Evaluation of a model on a benchmark."""

import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForImageTextToText, AutoProcessor

from acd import evaluate, score
from acd.utils.errors import InputError
from acd.utils.json_files import read_json
from acd.utils.writing import write_json

from helpers import OPTION_BY_BENCHMARK


@pytest.mark.parametrize("name", ["mmhal", "mmbench", "mmvet", "gqa", "vqav2"])
def test_official_file_scores_same_as_run(judge_server, model_directory, benchmark_settings, tmp_path, name):
    data = benchmark_settings[OPTION_BY_BENCHMARK[name]]
    images = benchmark_settings["images"]
    directory = tmp_path / "run"
    result = evaluate(name, model_directory, data=data, images=images, out=directory, max_new_tokens=3)
    assert result.score is not None
    assert score(name, directory) == result
    assert score(name, next(directory.glob("official.*")), data).metrics == result.metrics


def describe_modules(model):
    """Return everything about `model` that an evaluation could change, apart from its tensors' values."""
    return [
        (path, module, type(module), module.training, len(module._forward_pre_hooks))
        + (getattr(getattr(module, "config", None), "_attn_implementation", None),)
        + tuple(parameter.requires_grad for parameter in module.parameters(recurse=False))
        for path, module in model.named_modules()
    ]


@pytest.mark.parametrize(("model_type", "decoding"), [("idefics3", None), ("llava", "deco"), ("qwen3_5", "pai")])
def test_loaded_model_scores_same_as_its_directory(
    get_tiny_model, run_training, demo_settings, tmp_path, model_type, decoding
):
    base_directory = get_tiny_model(model_type)
    run_directory, _ = run_training(model=base_directory, method="plain", lr=1e-2, epochs=2)
    settings = {name: demo_settings[name] for name in ("images", "vocabulary")}
    settings |= {"data": demo_settings["chair"], "limit": 2, "max_new_tokens": 6, "decoding": decoding}

    def evaluate_model(name, model, **options):
        result = evaluate("chair", model, out=tmp_path / name, **settings, **options)
        return result, (tmp_path / name / "answers.jsonl").read_text()

    model = AutoModelForImageTextToText.from_pretrained(base_directory)
    processor = AutoProcessor.from_pretrained(base_directory) if model_type == "idefics3" else None
    base_result = evaluate_model("loaded_base", model, processing_class=processor)
    assert base_result == evaluate_model("base", base_directory)

    model = PeftModel.from_pretrained(model, run_directory, is_trainable=True).train()
    expected_modules = describe_modules(model)
    expected_weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert evaluate_model("loaded_adapter", model) == evaluate_model("adapter", run_directory) != base_result
    assert describe_modules(model) == expected_modules
    torch.testing.assert_close(model.state_dict(), expected_weights, rtol=0, atol=0)


def test_quantization_is_recorded_with_score(model_directory, demo_settings, tmp_path):
    settings = {"data": demo_settings["pope"], "images": demo_settings["images"], "limit": 1, "max_new_tokens": 2}
    result = evaluate("pope", model_directory, out=tmp_path / "run", quantization="nf4", **settings)
    assert result.about["quantization"] == "nf4"
    assert score("pope", tmp_path / "run") == result


@pytest.mark.parametrize("model_type", ["instructblip", "gemma3"])
def test_evaluate_supports_families_without_prefix_sharing(get_tiny_model, demo_settings, model_type):
    settings = {"data": demo_settings["vqa"], "images": demo_settings["images"], "limit": 2, "max_new_tokens": 2}
    result = evaluate("reliance", get_tiny_model(model_type), **settings)
    assert result.about["replies"] == 8


@pytest.mark.parametrize("model_type", ["idefics3", "instructblip", "qwen2_vl"])
def test_question_longer_than_model_positions_is_rejected_by_id(
    get_tiny_model, benchmark_settings, tmp_path, model_type
):
    model_directory = shutil.copytree(get_tiny_model(model_type), tmp_path / "model")
    config = read_json(model_directory / "config.json")
    config["text_config"]["max_position_embeddings"] = 500
    write_json(model_directory / "config.json", config)
    questions = read_json(benchmark_settings["mmvet"])
    questions["v1_4"]["question"] = "Is there a dog? " * 200
    write_json(benchmark_settings["mmvet"], questions)

    with pytest.raises(InputError, match=r"^question v1_4 \(\d+ tokens\): .* max_position_embeddings=500$"):
        evaluate("mmvet", model_directory, data=benchmark_settings["mmvet"], out=tmp_path / "run", judge="none")
