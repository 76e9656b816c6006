"""After a job is killed at any point, rerunning the command gives the result of an uninterrupted run."""

import shutil
import signal
from random import Random

import pytest

from acd import evaluate

from killed import run_killable_command

KILL_COUNT = 8
MAX_TRIAL_COUNT = 100


def assert_recovers_from_kills(build_command, filenames, tmp_path, prepare_directory=lambda directory: None):
    """Kill the command at `KILL_COUNT` random times, and compare `filenames` with those of an uninterrupted run."""

    def run_command(directory, timeout=None):
        return run_killable_command(build_command(directory / "out"), directory / "home", timeout)

    def read_outputs(directory):
        return [(directory / "out" / filename).read_bytes() for filename in filenames]

    reference_directory = tmp_path / "reference"
    prepare_directory(reference_directory)
    exit_code, duration = run_command(reference_directory)
    assert exit_code == 0

    rng = Random(0)
    kill_count = 0
    for trial_index in range(MAX_TRIAL_COUNT):
        directory = tmp_path / str(trial_index)
        prepare_directory(directory)
        while True:
            timeout = rng.uniform(0, duration) if kill_count < KILL_COUNT else None
            exit_code, _ = run_command(directory, timeout)
            if exit_code != -signal.SIGKILL or timeout is None:
                break
            kill_count += 1
        assert exit_code == 0
        assert read_outputs(directory) == read_outputs(reference_directory)
        if kill_count == KILL_COUNT:
            return
    pytest.fail(f"only {kill_count} of {KILL_COUNT} kills happened before the job finished")


def test_attack_and_training_recover_from_kills(model_directory, demo_settings, tmp_path):
    command = [
        "train",
        "--model",
        model_directory,
        "--data",
        demo_settings["data"],
        "--images",
        demo_settings["images"],
    ]
    command += ["--lr", 1e-2, "--batch-size", 2, "--save-steps", 1, "--epochs", 2]
    filenames = ["adapter_model.safetensors", "log.jsonl", "attack.json"]
    assert_recovers_from_kills(lambda directory: [*command, "--out", directory], filenames, tmp_path)


def test_evaluation_recovers_from_kills(model_directory, demo_settings, tmp_path):
    command = ["eval", "pope", "--model", model_directory, "--data", demo_settings["pope"]]
    command += ["--images", demo_settings["images"], "--batch-size", 4, "--limit", 6]
    filenames = ["answers.jsonl", "scores.json"]
    assert_recovers_from_kills(lambda directory: [*command, "--out", directory], filenames, tmp_path)


def test_judging_recovers_from_kills(model_directory, benchmark_settings, judge_server, cache_directory, tmp_path):
    unjudged_directory = tmp_path / "unjudged"
    data_path = benchmark_settings["mmvet"]
    evaluate("mmvet", model_directory, data=data_path, out=unjudged_directory, max_new_tokens=2, judge="none")

    def copy_inputs(directory):
        shutil.copytree(unjudged_directory, directory / "out")
        shutil.copytree(cache_directory / "assets", directory / "home/assets")

    filenames = ["verdicts.jsonl", "scores.json"]
    assert_recovers_from_kills(lambda directory: ["score", "mmvet", directory], filenames, tmp_path, copy_inputs)
    assert judge_server.requests
