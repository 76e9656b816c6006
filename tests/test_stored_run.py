"""Every later version must open what version 0.1.0 stored. Never edit `stored_run`: add a fixture for a new format.

It holds a tiny model, five synthetic scenes, an ablation with one checkpoint, and an evaluation with fake verdicts.
The paths in its metadata do not exist, as if it had been moved from another machine.
"""

import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

from acd import ACDConfig, ACDTrainer, ablate, evaluate, score
from acd.comparison import Comparison
from acd.methods.dual_update import DualUpdate
from acd.models.vlm import VLM
from acd.reports.html_report import write_report
from acd.utils.errors import InputError
from acd.utils.json_files import read_json

TRAINING_SETTINGS = {"eps": 0.1, "lr": 1e-2, "batch_size": 1, "lora_rank": 1, "lora_alpha": 2, "precision": "float32"}


@pytest.fixture
def stored_run(tmp_path):
    """A copy of the fixture, at a path with spaces, glob characters and non-ASCII text."""
    return shutil.copytree(Path(__file__).with_name("stored_run"), tmp_path / "mes expériences [1]")


def resume_training(stored_run):
    run_directory = stored_run / "ablation/eps-0.1"
    (run_directory / "adapter_config.json").unlink(missing_ok=True)  # marks the run as unfinished
    config = ACDConfig(out=run_directory, **TRAINING_SETTINGS)
    ACDTrainer(stored_run / "model", config, stored_run / "data/train.json", stored_run / "data/images").train()


def test_trainer_resumes_from_stored_checkpoint(stored_run):
    run_directory = stored_run / "ablation/eps-0.1"
    expected_log = read_json(run_directory / "log.jsonl")
    expected_weights = load_file((run_directory / "adapter_model.safetensors").rename(stored_run / "expected"))

    with patch.object(DualUpdate, "__call__", autospec=True, side_effect=DualUpdate.__call__) as update_spy:
        resume_training(stored_run)

    assert update_spy.call_count == 1
    for actual_row, expected_row in zip(read_json(run_directory / "log.jsonl"), expected_log, strict=True):
        assert {name: actual_row[name] for name in expected_row} == pytest.approx(expected_row, rel=1e-3)
    actual_weights = load_file(run_directory / "adapter_model.safetensors")
    torch.testing.assert_close(actual_weights, expected_weights, rtol=0, atol=2e-5)


@pytest.mark.parametrize("file_name", ["log.jsonl", "optimizer.safetensors", "adapter_model.safetensors"])
def test_trainer_rejects_truncated_checkpoint(stored_run, file_name):
    path = stored_run / "ablation/eps-0.1/checkpoints/step-2" / file_name
    path.write_bytes(path.read_bytes().splitlines()[0])
    with pytest.raises(InputError, match="step-2 is damaged.*delete it"):
        resume_training(stored_run)


@pytest.mark.parametrize("adapter", ["eps-0.1", "eps-0.1/checkpoints/step-2"])
def test_vlm_loads_stored_adapter(stored_run, adapter):
    vlm = VLM(f"{stored_run / 'model'}+{stored_run / 'ablation' / adapter}")
    assert any(weight.any() for name, weight in vlm.model.named_parameters() if "lora_B" in name)


def test_score_reproduces_stored_metrics(stored_run):
    data_directory = stored_run / "data"
    data_paths = {
        "pope": data_directory,
        "chair": data_directory / "objects.json",
        "mmvet": data_directory / "mmvet.json",
    }
    score_paths = list(stored_run.rglob("scores.json"))
    assert len(score_paths) == 7
    for path in score_paths:
        expected = read_json(path)
        benchmark = expected["benchmark"]
        actual = score(benchmark, path.parent, data_paths[benchmark], data_directory / "vocabulary.txt")
        assert {name: actual.metrics[name] for name in expected["metrics"]} == pytest.approx(expected["metrics"])


def test_finished_runs_load_without_training_or_generation(stored_run, monkeypatch):
    monkeypatch.delattr("acd.generation.local._decode_prompts")
    monkeypatch.setattr(DualUpdate, "__call__", None)
    data_directory = stored_run / "data"
    expected = Comparison.load(stored_run / "ablation")
    actual = ablate(
        model=stored_run / "model",
        out=stored_run / "ablation",
        data=data_directory / "train.json",
        images=data_directory / "images",
        pope=data_directory,
        chair=data_directory / "objects.json",
        vocabulary=data_directory / "vocabulary.txt",
        max_new_tokens=6,
        **TRAINING_SETTINGS,
    )
    assert [arm.eps for arm in expected.arms] == [None, None, 0.1]
    added_rows = ["CHAIRi, distinct objects ↓", "Repeated 4-grams ↓"]
    assert actual.table().drop(index=added_rows).equals(expected.table())

    options = {"data": data_directory / "mmvet.json", "max_new_tokens": 4, "precision": "float32"}
    assert evaluate("mmvet", stored_run / "model", out=stored_run / "mmvet", **options).score == 75


def test_report_includes_stored_runs(stored_run):
    html = write_report([stored_run / "ablation", stored_run / "mmvet"], stored_run / "report.html", 2).read_text()
    assert "eps-0.1" in html
    assert "75.0" in html
