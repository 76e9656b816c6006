"""The ε ablation, through Python and papermill."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import papermill
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from acd import ablate, figure3, table1
from acd.benchmark.pope import Pope
from acd.comparison import Comparison
from acd.datasets.responses import Response
from acd.methods.dual_update import DualUpdate
from acd.utils.errors import InputError
from acd.utils.json_files import read_json

from helpers import run_cli

NOTEBOOK_PATH = Path(__file__).parents[2] / "nbs/ablate_eps.ipynb"
SMALL_SETTINGS = {"limit": 4, "eval_limit": 3, "max_new_tokens": 6}


def build_papermill_options(**parameters):
    options = []
    for name, value in parameters.items():
        options += ["-p", name, str(value)]
    return options


def test_ablate_rejects_missing_test_image_before_training(model_directory, demo_settings, tmp_path):
    (demo_settings["images"] / "26.png").unlink()
    with pytest.raises(InputError, match="'26' is not in"):
        ablate(model=model_directory, out=tmp_path / "run", **demo_settings)
    assert not (tmp_path / "run").exists()


def test_ablate_rejects_training_image_among_test_images(model_directory, demo_settings, tmp_path):
    shutil.copy(demo_settings["images"] / "1.png", demo_settings["images"] / "26.png")
    with pytest.raises(InputError, match=r"data contains 1 of the test images \(.*26\.png\)"):
        ablate(model=model_directory, out=tmp_path / "run", **demo_settings)
    assert not (tmp_path / "run").exists()


def test_paper_preset_states_overlap_in_caption(model_directory, demo_settings, tmp_path, monkeypatch):
    monkeypatch.setattr("acd.experiments.presets._fetch_paper_settings", lambda *arguments: {})
    shutil.copy(demo_settings["images"] / "1.png", demo_settings["images"] / "26.png")
    settings = demo_settings | {"limit": 1, "max_new_tokens": 2, "pope": None, "vqa": None}
    comparison = ablate(model=model_directory, out=tmp_path / "run", preset="paper", **settings)
    assert comparison.caption.endswith("Test images that are also training images: 1 of 16 for chair.")


def test_ablate_adds_seeds_to_finished_arms(model_directory, tmp_path):
    settings = SMALL_SETTINGS | {"model": model_directory, "lr": 1e-2, "eps": 0.1}
    first = ablate(out=tmp_path / "run", **settings)
    assert first.verdict.startswith("This checkpoint of ACD")
    assert "not the method" in first.verdict
    assert "1 interval in 20" not in str(first)
    second = ablate(out=tmp_path / "second", seed=1, **settings)

    with patch.object(DualUpdate, "__call__", autospec=True, side_effect=DualUpdate.__call__) as update_spy:
        pooled = ablate(out=tmp_path / "run", seeds=2, **settings)
    assert {call.args[0].args.seed for call in update_spy.call_args_list} == {1}
    assert pooled.verdict.startswith("Over 2 seeds, ACD")
    assert "not the method" not in str(Comparison.load(tmp_path / "run"))

    # The margin is at least Student's, for the differences of the two seeds.
    differences = [comparison.arms[2].minus_control["chair.words"].value for comparison in (first, second)]
    estimate = pooled.arms[2].minus_control["chair.words"]
    assert differences[0] != differences[1]
    assert estimate.value == pytest.approx(sum(differences) / 2)
    assert estimate.high - estimate.value >= 12.7 * abs(differences[0] - differences[1]) / 2

    score = table1(out=tmp_path / "run", seeds=2, **settings).rows["ACD at ε = 0.1"]["chair"]
    assert score.about["seeds"] == 2
    assert (score.metrics["words"], *score.intervals["words"]) == pooled.arms[2].measures["chair.words"]
    assert ablate(out=tmp_path / "run", **settings).arms == first.arms


def test_mostly_empty_arm_shows_its_status(model_directory, tmp_path, monkeypatch):
    def generate_responses(vlm, requests, max_new_tokens, batch_size, title, *arguments):
        return [Response("" if "eps" in title else "Yes") for _ in requests]

    monkeypatch.setattr("acd.evaluation.generate", generate_responses)
    settings = SMALL_SETTINGS | {"model": model_directory, "eps": 0.1, "out": tmp_path / "run"}
    ablate(**settings)
    row = Comparison.load(tmp_path / "run").table().loc["CHAIRi ↓"]
    assert list(row.index[row == "mostly empty"]) == ["ACD at ε = 0.1", "ε = 0.1 − base", "ε = 0.1 − control"]
    cell = table1(**settings).build_measured_table().frame.loc["ACD at ε = 0.1", "CHAIRi ↓"]
    assert (cell.text, cell.rank) == ("mostly empty", None)
    figure, _ = figure3(**settings)
    assert "ACD at ε = 0.1: mostly empty" in figure.get_suptitle()


def test_ablate_reuses_finished_arms(model_directory, tmp_path, cache_directory, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    settings = SMALL_SETTINGS | {"model": model_directory, "lr": 1e-2}
    first = ablate(eps=0.1, **settings)
    assert first.caption.startswith("Demonstration")
    assert first.arms[2].changed_replies > 0

    step_eps_values = []
    original_step = DualUpdate.__call__

    def record_step(update, *arguments):
        step_eps_values.append(update.args.eps)
        return original_step(update, *arguments)

    # A new ε trains only its arm.
    monkeypatch.setattr(DualUpdate, "__call__", record_step)
    run_cli("ablate", eps="1e-7,0.1", **settings)
    assert step_eps_values == [1e-7, 1e-7]
    second = Comparison.load(first.directory)
    assert [arm.eps for arm in second.arms] == [None, None, 1e-7, 0.1]
    assert second.arms[3] == first.arms[2]
    assert second.verdict in capsys.readouterr().out
    assert list(second.plot().axes[0].lines[-1].get_xdata()) == [1e-7, 0.1]

    # A finished ablation needs neither the cache nor generation.
    shutil.rmtree(cache_directory)
    with monkeypatch.context() as temporary_patch:
        temporary_patch.delattr("acd.generation.local._decode_prompts")
        assert ablate(eps=1e-7, **settings).arms == second.arms
    assert len(step_eps_values) == 2

    # More test images reuse the trained arms.
    extended = ablate(eps=0.1, **settings | {"eval_limit": 5})
    assert extended.directory == first.directory
    assert extended.about["benchmarks"]["pope"]["images"] == 5
    assert len(step_eps_values) == 2

    with pytest.raises(InputError, match="contains another run"):
        ablate(model=model_directory, out=first.directory, **SMALL_SETTINGS)


def test_ablate_computes_control_and_differences(model_directory, demo_settings, tmp_path):
    settings = demo_settings | SMALL_SETTINGS | {"lr": 1e-2}
    base, control, treatment = ablate(model=model_directory, out=tmp_path / "run", eps=0.1, **settings).arms
    control_log = read_json(tmp_path / "run/control/log.jsonl")
    treatment_log = read_json(tmp_path / "run/eps-0.1/log.jsonl")
    assert len(control_log) == len(treatment_log)
    assert control_log[0]["loss_gen"] == treatment_log[0]["loss_gen"]
    assert control_log[0]["contrast"] == 0
    assert treatment_log[0]["contrast"] > 0
    assert base.measures != control.measures
    for differences, reference in [(treatment.minus_control, control), (treatment.minus_base, base)]:
        for name, estimate in treatment.measures.items():
            assert differences[name].value == pytest.approx(estimate.value - reference.measures[name].value, abs=1e-8)


def test_ablate_counts_outcomes_once_per_response(model_directory, demo_settings, tmp_path, monkeypatch):
    def generate_responses(vlm, requests, max_new_tokens, batch_size, title, *arguments):
        return [Response(f"Yes, {title}") for _ in requests]

    monkeypatch.setattr("acd.evaluation.generate", generate_responses)
    settings = demo_settings | SMALL_SETTINGS | {"lr": 1e-2}
    with patch.object(Pope, "count_outcomes", autospec=True, side_effect=Pope.count_outcomes) as count_spy:
        ablate(model=model_directory, out=tmp_path / "run", eps=0.1, **settings)
    counted_keys = [call.args[1] for call in count_spy.call_args_list]
    assert counted_keys.count("random 1") == 3  # once per arm


def test_notebook_uses_same_runs_from_root_and_nbs(model_directory, tmp_path):
    (tmp_path / "nbs").mkdir()
    (tmp_path / "settings.ini").touch()
    # Under pytest, ipykernel does not redirect file descriptors. The second run has a user's environment.
    user_environment = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
    for directory, eps, environment in [(tmp_path, "0.5", None), (tmp_path / "nbs", "2/255,1e-7", user_environment)]:
        options = build_papermill_options(eps=eps, model=model_directory, **SMALL_SETTINGS)
        command = [sys.executable, "-m", "papermill", NOTEBOOK_PATH, *options]
        process = subprocess.run(command, cwd=directory, env=environment, check=True, capture_output=True, text=True)
        (output_directory,) = tmp_path.glob("runs/*")
        assert "train at ε" in process.stderr
        assert "attack" in process.stderr
        assert f"{Comparison.load(output_directory)}\n\nSaved in {output_directory}" in process.stderr
    assert [arm.eps for arm in Comparison.load(output_directory).arms[2:]] == [1e-7, 2 / 255, 0.5]
    assert "image/png" in process.stdout
    assert "from the control" in process.stdout


def test_notebook_rejects_misspelled_parameter(model_directory, tmp_path):
    with pytest.raises(papermill.PapermillExecutionError, match="unknown setting 'esp'; did you mean 'eps'"):
        papermill.execute_notebook(NOTEBOOK_PATH, None, {"esp": 0.1, "model": str(model_directory)}, cwd=tmp_path)


def test_concurrent_notebooks_share_cache_and_directory(model_directory, tmp_path, monkeypatch):
    settings = SMALL_SETTINGS | {"model": model_directory, "lr": 1e-2, "eval_limit": 2}
    options = build_papermill_options(**settings, out="concurrent", gradient_checkpointing="false")
    command = [sys.executable, "-m", "papermill", NOTEBOOK_PATH, "-", *options]
    processes = [
        subprocess.Popen([*command, *eps_option], cwd=tmp_path, stdout=subprocess.DEVNULL)
        for eps_option in (["-y", "eps: 1e-7"], ["-p", "eps", "1e-7,0.5"])
    ]
    assert [process.wait() for process in processes] == [0, 0]
    assert read_json(tmp_path / "concurrent/run.json")["settings"]["gradient_checkpointing"] is False

    monkeypatch.setenv("ACD_HOME", str(tmp_path / "second cache"))
    expected = ablate(out=tmp_path / "sequential", eps="1e-7,0.5", **settings)
    actual = Comparison.load(tmp_path / "concurrent")
    assert actual.table().equals(expected.table())
    for arm in ("control", "eps-1e-07", "eps-0.5"):
        expected_log = read_json(expected.directory / arm / "log.jsonl")
        assert read_json(actual.directory / arm / "log.jsonl") == [pytest.approx(row, rel=1e-4) for row in expected_log]


class Float64Recorder(TorchDispatchMode):
    """Records the operators that would produce float64 on an accelerator. A tensor from `.cpu()` is on the host."""

    def __init__(self):
        super().__init__()
        self.operators, self.float64_operators = set(), set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.operators.add(str(operator))
        inputs = [leaf for leaf in tree_leaves(args) if torch.is_tensor(leaf)]
        is_on_host = inputs and all(hasattr(tensor, "is_on_host") for tensor in inputs)
        for output in filter(torch.is_tensor, tree_leaves(result)):
            if is_on_host:
                output.is_on_host = True
            elif output.dtype == torch.float64:
                self.float64_operators.add(str(operator))
        return result


def test_ablate_uses_no_float64_on_device(model_directory, tmp_path, monkeypatch):
    """Apple's MPS backend has no float64."""

    def copy_to_host(tensor):
        host_tensor = tensor.to("cpu", copy=True)
        host_tensor.is_on_host = True
        return host_tensor

    monkeypatch.setattr(torch.Tensor, "cpu", copy_to_host)
    with Float64Recorder() as recorder:
        ablate(model=model_directory, out=tmp_path / "run", **SMALL_SETTINGS)
    assert "aten.sign.default" in recorder.operators
    assert recorder.float64_operators == set()
