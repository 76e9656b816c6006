"""A full disk stops a job with an error that names the path, and rerunning the command completes the job.

RLIMIT_FSIZE simulates the full disk: the kernel performs a partial write and then fails, also for Rust extensions.
"""

import errno
import os
import pkgutil
import resource
from contextlib import contextmanager
from typing import NamedTuple

import pytest

from acd.cli import main
from acd.models.loading import resolve_model_files
from acd.utils.json_files import read_json

from helpers import OriginalLlavaCheckpoint

NONDETERMINISTIC_FILES = ("run.json", "adapter_config.json", "official.xlsx")  # these contain a path, a set or a time


class FailurePoint(NamedTuple):
    """From call `call_number` of the function `target` on, no file can exceed `max_file_size` bytes."""

    expected_path: str  # a part of the path in the error message
    target: str
    call_number: int = 1
    max_file_size: int = 16


@contextmanager
def simulate_full_disk(failure_point):
    original_function = pkgutil.resolve_name(failure_point.target)
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    call_count = 0

    def call_with_size_limit(*args, **kwargs):
        nonlocal call_count
        call_count += 1
        if call_count == failure_point.call_number:
            resource.setrlimit(resource.RLIMIT_FSIZE, (failure_point.max_file_size, hard_limit))
        return original_function(*args, **kwargs)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(failure_point.target, call_with_size_limit)
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))


def read_outputs(directory):
    """Return the contents of the visible files in `directory` by relative path, or None where they vary."""
    paths = [path for path in directory.rglob("[!.]*") if path.is_file() and ".jobs" not in path.parts]
    return {
        path.relative_to(directory): None if path.name in NONDETERMINISTIC_FILES else path.read_bytes()
        for path in paths
    }


@pytest.fixture
def assert_recovers_from_full_disk(tmp_path, monkeypatch, capsys):
    """Check a command at each failure point. `capsys` keeps the output in memory, where the limit does not apply."""

    def run_command(command, directory):
        monkeypatch.setenv("ACD_HOME", str(directory / "home"))
        main([*map(str, command), "--out", str(directory / "out")])
        assert not list(directory.rglob(".draft*"))
        assert not list(directory.rglob(".*.partial"))
        return read_outputs(directory / "out")

    def assert_recovers(command, failure_points):
        expected = run_command(command, tmp_path / "reference")
        for index, failure_point in enumerate(failure_points):
            directory = tmp_path / str(index)
            with pytest.raises(SystemExit) as exception_info, simulate_full_disk(failure_point):
                run_command(command, directory)
            assert os.strerror(errno.EFBIG) in exception_info.value.code, failure_point
            assert failure_point.expected_path in exception_info.value.code, failure_point
            assert run_command(command, directory) == expected, failure_point

    return assert_recovers


def test_adapter_training_recovers(assert_recovers_from_full_disk, model_directory, llava_file, tmp_path):
    command = ["train", "--model", model_directory, "--data", llava_file, "--images", tmp_path]
    command += ["--lr", 1e-2, "--limit", 2, "--save-steps", 1, "--batch-size", 2, "--epochs", 2]
    failure_points = [
        FailurePoint("home", "acd.utils.home.TemporaryFile"),
        FailurePoint("home", "acd.utils.home.TemporaryFile", call_number=2),
        FailurePoint("out/run.json", "acd.runs.write_json"),
        FailurePoint("home/features", "acd.utils.tensor_cache.write_atomically"),
        FailurePoint("home/signs", "acd.attack.pack_signs"),
        FailurePoint("out/attack.json", "acd.methods.dual_update.write_json"),
        # 150 bytes end in the middle of the log's second row.
        FailurePoint(
            "out/log.jsonl", "acd.trainer.acd_trainer.compute_learning_rate", call_number=2, max_file_size=150
        ),
        FailurePoint("out/checkpoints", "acd.trainer.events.save_checkpoint", call_number=2),
        FailurePoint("out/checkpoints", "acd.trainer.checkpoints.save_file", call_number=2),
        FailurePoint("out", "acd.trainer.acd_trainer.save_weights", max_file_size=2000),
    ]
    assert_recovers_from_full_disk(command, failure_points)


def test_full_fine_tuning_recovers(assert_recovers_from_full_disk, model_directory, llava_file, tmp_path):
    command = ["train", "--model", model_directory, "--data", llava_file, "--images", tmp_path, "--limit", 1, "--full"]
    failure_point = FailurePoint("out", "acd.trainer.acd_trainer.save_weights", max_file_size=2000)
    assert_recovers_from_full_disk(command, [failure_point])


def test_local_evaluation_recovers(assert_recovers_from_full_disk, model_directory, benchmark_settings):
    command = ["eval", "mmbench", "--model", model_directory, "--data", benchmark_settings["mmbench"]]
    command += ["--max-new-tokens", 2]
    failure_points = [
        FailurePoint("home/replies", "acd.utils.tensor_cache.write_atomically", call_number=5),
        FailurePoint("out/answers.jsonl", "acd.evaluation.write_rows"),
        FailurePoint("out/official.xlsx", "acd.utils.spreadsheets.write_atomically"),
        FailurePoint("out/scores.json", "acd.scoring.write_json"),
    ]
    assert_recovers_from_full_disk(command, failure_points)


def test_remote_evaluation_and_judging_recover(
    assert_recovers_from_full_disk, judge_server, benchmark_settings, cache_directory, monkeypatch
):
    monkeypatch.setattr("acd.utils.downloads.get_cache_directory", lambda: cache_directory)  # has the judge prompts
    command = ["eval", "mmvet", "--model", "m", "--endpoint", judge_server.url, "--data", benchmark_settings["mmvet"]]
    failure_points = [
        FailurePoint("out/replies", "acd.generation.remote.write_cache_entry"),
        FailurePoint("home/verdicts", "acd.benchmark.judge.write_cache_entry"),
        FailurePoint("out/verdicts.jsonl", "acd.benchmark.judge.write_rows"),
    ]
    assert_recovers_from_full_disk(command, failure_points)


def test_checkpoint_conversion_recovers(tmp_path, cache_directory, capsys):
    OriginalLlavaCheckpoint(tmp_path)
    failure_points = [
        FailurePoint("converted", "acd.models.conversion._write_setup", max_file_size=3000),
        FailurePoint("converted", "acd.models.conversion.save_file", call_number=2),
    ]
    for failure_point in failure_points:
        with pytest.raises(OSError, match=failure_point.expected_path), simulate_full_disk(failure_point):
            resolve_model_files(tmp_path / "base")
    index_path = resolve_model_files(tmp_path / "base").base / "model.safetensors.index.json"
    assert len(read_json(index_path)["weight_map"]) > 80
