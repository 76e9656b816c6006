"""The dual update against the reference implementation of the paper's equations."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.nn.functional import cosine_similarity, rms_norm
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from acd import contrastive_logits
from acd.datasets.batching import plan_batches
from acd.models.vlm import VLM
from acd.tiny import KINDS, create_tiny_records
from acd.utils.json_files import read_json

from reference import ReferenceModel, compute_relative_error, flatten_gradients, vary_image_sizes


@pytest.fixture
def recorded_contrasts(monkeypatch):
    """The terms that Eq. 3 adds to the clean hidden states during training."""
    contrasts = []

    def record_contrast(clean, adversarial, delta):
        contrasts.append(delta * (clean - adversarial).detach().cpu().double())
        return contrastive_logits(clean, adversarial, delta)

    monkeypatch.setattr("acd.methods.dual_update.contrastive_logits", record_contrast)
    return contrasts


@pytest.fixture
def float64_reference(model_directory, monkeypatch):
    """The reference implementation in float64. Llama's RMSNorm would cast to float32, so it is replaced."""

    def apply_rms_norm(self, hidden):
        return rms_norm(hidden, self.weight.shape, self.weight, self.variance_epsilon)

    monkeypatch.setattr(LlamaRMSNorm, "forward", apply_rms_norm)
    return ReferenceModel(model_directory, dtype=torch.float64)


@pytest.mark.parametrize(
    ("model_type", "eps", "delta", "gradient_checkpointing", "attack"),
    [
        ("idefics3", 1e-5, 1, False, "offline"),
        ("idefics3", 3e-2, 0, False, "offline"),
        *((model_type, 3e-2, 0.5, index % 2 == 0, "offline") for index, model_type in enumerate(KINDS)),
        *((model_type, 3e-2, 0.5, index % 2 == 1, "online") for index, model_type in enumerate(KINDS)),
    ],
)
def test_dual_update_matches_reference_losses_gradients_and_weights(
    run_training, get_tiny_model, model_type, eps, delta, gradient_checkpointing, attack
):
    model_directory = get_tiny_model(model_type)
    records = vary_image_sizes(create_tiny_records(6))
    records[2] = replace(records[2], image=None)
    initial_run, _ = run_training("initial", model_directory, records, lr=0)
    gradients = []

    def record_gradient(optimizer, *_):
        gradients.append(flatten_gradients(optimizer.param_groups[0]["params"]))

    settings = {"eps": eps, "delta": delta, "gradient_checkpointing": gradient_checkpointing, "attack": attack}
    with register_optimizer_step_pre_hook(record_gradient):
        trained_run, log = run_training(
            "trained", model_directory, records, lr=1e-3, batch_size=3, epochs=2, **settings
        )

    reference = ReferenceModel(model_directory, initial_run)
    initial_weights = reference.get_trainable_weights()
    batches = [[records[index] for index in indices] for indices in plan_batches(6, 3, 2, seed=0)]
    learning_rates = [1e-3, 0.853553e-3, 0.5e-3, 0.146447e-3]  # cosine decay over four steps
    expected_losses, expected_gradients = zip(
        *reference.train(batches, learning_rates, eps, delta, attack), strict=True
    )

    losses = [row[name] for row in log for name in ("loss_gen", "loss_acd")]
    assert losses == pytest.approx(expected_losses, rel=1e-5)
    assert max(map(compute_relative_error, gradients, expected_gradients, strict=True)) < 1e-3
    weight_update = ReferenceModel(model_directory, trained_run).get_trainable_weights() - initial_weights
    expected_update = reference.get_trainable_weights() - initial_weights
    assert compute_relative_error(weight_update, expected_update) < 1e-2


@pytest.mark.parametrize(("eps", "delta"), [(1e-5, 1), (1e-4, 1), (1e-4, 3)])
def test_loss_difference_equals_first_order_term(run_training, records, float64_reference, eps, delta):
    run_directory, (row,) = run_training(limit=1, lr=0, eps=eps, delta=delta)
    _, gradient = float64_reference.compute_pixel_gradient(records[0])
    expected_increase = eps * gradient.abs().sum().item()

    assert row["loss_acd"] - row["loss_gen"] == pytest.approx(-delta * expected_increase, rel=0.02)
    effect = read_json(run_directory / "attack.json")
    assert effect["rise"] == pytest.approx(expected_increase, rel=0.02)
    assert effect["first_order_rise"] == pytest.approx(expected_increase, rel=0.02)


@pytest.mark.parametrize("eps", [1e-9, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1])
def test_contrast_matches_float64_reference(run_training, records, float64_reference, recorded_contrasts, eps):
    _, (row,) = run_training(limit=1, lr=0, eps=eps)
    pixels, gradient = float64_reference.compute_pixel_gradient(records[0])
    _, clean_hidden, _ = float64_reference.forward(records[0])
    _, adversarial_hidden, _ = float64_reference.forward(records[0], pixels + eps * gradient.sign())
    expected_contrast = clean_hidden - adversarial_hidden

    assert cosine_similarity(recorded_contrasts[0].flatten() / eps, expected_contrast.flatten() / eps, dim=0) > 0.999
    assert row["contrast"] == pytest.approx((expected_contrast.norm() / clean_hidden.norm()).item(), rel=0.01)


def test_training_disables_and_restores_caller_precision_settings(run_training, monkeypatch, tmp_path, request):
    _, expected_log = run_training("default precision")
    monkeypatch.setenv("ACD_HOME", str(tmp_path / "empty cache"))
    backends = [torch.backends.cuda.matmul, torch.backends.cudnn.conv]
    for backend in backends:
        request.addfinalizer(partial(setattr, backend, "fp32_precision", backend.fp32_precision))
        backend.fp32_precision = "tf32"
    observed_precisions = set()
    encode_images = VLM.encode_images

    def record_precisions(vlm, pixels):
        observed_precisions.update(backend.fp32_precision for backend in backends)
        return encode_images(vlm, pixels)

    monkeypatch.setattr(VLM, "encode_images", record_precisions)
    with torch.autocast("cuda" if torch.cuda.is_available() else "cpu", torch.bfloat16), torch.no_grad():
        _, log = run_training()

    assert log[0] == pytest.approx(expected_log[0], rel=1e-4)
    assert observed_precisions == {"ieee"}
    assert {backend.fp32_precision for backend in backends} == {"tf32"}


@pytest.mark.parametrize("gradient_checkpointing", [False, True])
def test_contrast_stays_zero_without_perturbation(run_training, monkeypatch, gradient_checkpointing):
    """The tiny model has dropout, which would make the clean and the adversarial pass differ if it were active."""
    monkeypatch.setattr("acd.attack.fgsm", lambda pixels, gradient, eps: pixels)
    with pytest.warns(UserWarning, match="does not raise the loss"):
        _, log = run_training(lr=1e-2, epochs=3, gradient_checkpointing=gradient_checkpointing)
    assert [row["contrast"] for row in log] == [0, 0, 0]


def test_zero_eps_skips_attack(run_training, cache_directory):
    _, (row,) = run_training(eps=0, lr=0)
    assert row["loss_acd"] == row["loss_gen"]
    assert row["contrast"] == 0
    assert not list(cache_directory.glob("signs/[!.]*"))


def test_zero_lr_leaves_weights_unchanged(run_training, model_directory):
    short_run, _ = run_training("short", lr=0)
    long_run, log = run_training("long", lr=0, batch_size=1, epochs=6)  # long enough to have a warmup step
    assert {row["lr"] for row in log} == {0}
    assert torch.equal(
        ReferenceModel(model_directory, long_run).get_trainable_weights(),
        ReferenceModel(model_directory, short_run).get_trainable_weights(),
    )


def test_vision_tower_runs_once_per_image_and_step_size(run_training, monkeypatch):
    image_counts = {"with_grad": 0, "without_grad": 0}
    encode_images = VLM.encode_images

    def count_images(vlm, pixels):
        image_counts["with_grad" if torch.is_grad_enabled() else "without_grad"] += len(pixels)
        return encode_images(vlm, pixels)

    monkeypatch.setattr(VLM, "encode_images", count_images)
    for index, settings in enumerate([{"eps": 1e-5}, {"eps": 1e-7}, {"eps": 1e-2}, {"delta": 0}]):
        run_training(f"run-{index}", epochs=2, **settings)
    # Four images, attacked once, and then encoded at the step sizes 1e-5 and 1e-2.
    assert image_counts == {"with_grad": 4, "without_grad": 8}
