"""Training on two CPU processes matches training on one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from acd.cli import main
from acd.utils.json_files import read_json
from acd.utils.writing import write_json

from reference import compute_relative_error

ROOT = Path(__file__).parents[2]
WORKER_SCRIPT = ROOT / "tests/support/worker.py"
ADAPTER_FILE = "adapter_model.safetensors"
MODEL_FILE = "model.safetensors"


def format_options(**options):
    """Return `options` as command-line arguments. A value of True gives a flag without a value."""
    arguments = []
    for name, value in options.items():
        arguments.append(f"--{name.replace('_', '-')}")
        if value is not True:
            arguments.append(str(value))
    return arguments


def run_two_processes(*arguments, **environment_overrides):
    """Run `arguments` under torchrun on two CPU processes, and return their standard output."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command = [*launcher, *format_options(nproc_per_node=2, local_addr="127.0.0.1"), *map(str, arguments)]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"} | environment_overrides
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    assert process.returncode == 0, process.stderr[-4000:]
    return process.stdout


@pytest.fixture
def build_train_command(demo_settings, tmp_path):
    """Builds an `acd train` command for seven records, of which four have no image.

    Steps are then uneven, and a process often has only text.
    """
    records = read_json(demo_settings["data"])[:7]
    for record in records[::2]:
        del record["image"]
    for record in records:
        record["rejected_conversations"] = [*record["conversations"][:-1], {"from": "gpt", "value": "A kite."}]
    data_path = tmp_path / "train.json"
    write_json(data_path, records)

    def build_command(run_name, model_directory, **options):
        defaults = {"data": data_path, "images": demo_settings["images"], "lr": 1e-2, "epochs": 3, "save_steps": 2}
        if "method" not in options:
            defaults["eps"] = 1e-2
        return ["train", *format_options(model=model_directory, out=tmp_path / run_name, **defaults | options)]

    return build_command


def load_flat_weights(path):
    weights = load_file(path)
    return torch.cat([weights[name].flatten() for name in sorted(weights)])


def assert_runs_match(actual_run, expected_run, weights_file, base_model=None):
    """Compare the logs and the weights of two runs. With `base_model`, compare their changes from its weights."""
    actual_log = read_json(actual_run / "log.jsonl")
    expected_log = read_json(expected_run / "log.jsonl")
    for actual_row, expected_row in zip(actual_log, expected_log, strict=True):
        assert actual_row == pytest.approx(expected_row, abs=5e-3)

    base_weights = load_flat_weights(base_model / weights_file) if base_model else 0
    actual_weights = load_flat_weights(actual_run / weights_file)
    expected_weights = load_flat_weights(expected_run / weights_file)
    assert compute_relative_error(actual_weights - base_weights, expected_weights - base_weights) < 5e-3


def read_arm_scores(directory):
    return [arm["measures"] for arm in read_json(directory / "results.json")["arms"]]


def test_ddp_matches_single_process_and_resumes(build_train_command, get_tiny_model, tmp_path):
    options_by_model_type = {
        "llava": {"batch_size": 1},
        "qwen3_vl": {"batch_size": 1, "grad_accum": 3},
        "gemma3": {"batch_size": 2},
        "qwen2_5_vl": {"batch_size": 1, "grad_accum": 2, "attack": "online", "lr": 1e-3},
        "smolvlm": {"batch_size": 1, "method": "mdpo", "lr": 1e-3},
        "idefics3": {"batch_size": 1, "method": "povid", "lr": 1e-3},
        "qwen2_vl": {"batch_size": 1, "method": "acd-plus", "lr": 1e-3},
    }
    jobs = [
        (None, build_train_command(f"{model_type} ddp", get_tiny_model(model_type), **options))
        for model_type, options in options_by_model_type.items()
    ]
    resumed_command = build_train_command("resumed", get_tiny_model("llava"), batch_size=1)
    jobs += [(5, resumed_command), (8, resumed_command)]  # interrupted after 5 of 12 steps, and resumed from step 4
    ddp_cache_directory = tmp_path / "ddp-cache"
    run_two_processes(WORKER_SCRIPT, json.dumps(jobs), ACD_HOME=str(ddp_cache_directory))

    for model_type, options in options_by_model_type.items():
        single_process_options = options | {"batch_size": 2 * options["batch_size"]}
        main(build_train_command(model_type, get_tiny_model(model_type), **single_process_options))
        assert_runs_match(tmp_path / f"{model_type} ddp", tmp_path / model_type, ADAPTER_FILE)
    assert len(list(ddp_cache_directory.glob("signs/[!.]*"))) == 12  # three images for each of four ACD runs
    for filename in ("log.jsonl", ADAPTER_FILE):
        assert (tmp_path / "resumed" / filename).read_bytes() == (tmp_path / "llava ddp" / filename).read_bytes()
    with pytest.raises(SystemExit, match="processes was 2"):
        main(resumed_command)


def test_fsdp_matches_single_process_and_resumes(build_train_command, get_tiny_model, tmp_path):
    attack_by_model_type = {"llava": "offline", "qwen2_vl": "offline", "idefics3": "online"}
    model_directories = {model_type: get_tiny_model(model_type) for model_type in attack_by_model_type}
    jobs = []
    for model_type, model_directory in model_directories.items():
        options = {"full": True, "lr": 1e-3, "attack": attack_by_model_type[model_type]}
        main(build_train_command(model_type, model_directory, batch_size=4, **options))
        command = build_train_command(f"{model_type} fsdp", model_directory, batch_size=1, grad_accum=2, **options)
        jobs += [(3, command), (4, command)]  # interrupted after 3 of 6 steps, and resumed from step 2
    run_two_processes(WORKER_SCRIPT, json.dumps(jobs), SHARD="1")

    for model_type, model_directory in model_directories.items():
        assert_runs_match(tmp_path / f"{model_type} fsdp", tmp_path / model_type, MODEL_FILE, model_directory)


def test_distributed_ablation_matches_single_process_scores(model_directory, tmp_path):
    options = format_options(model=model_directory, limit=3, eval_limit=3, max_new_tokens=5, eps=0.1, lr=1e-2)
    main(["ablate", *options, *format_options(batch_size=2, out=tmp_path / "single")])
    ddp_options = format_options(batch_size=1, out=tmp_path / "ddp")
    stdout = run_two_processes("-m", "acd", "ablate", *options, *ddp_options, ACD_HOME=str(tmp_path / "ddp-cache"))

    assert read_arm_scores(tmp_path / "ddp") == read_arm_scores(tmp_path / "single")
    assert stdout.count("Saved in") == 1


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("strategy", "options", "weights_file"), [("ddp", {}, ADAPTER_FILE), ("fsdp", {"full": True}, MODEL_FILE)]
)
def test_launch_config_matches_single_process(
    build_train_command, get_tiny_model, tmp_path, strategy, options, weights_file
):
    gpu_count = torch.cuda.device_count()
    if strategy == "ddp" and gpu_count < 2:
        pytest.skip("Accelerate's DDP configuration requires two GPUs")
    model_directory = get_tiny_model("llava")
    options = options | {"lr": 1e-3, "precision": "float32"}
    launcher = [sys.executable, "-m", "accelerate.commands.launch"]
    launcher += ["--config_file", ROOT / f"launch/{strategy}.yaml", "--num_processes", str(gpu_count)]

    command = build_train_command("launched", model_directory, batch_size=2, **options)
    subprocess.run([*launcher, "-m", "acd", *command], check=True)
    main(build_train_command("single", model_directory, batch_size=2 * gpu_count, **options))
    assert_runs_match(tmp_path / "launched", tmp_path / "single", weights_file)
