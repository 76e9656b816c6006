"""Callbacks, evaluation during training, and the settings that come from transformers."""

from types import SimpleNamespace

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.tracking import LOGGER_TYPE_TO_CLASS
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import load_file
from transformers import EarlyStoppingCallback, TrainerCallback, get_scheduler

from acd import ACDConfig, ACDTrainer, evaluate
from acd.tiny import create_tiny_records
from acd.trainer.accelerator import isolate_accelerator_state, start_trackers
from acd.utils.errors import InputError
from acd.utils.json_files import read_json


@pytest.fixture
def create_trainer(model_directory, tmp_path):
    def create(name="run", settings=(), **options):
        args = ACDConfig(out=tmp_path / name, **{"lr": 1e-2, "batch_size": 2} | dict(settings))
        return ACDTrainer(model_directory, args, create_tiny_records(), **options)

    return create


def load_adapter_tensors(directory):
    return load_file(directory / "adapter_model.safetensors")


def test_callbacks_receive_events_in_order(create_trainer):
    class Recorder(TrainerCallback):
        def __getattribute__(self, name):
            if not name.startswith("on_"):
                return super().__getattribute__(name)
            return lambda *arguments, **keywords: events.append(name.removeprefix("on_"))

    events = []
    create_trainer(
        "run", {"max_steps": 1, "save_steps": 1}, callbacks=[Recorder], eval_dataset=create_tiny_records()
    ).train()
    update = ["pre_optimizer_step", "optimizer_step"]
    assert events == [
        *("train_begin", "epoch_begin", "step_begin", *update, *update, "step_end", "log", "epoch_end"),
        *("log", "evaluate", "save", "train_end"),
    ]


def test_evaluation_does_not_change_training(create_trainer, demo_settings):
    chair_settings = {name: demo_settings[name] for name in ("images", "vocabulary")}
    chair_settings |= {"data": demo_settings["chair"], "limit": 2, "max_new_tokens": 8}
    trainer = create_trainer(
        "run", {"epochs": 2}, eval_dataset=create_tiny_records(), benchmarks={"chair": chair_settings}
    )
    initial_loss = trainer.evaluate()["eval_loss"]
    run = trainer.train()
    torch.testing.assert_close(
        load_adapter_tensors(run), load_adapter_tensors(create_trainer("plain", {"epochs": 2}).train())
    )
    first, last = (row for row in trainer.state.log_history if "eval_loss" in row)
    assert (first["step"], last["step"]) == (2, 4)
    assert initial_loss > last["eval_loss"] == pytest.approx(trainer.evaluate()["eval_loss"])
    assert last["eval_chair_words"] == evaluate("chair", run, **chair_settings).metrics["words"]
    frozen_run = create_trainer("frozen", {"lr": 0, "batch_size": 4}).train()
    assert initial_loss == pytest.approx(read_json(frozen_run / "log.jsonl")["loss_gen"], rel=1e-5)


def test_early_stopping_resumes_and_keeps_best_weights(create_trainer):
    class Interrupt(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step == 3:
                raise KeyboardInterrupt

    # The loss falls, so with greater_is_better the first evaluation is the best.
    settings = {"max_steps": 9, "eval_steps": 1, "save_steps": 1, "warmup_steps": 0}
    settings |= {"load_best_model_at_end": True, "greater_is_better": True}
    options = {"eval_dataset": create_tiny_records()}
    with pytest.raises(KeyboardInterrupt):
        create_trainer("run", settings, callbacks=[EarlyStoppingCallback(3), Interrupt], **options).train()
    for _ in range(2):
        trainer = create_trainer("run", settings, callbacks=[EarlyStoppingCallback(3)], **options)
        run = trainer.train()
        assert (trainer.state.global_step, trainer.state.best_global_step) == (4, 1)
    torch.testing.assert_close(load_adapter_tensors(run), load_adapter_tensors(run / "checkpoints/step-1"))


def test_schedule_and_target_modules_follow_transformers(create_trainer):
    settings = {"max_steps": 5, "warmup_steps": 2, "lr_scheduler_type": "linear", "target_modules": "q_proj"}
    run = create_trainer("run", settings).train()
    scheduler = get_scheduler("linear", torch.optim.SGD([torch.zeros(1)], lr=1e-2), 2, 5)
    assert [row["lr"] for row in read_json(run / "log.jsonl")] == [
        1e-2 * scheduler.lr_lambdas[0](step) for step in range(5)
    ]
    assert {name.split(".")[-3] for name in load_adapter_tensors(run) if "lora" in name} == {"q_proj"}


def test_weight_decay_shrinks_matrices(create_trainer):
    settings = {"max_steps": 1, "method": "plain"}
    plain = load_adapter_tensors(create_trainer("plain", settings).train())
    decayed = load_adapter_tensors(create_trainer("decayed", settings | {"weight_decay": 10}).train())
    name = next(name for name in plain if "lora_A" in name)  # its first gradient is zero
    torch.testing.assert_close(decayed[name], 0.9 * plain[name])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eval_steps": 2}, "requires eval_dataset"),
        ({"hub_model_id": "example/run"}, "requires push_to_hub"),
        ({"learning_rate": 1e-4}, "did you mean 'lr'"),
        ({"full": True, "quantization": "nf4"}, "cannot be combined"),
    ],
)
def test_trainer_rejects_setting_without_effect(create_trainer, settings, message):
    with pytest.raises(InputError, match=message):
        create_trainer("run", settings)


def test_trainer_rejects_unknown_metric_before_training(create_trainer, demo_settings):
    chair_settings = {name: demo_settings[name] for name in ("images", "vocabulary")} | {"data": demo_settings["chair"]}
    with pytest.raises(InputError, match="expected one of .*chair_chair_i"):
        create_trainer("run", {"metric_for_best_model": "chair_i"}, benchmarks={"chair": chair_settings})


def test_training_leaves_other_accelerator_intact(create_trainer):
    with isolate_accelerator_state():
        Accelerator(cpu=True, mixed_precision="bf16")
        create_trainer("run", {"max_steps": 1}).train()
        assert AcceleratorState().mixed_precision == "bf16"


def test_trackers_use_their_environment_variables(create_trainer, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", str(tmp_path / "logs"))
    create_trainer("run", {"max_steps": 1, "report_to": "tensorboard", "run_name": "first"}).train()
    assert any((tmp_path / "logs/first").glob("events.*"))

    def create_tracker(project, **options):
        calls.append((project, options))
        return SimpleNamespace(start=dict, finish=dict, store_init_configuration=dict)

    calls = []
    monkeypatch.setenv("WANDB_PROJECT", "mine")
    monkeypatch.setitem(LOGGER_TYPE_TO_CLASS, "wandb", create_tracker)
    accelerator = SimpleNamespace(log_with=["wandb"], is_main_process=True, trackers=[])
    with start_trackers(accelerator, ACDConfig(out="run", run_name="first")):
        assert calls == [("mine", {"name": "first"})]


def test_push_to_hub_uploads_only_model_files(create_trainer, monkeypatch):
    def create_repo(name, private, exist_ok):
        assert private
        return SimpleNamespace(repo_id=f"example/{name}")

    def upload_folder(repo_id, folder_path, **patterns):
        paths = [str(path.relative_to(folder_path)) for path in folder_path.rglob("*") if path.is_file()]
        uploads[repo_id] = set(filter_repo_objects(paths, **patterns))

    uploads = {}
    monkeypatch.setattr("huggingface_hub.get_token", lambda: "token")
    monkeypatch.setattr("huggingface_hub.create_repo", create_repo)
    monkeypatch.setattr("huggingface_hub.upload_folder", upload_folder)
    run = create_trainer("run", {"max_steps": 1, "save_steps": 1, "full": True, "push_to_hub": True}).train()
    private_names = {"run.json", "log.jsonl", "attack.json", "checkpoints"}
    assert uploads == {"example/run": {path.name for path in run.glob("[!.]*")} - private_names}
