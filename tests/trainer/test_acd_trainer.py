"""`ACDTrainer`: regressions that users of other trainers have reported, checkpoints and run directories."""

import math
import subprocess
import sys
from dataclasses import replace
from itertools import count

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy
lazy from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from acd import Record, Turn
from acd.config.training import ACDConfig, TrainingConfig, build_sweep_configs
from acd.datasets.images import LazyImage
from acd.loss import compute_head_loss
from acd.methods.dual_update import DualUpdate
from acd.models.memory import enable_activation_checkpointing
from acd.models.vlm import VLM
from acd.precision import full_precision
from acd.tiny import create_tiny_records, tiny_model
from acd.trainer.acd_trainer import ACDTrainer
from acd.trainer.checkpoints import save_checkpoint
from acd.utils.errors import InputError
from acd.utils.json_files import read_json
from acd.utils.writing import write_json

from reference import ReferenceModel, compute_relative_error

# Loads the checkpoint in argv[1], and saves its logits for the first tiny record to argv[2].
SAVE_LOGITS_SCRIPT = """
import sys
import torch
from acd.models.vlm import VLM
from acd.tiny import create_tiny_records

torch.backends.cudnn.allow_tf32 = False
vlm = VLM(sys.argv[1], "float32")
record = create_tiny_records()[0]
example = vlm.chat_encoder.encode(record.turns, record.image)
features = vlm.encode_images(vlm.preprocess_images([record.image]))
hidden, _ = vlm.compute_label_hidden_states([example], features)
torch.save(vlm.head(hidden).cpu(), sys.argv[2])
"""


def compute_logits(vlm, record):
    example = vlm.chat_encoder.encode(record.turns, record.image)
    with torch.no_grad(), full_precision():
        hidden, _ = vlm.compute_label_hidden_states([example], vlm.get_image_features([record.image]))
        return vlm.head(hidden).float().cpu()


def load_adapter_weights(directory):
    return load_file(directory / "adapter_model.safetensors")


def list_checkpoint_names(run_directory):
    return sorted(path.name for path in (run_directory / "checkpoints").iterdir())


def interrupt_after(monkeypatch, max_steps):
    """Raise `KeyboardInterrupt` when training starts a step beyond `max_steps`."""
    original_call = DualUpdate.__call__
    step_counter = count()

    def run_step(*arguments):
        if next(step_counter) == max_steps:
            raise KeyboardInterrupt
        return original_call(*arguments)

    monkeypatch.setattr(DualUpdate, "__call__", run_step)


def test_labels_include_eos_when_it_is_also_pad_token(model_directory, records):
    vlm = VLM(model_directory)
    tokenizer = vlm.chat_encoder.tokenizer
    assert tokenizer.pad_token_id == tokenizer.eos_token_id
    examples = [vlm.chat_encoder.encode(record.turns, None) for record in records[:2]]
    _, labels = vlm.compute_label_hidden_states(examples, [])
    assert tokenizer.decode(labels) == " A dog and a cat in the snow.<end_of_utterance> Yes<end_of_utterance>"


def test_max_length_below_prompt_length_fails_before_any_write(run_training, cache_directory, tmp_path):
    with pytest.raises(InputError, match=r"record 1: the prompt alone is \d+ tokens"):
        run_training(max_length=5)
    assert not list(cache_directory.glob("*/*"))
    assert not (tmp_path / "run").exists()


def test_truncated_record_warns_and_trains(run_training, records):
    long_record = Record((Turn("user", "Why?"), Turn("assistant", "dog " * 100)), records[0].image, "long record")
    with pytest.warns(UserWarning, match="1 records were truncated to max_length=60: long record"):
        _, (row,) = run_training(records=[long_record], max_length=60)
    assert row["loss_gen"] > 1


def test_text_only_record_gets_only_first_update(run_training, records):
    _, log = run_training(records=[records[0], replace(records[1], image=None)], batch_size=1)
    assert all(row["loss_gen"] > 1 for row in log)
    assert sorted(row["loss_acd"] is None for row in log) == [False, True]


@pytest.mark.parametrize("settings", [{}, {"precision": "bfloat16"}])
def test_float16_checkpoint_trains_finite_float32_weights(run_training, tmp_path, settings):
    float16_model = tiny_model(tmp_path / "float16", dtype=torch.float16)
    run_directory, log = run_training(model=float16_model, batch_size=2, lr=1e-3, **settings)
    assert len(log) == 2
    for row in log:
        assert math.isfinite(row["loss_acd"])
        assert row["contrast"] > 0
    for weight in load_adapter_weights(run_directory).values():
        assert weight.dtype == torch.float32
        assert weight.isfinite().all()


def test_nan_loss_stops_training_and_preserves_checkpoints(run_training, monkeypatch, tmp_path):
    call_counter = count()

    def inject_nan(*arguments):
        loss = compute_head_loss(*arguments)
        return loss * math.nan if next(call_counter) == 5 else loss  # the second update of step 3

    monkeypatch.setattr("acd.methods.dual_update.compute_head_loss", inject_nan)
    with pytest.raises(FloatingPointError, match="the loss is nan"):
        run_training(batch_size=1, save_steps=1)

    run_directory = tmp_path / "run"
    assert list_checkpoint_names(run_directory) == ["step-1", "step-2"]
    weights = load_adapter_weights(run_directory / "checkpoints/step-2")
    assert all(weight.isfinite().all() for weight in weights.values())
    with pytest.raises(InputError, match="it is unfinished"):
        VLM(run_directory)


def test_gradient_checkpointing_recomputes_layers(model_directory, records):
    vlm = VLM(model_directory)
    enable_activation_checkpointing(vlm)
    forward_calls = []
    vlm.model.model.text_model.layers[0].self_attn.register_forward_hook(
        lambda module, *_: forward_calls.append(module)
    )

    example = vlm.chat_encoder.encode(records[0].turns, records[0].image)
    pixels = vlm.preprocess_images([records[0].image])[0].requires_grad_()
    hidden, _ = vlm.compute_label_hidden_states([example], vlm.encode_images([pixels]))
    hidden.sum().backward()
    assert len(forward_calls) == 2


def test_gradient_accumulation_matches_large_batch(run_training, model_directory, records):
    question = Turn("user", "Is there a dog in the image? " * 12)  # long, so that both records share one padded batch
    records = [
        Record((question, Turn("assistant", "a")), records[0].image),
        Record((question, Turn("assistant", "dog " * 50)), records[1].image),
    ]
    settings = {"records": records, "lr": 1e-3, "eps": 1e-2, "epochs": 3}
    batched_run, batched_log = run_training("batched", batch_size=2, **settings)
    accumulated_run, accumulated_log = run_training("accumulated", batch_size=1, grad_accum=2, **settings)

    for row, expected_row in zip(accumulated_log, batched_log, strict=True):
        assert row == pytest.approx(expected_row, rel=1e-4)
    weights = ReferenceModel(model_directory, accumulated_run).get_trainable_weights()
    expected_weights = ReferenceModel(model_directory, batched_run).get_trainable_weights()
    assert compute_relative_error(weights, expected_weights) < 1e-4

    logits, _, labels = zip(*map(ReferenceModel(model_directory).forward, records), strict=True)
    token_mean_loss = cross_entropy(torch.cat(logits), torch.cat(labels))
    assert accumulated_log[0]["loss_gen"] == pytest.approx(token_mean_loss.item(), rel=1e-5)


def test_checkpoint_reproduces_logits_in_new_process(run_training, model_directory, records, monkeypatch, tmp_path):
    logits_by_step = {}

    def record_logits_and_save(vlm, optimizer, run_directory, step, *options):
        logits_by_step[step] = compute_logits(vlm, records[0])
        save_checkpoint(vlm, optimizer, run_directory, step, *options)

    monkeypatch.setattr("acd.trainer.events.save_checkpoint", record_logits_and_save)
    run_directory, _ = run_training(lr=1e-2, batch_size=2, save_steps=1)
    logits_path = tmp_path / "logits.pt"
    checkpoint = run_directory / "checkpoints/step-1"
    subprocess.run([sys.executable, "-c", SAVE_LOGITS_SCRIPT, checkpoint, logits_path], check=True)

    torch.testing.assert_close(torch.load(logits_path), logits_by_step[1])
    base_logits = compute_logits(VLM(model_directory), records[0])
    assert compute_relative_error(logits_by_step[1], base_logits) > 0.01
    assert compute_relative_error(logits_by_step[1], logits_by_step[2]) > 0.01


def test_merge_into_bfloat16_checkpoint_preserves_small_update(run_training, records, tmp_path):
    bfloat16_model = tiny_model(tmp_path / "bfloat16", dtype=torch.bfloat16)
    run_directory, _ = run_training(model=bfloat16_model, lr=1e-5)
    base_logits = compute_logits(VLM(bfloat16_model), records[0])
    vlm = VLM(run_directory)
    unmerged_logits = compute_logits(vlm, records[0])

    vlm.merge_adapter()
    merged_logits = compute_logits(vlm, records[0])
    assert not any("lora" in name for name, _ in vlm.model.named_parameters())
    assert compute_relative_error(unmerged_logits, base_logits) > 1e-4
    assert compute_relative_error(merged_logits - base_logits, unmerged_logits - base_logits) < 0.01


@pytest.mark.parametrize(("record_count", "epochs", "completed_steps"), [(8, 1, 2), (4, 2, 2), (4, 2, 3), (3, 2, 1)])
def test_resumed_run_matches_uninterrupted_run(run_training, monkeypatch, record_count, epochs, completed_steps):
    step_count = 4
    records = create_tiny_records(record_count)
    settings = {"records": records, "epochs": epochs, "batch_size": 2, "lr": 1e-2, "save_steps": 2}
    expected_run, expected_log = run_training("uninterrupted", **settings)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after(patch, completed_steps)
        run_training("resumed", **settings)

    saved_steps = completed_steps - completed_steps % settings["save_steps"]
    interrupt_after(monkeypatch, step_count - saved_steps)  # raises if the run repeats a saved step
    resumed_run, log = run_training("resumed", **settings)
    assert len(log) == step_count
    assert log == expected_log
    torch.testing.assert_close(load_adapter_weights(resumed_run), load_adapter_weights(expected_run), rtol=0, atol=0)


def test_training_continues_from_earlier_run(run_training, model_directory, records):
    first_run, _ = run_training("first", lr=1e-2, epochs=3)
    second_run, (row,) = run_training("second", model=first_run, lr=1e-3, limit=1)

    logits, _, labels = ReferenceModel(model_directory, first_run).forward(records[0])
    assert row["loss_gen"] == pytest.approx(cross_entropy(logits, labels).item(), rel=1e-5)
    first_weights = load_adapter_weights(first_run)
    second_weights = load_adapter_weights(second_run)
    assert first_weights.keys() == second_weights.keys()
    assert not any(torch.equal(first_weights[name], second_weights[name]) for name in first_weights)
    assert VLM(second_run).spec.weights.base == model_directory


def test_corrupt_or_disabled_caches_do_not_change_losses(run_training, cache_directory, monkeypatch):
    settings = {"eps": 1e-2, "lr": 1e-2, "epochs": 2}
    _, expected_log = run_training("first", **settings)
    cache_files = list(cache_directory.glob("*/[!.]*"))
    assert len(cache_files) == 12
    for cache_file in cache_files:
        content = bytearray(cache_file.read_bytes())
        content[-50] ^= 0xFF
        cache_file.write_bytes(content)

    monkeypatch.setenv("ACD_CACHE_GB", "0")
    _, log = run_training("second", **settings)
    assert log == expected_log


def test_tracker_receives_losses(run_training):
    run_directory, log = run_training(report_to="tensorboard", batch_size=2)
    events = EventAccumulator(str(run_directory / "acd")).Reload().Scalars("loss_acd")
    assert [event.value for event in events] == pytest.approx([row["loss_acd"] for row in log])


@pytest.mark.parametrize(("tracker", "message"), [("tensorbored", "tensorbored"), ("clearml", "not installed")])
def test_trainer_rejects_unknown_or_uninstalled_tracker(run_training, tracker, message):
    with pytest.raises(InputError, match=message):
        run_training(report_to=tracker)


def test_checkpoint_rotation_ignores_renamed_copy(run_training, monkeypatch, tmp_path):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after(patch, 1)
        run_training(batch_size=1, save_steps=1)
    (tmp_path / "run/checkpoints/step-1-keep").mkdir()
    run_directory, _ = run_training(batch_size=1, save_steps=1)
    assert list_checkpoint_names(run_directory) == ["step-1-keep", "step-3", "step-4"]


def test_trainer_rejects_accelerate_gradient_accumulation(run_training, monkeypatch):
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "16")
    with pytest.raises(InputError, match="must be 1, got 16; set grad_accum"):
        run_training()


def test_continued_adapter_records_its_own_rank_and_alpha(run_training, records, tmp_path):
    adapter_directory, _ = run_training(lora_rank=4, lora_alpha=6)
    output_directory = tmp_path / "continued"
    with pytest.raises(InputError, match=r"lora_rank=16, but the adapter .* has lora_rank=4"):
        ACDTrainer(adapter_directory, ACDConfig(out=output_directory, lora_rank=16), records)

    (args,) = build_sweep_configs(TrainingConfig(), [1e-5], output_directory)
    ACDTrainer(adapter_directory, args, records).train()
    run = read_json(output_directory / "run.json")
    assert (run["settings"]["lora_rank"], run["settings"]["lora_alpha"]) == (4, 6)

    for key in ("settings", "deciding"):  # earlier releases stored the defaults
        run[key] |= {"lora_rank": 16, "lora_alpha": 32}
    write_json(output_directory / "run.json", run)
    assert ACDTrainer(adapter_directory, args, records).train() == output_directory


def test_skip_missing_images_trains_on_remaining_records(run_training, records, tmp_path):
    missing_record = Record(records[0].turns, LazyImage.from_source(tmp_path / "missing.png"), "missing")
    with pytest.warns(UserWarning, match="skipped 1 of 3 records"):
        run_directory, _ = run_training(records=[*records[:2], missing_record], skip_missing_images=True)
    assert read_json(run_directory / "run.json")["records"] == 2
