"""`attack="online"`. test_dual_update.py compares its training with the reference implementation, on every family."""

from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import AutoModelForImageTextToText

from acd import compute_acd_losses
from acd.attack import OnlineAttack, fgsm
from acd.datasets.tokenization import encode_records
from acd.methods.dual_update import DualUpdate
from acd.models.vlm import VLM
from acd.tiny import create_tiny_records
from acd.utils.errors import InputError
from acd.utils.json_files import read_json

from reference import ReferenceModel, flatten_gradients


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_first_update_equals_offline_update(run_training, precision):
    gradients = []

    def record_gradient(optimizer, *_):
        gradients.append(flatten_gradients(optimizer.param_groups[0]["params"]))

    with register_optimizer_step_pre_hook(record_gradient):
        offline_directory, (offline_row,) = run_training("offline", precision=precision)
        online_directory, (online_row,) = run_training("online", precision=precision, attack="online")

    assert torch.equal(gradients[2], gradients[0])
    assert online_row["loss_gen"] == offline_row["loss_gen"]
    assert online_row["contrast"] == pytest.approx(offline_row["contrast"], rel=0.05)
    assert read_json(online_directory / "attack.json") == read_json(offline_directory / "attack.json")


def test_signs_equal_those_of_compute_acd_losses(run_training, model_directory, records, monkeypatch):
    signs = []

    def record_signs(pixels, gradient, eps):
        signs.append(gradient.sign().flatten())
        return fgsm(pixels, gradient, eps)

    settings = {"records": records[:1], "attack": "online", "lr": 1e-2}
    first_step_directory, _ = run_training("one step", **settings)
    monkeypatch.setattr("acd.attack.fgsm", record_signs)
    monkeypatch.setattr("acd.batch_losses.fgsm", record_signs)
    run_training("two steps", epochs=2, **settings)

    reference = ReferenceModel(model_directory, first_step_directory)
    inputs = reference.build_inputs(records[0].turns, records[0].image)
    labels = inputs["input_ids"].clone()
    labels[:, : reference.build_inputs(records[0].turns[:1], records[0].image)["input_ids"].shape[1]] = -100
    compute_acd_losses(reference.model, {**inputs, "labels": labels})

    first_step_signs, second_step_signs, expected_signs = signs[-3:]
    assert (second_step_signs == expected_signs).float().mean() > 0.999
    assert (first_step_signs == expected_signs).float().mean() < 0.9


def test_adapter_weights_in_vision_tower_do_not_train(run_training, model_directory):
    config = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(AutoModelForImageTextToText.from_pretrained(model_directory), config)
    initial_weights = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    with pytest.warns(UserWarning, match="in the vision tower"):
        run_training(model=model, attack="online", lr=1e-2, gradient_checkpointing=True)

    changed_names = [name for name, weight in model.named_parameters() if not weight.equal(initial_weights[name])]
    assert changed_names
    assert not [name for name in changed_names if "vision_model" in name]


def test_contrast_of_quantized_model_equals_offline_contrast(run_training):
    _, (offline_row,) = run_training("offline", quantization="nf4")
    _, (online_row,) = run_training("online", quantization="nf4", attack="online")
    assert online_row == pytest.approx(offline_row, rel=0.02)


def test_only_effect_sample_is_attacked_before_training(run_training, cache_directory):
    run_directory, _ = run_training(records=create_tiny_records(12), attack="online")
    assert read_json(run_directory / "attack.json")["records"] == 8
    assert len(list(cache_directory.glob("signs/[!.]*"))) == 8


def test_result_is_independent_of_micro_batches(run_training, records):
    records[1] = replace(records[1], image=None)
    settings = {"attack": "online", "eps": 1e-2, "lr": 1e-3, "epochs": 3}
    _, expected_log = run_training("whole", batch_size=4, **settings)
    _, log = run_training("split", batch_size=1, grad_accum=4, **settings)
    assert log == [pytest.approx(row, rel=1e-3) for row in expected_log]


def test_step_without_images_skips_second_update(run_training, records):
    _, log = run_training(records=[records[0], replace(records[1], image=None)], attack="online", batch_size=1)
    assert sorted(row["loss_acd"] is None for row in log) == [False, True]


def test_image_without_gradient_is_not_perturbed(model_directory, records):
    vlm = VLM(model_directory)
    ((clean, adversarial),) = OnlineAttack(vlm).get_feature_pairs(
        [*encode_records(vlm.chat_encoder, records[:1], 128)], 0.1
    )
    assert torch.equal(clean, adversarial)


def test_resumed_run_equals_uninterrupted_run(run_training, monkeypatch):
    run_step = DualUpdate.step

    def interrupt_after_checkpoint(method, batch):
        if list(method.args.out.glob("checkpoint*")):
            raise RuntimeError("interrupted")
        return run_step(method, batch)

    settings = {"attack": "online", "eps": 1e-2, "lr": 1e-2, "epochs": 4, "save_steps": 2}
    expected_directory, _ = run_training("uninterrupted", **settings)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="interrupted"):
        patch.setattr(DualUpdate, "step", interrupt_after_checkpoint)
        run_training(**settings)
    with pytest.raises(InputError, match="attack"):
        run_training(**settings | {"attack": "offline"})
    run_directory, _ = run_training(**settings)

    for filename in ("log.jsonl", "attack.json", "adapter_model.safetensors"):
        assert (run_directory / filename).read_bytes() == (expected_directory / filename).read_bytes()


@pytest.mark.parametrize("method", ["plain", "random", "blank", "acd-plus", "dpo"])
def test_method_without_fgsm_rejects_online_attack(run_training, method):
    with pytest.raises(InputError, match=f"attack='online' is not used by method='{method}'"):
        run_training(method=method, attack="online")
