"""The command line."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from acd.config.experiments import AblationConfig
from acd.runs import open_run
from acd.utils.errors import InputError
from acd.utils.json_files import read_json

from helpers import run_cli


def test_score_reproduces_eval_of_trained_model(model_directory, demo_settings, tmp_path, capsys):
    sweep_directory = tmp_path / "sweep"
    train_options = {name: demo_settings[name] for name in ("data", "images")}
    train_options |= {"model": model_directory, "out": sweep_directory, "limit": 2}
    run_cli("train", eps="1e-7,2/255", method="acd", **train_options)
    run_cli("train", eps=0.5, **train_options)
    run_names = sorted(path.parent.name for path in sweep_directory.glob("*/adapter_config.json"))
    assert run_names == [f"eps-{2 / 255}", "eps-0.5", "eps-1e-07"]

    eval_options = {name: demo_settings[name] for name in ("images", "vocabulary")}
    eval_options |= {"model": sweep_directory / "eps-1e-07", "limit": 2, "max_new_tokens": 3}
    for benchmark, setting in [("pope", "pope"), ("chair", "chair"), ("reliance", "vqa")]:
        capsys.readouterr()
        run_cli("eval", benchmark, "--json", data=demo_settings[setting], out=tmp_path / benchmark, **eval_options)
        eval_result = json.loads(capsys.readouterr().out)
        assert eval_result["benchmark"] == benchmark
        assert eval_result["about"]["images"] == 2
        assert eval_result["about"]["image_views"] == 1
        run_cli("score", benchmark, tmp_path / benchmark / "answers.jsonl", "--json")
        assert json.loads(capsys.readouterr().out) == eval_result


@pytest.mark.parametrize(
    ("invalid_options", "expected_message"),
    [
        ({"eps": "-1"}, "eps"),
        ({"eps": "1e-5,tiny"}, "expected a number"),
        ({"max_pixels": 1000}, "applies only to Qwen-VL"),
        ({"lr": "nan"}, "lr"),
        ({"batch_size": 0}, "batch_size"),
        ({"data": "missing.json"}, "missing.json: No such file"),
        ({"images": "missing"}, "no such directory"),
        ({"model": "./missing/model"}, "neither a directory nor an accessible hub model"),
    ],
)
def test_train_rejects_invalid_options(
    model_directory, llava_file, tmp_path, capsys, invalid_options, expected_message
):
    valid_options = {"model": model_directory, "data": llava_file, "images": tmp_path, "out": tmp_path / "run"}
    with pytest.raises(SystemExit) as exit_info:
        run_cli("train", **valid_options | invalid_options)
    assert expected_message in f"{exit_info.value} {capsys.readouterr().err}"
    assert exit_info.value.code != 0
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("program", [[Path(sys.executable).with_name("acd")], [sys.executable, "-m", "acd"]])
def test_entry_points_list_commands(program):
    help_text = subprocess.run([*program, "--help"], check=True, capture_output=True, text=True).stdout
    assert all(command in help_text for command in ("ablate", "train", "eval", "score"))


@pytest.mark.parametrize(
    ("arguments", "expected_output", "excluded_modules"),
    [
        (["--help"], "build-pope", {"torch", "pandas", "acd.scoring"}),
        (["train", "--help"], "--eps", {"torch", "pandas", "acd.scoring"}),
        (["paper"], "Table 1", {"torch", "nltk"}),
    ],
)
def test_informational_commands_skip_slow_imports(arguments, expected_output, excluded_modules):
    script = "import sys; from acd.cli import main; main(); print(*sys.modules, file=sys.stderr)"
    process = subprocess.run([sys.executable, "-c", script, *arguments], check=True, capture_output=True, text=True)
    imported_modules = set(process.stderr.split())
    assert expected_output in process.stdout
    assert "acd.cli" in imported_modules
    assert imported_modules & excluded_modules == set()


def test_open_run_rejects_directory_of_running_job_without_outputs(tmp_path):
    script = (
        "from pathlib import Path; from acd.runs import open_run; from acd.config.experiments import AblationConfig\n"
        "with open_run(Path(), 'ablation', AblationConfig(lr=0.5), {}, {}): pass\n"
        "print(flush=True); input()"
    )

    def open_and_read_lr():
        with open_run(tmp_path, "ablation", AblationConfig(lr=0.1), {}, {}):
            return read_json(tmp_path / "run.json")["settings"]["lr"]

    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        with pytest.raises(InputError, match="contains another run"):
            open_and_read_lr()
        process.kill()
    assert open_and_read_lr() == 0.1


def test_train_prints_result_or_error_last(model_directory, llava_file, tmp_path):
    command = [sys.executable, "-m", "acd", "train", "--model", model_directory]
    command += ["--data", llava_file, "--images", tmp_path, "--out", tmp_path / "run"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    success = subprocess.run(command, check=True, **options)
    assert success.stdout.splitlines()[-1] == f"Saved in {tmp_path / 'run'}"
    failure = subprocess.run([*command, "--lr", "0.5"], **options)
    assert failure.stdout.splitlines()[-1].startswith("acd: ")
