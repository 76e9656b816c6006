"""`compute_acd_losses`, against a direct float32 statement on transformers."""

import copy
import subprocess
import sys

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn.functional import cosine_similarity, cross_entropy
from transformers import AutoModelForImageTextToText, AutoProcessor, BitsAndBytesConfig

from acd import acd_loss, compute_acd_losses
from acd.models.vlm import VLM
from acd.tiny import KINDS, create_tiny_records
from acd.utils.errors import InputError

from reference import ReferenceModel


def collate_records(directory, padding_side="right"):
    """Return the processor's batch of two records, with labels on the last three tokens of each."""
    processor = VLM(directory).processor
    images = [[record.image.open()] for record in create_tiny_records() if record.image][:2]
    texts = [f"{processor.image_token} a red sun above a green tree", f"{processor.image_token} a house and a sun"]
    processor.tokenizer.padding_side = padding_side
    inputs = dict(processor(text=texts, images=images, padding=True, return_tensors="pt"))
    remaining_counts = inputs["attention_mask"].flip(1).cumsum(1).flip(1)
    is_label = (remaining_counts <= 3) & inputs["attention_mask"].bool()
    return inputs | {"labels": inputs["input_ids"].masked_fill(~is_label, -100)}


def compute_expected_losses(model, inputs, eps):
    start, stop = (0, None) if model.config.text_config.model_type == "t5" else (1, -1)
    labels = inputs["labels"][:, start:].flatten()
    pixels = inputs["pixel_values"].clone().requires_grad_()
    clean = model(**inputs | {"pixel_values": pixels}).logits[:, :stop].flatten(0, 1)
    loss_gen = cross_entropy(clean, labels)
    (gradient,) = torch.autograd.grad(loss_gen, pixels, retain_graph=True)
    adversarial = model(**inputs | {"pixel_values": pixels.detach() + eps * gradient.sign()}).logits[:, :stop]
    return loss_gen, cross_entropy(2 * clean - adversarial.flatten(0, 1), labels)


def get_gradient(model):
    return torch.cat([weight.grad.float().flatten() for weight in model.parameters() if weight.grad is not None])


@pytest.mark.parametrize("kind", [*KINDS, "left padding"])
def test_losses_and_gradient_match_reference(get_tiny_model, model_directory, kind):
    if kind in KINDS:
        reference = ReferenceModel(get_tiny_model(kind))
        model = reference.model.requires_grad_()
        record = create_tiny_records()[0]
        inputs = dict(reference.build_inputs(record.turns[:2], record.image))
        positions = torch.arange(inputs["input_ids"].shape[1])
        inputs.setdefault("labels", inputs["input_ids"].masked_fill(positions < len(positions) - 2, -100))
    else:
        model = AutoModelForImageTextToText.from_pretrained(model_directory)
        inputs = collate_records(model_directory, "left")
    expected_losses = compute_expected_losses(model, inputs, 1e-2)
    expected_losses[1].backward()
    expected_gradient = get_gradient(model)
    model.zero_grad()

    losses = compute_acd_losses(model, inputs, eps=1e-2)
    assert all(weight.grad is None for weight in model.parameters())
    losses.loss_acd.backward()
    torch.testing.assert_close(tuple(losses), expected_losses, rtol=1e-5, atol=1e-5)
    assert cosine_similarity(get_gradient(model), expected_gradient, dim=0) > 0.9999


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_contrast_survives_trainer_settings(model_directory, precision, use_reentrant):
    model = AutoModelForImageTextToText.from_pretrained(model_directory, dtype=torch.bfloat16)
    model.activation_checkpointing_enable(activation_checkpointing_kwargs={"use_reentrant": use_reentrant})
    config = LoraConfig(target_modules="all-linear", lora_dropout=0.3, init_lora_weights=False)
    model = get_peft_model(model, config, autocast_adapter_dtype=False)
    inputs = collate_records(model_directory)
    expected_gen, expected_acd = compute_expected_losses(copy.deepcopy(model).float().eval(), inputs, 1e-4)

    modules = list(model.train().modules())
    with torch.autocast("cpu", torch.bfloat16):
        loss_gen, loss_acd = compute_acd_losses(model, inputs, eps=1e-4, precision=precision)
    (loss_gen + loss_acd).backward()
    assert (loss_acd - loss_gen).item() == pytest.approx((expected_acd - expected_gen).item(), rel=0.1)
    assert get_gradient(model).norm() > 0
    assert list(model.modules()) == modules
    assert all(module.training for module in modules)
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}


def test_quantized_model_keeps_contrast(model_directory):
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype="bfloat16")
    model = AutoModelForImageTextToText.from_pretrained(model_directory, quantization_config=quantization)
    inputs = collate_records(model_directory)
    with torch.no_grad():
        loss_gen, loss_acd = compute_acd_losses(model, inputs, eps=1e-4)
    expected_gen, expected_acd = compute_expected_losses(model.dequantize().float(), inputs, 1e-4)
    assert (loss_acd - loss_gen).item() == pytest.approx((expected_acd - expected_gen).item(), rel=0.05)


def test_text_only_batch_and_label_count(model_directory):
    model = AutoModelForImageTextToText.from_pretrained(model_directory)
    input_ids = AutoProcessor.from_pretrained(model_directory).tokenizer("a red sun", return_tensors="pt").input_ids
    inputs = {"input_ids": input_ids, "labels": input_ids}
    loss_gen, loss_acd = compute_acd_losses(model, inputs, num_items_in_batch=2 * (input_ids.numel() - 1))
    assert loss_gen.item() == loss_acd.item() == pytest.approx(model(**inputs).loss.item() / 2)
    with pytest.raises(InputError, match="must have 'labels'"):
        compute_acd_losses(model, {"input_ids": input_ids})


DDP_SCRIPT = """
import sys, torch, transformers
from acd import compute_acd_losses
torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
model = transformers.AutoModelForImageTextToText.from_pretrained(sys.argv[1])
wrapper = torch.nn.parallel.DistributedDataParallel(model)
inputs = {name: value[rank : rank + 1] for name, value in torch.load(sys.argv[2]).items()}
for _ in range(2):
    model.zero_grad()
    sum(compute_acd_losses(wrapper, inputs, eps=1e-2, num_items_in_batch=6)).backward()
torch.save([weight.grad for weight in model.parameters()], f"{sys.argv[2]}.{rank}")
"""


def test_ddp_gives_gradient_of_whole_batch(model_directory, tmp_path):
    inputs = collate_records(model_directory)
    torch.save(inputs, tmp_path / "batch")
    (tmp_path / "script.py").write_text(DDP_SCRIPT)
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    subprocess.run([*launcher, tmp_path / "script.py", model_directory, tmp_path / "batch"], check=True, timeout=300)

    model = AutoModelForImageTextToText.from_pretrained(model_directory)
    sum(compute_acd_losses(model, inputs, eps=1e-2)).backward()
    for rank in range(2):
        actual = torch.cat([gradient.flatten() for gradient in torch.load(tmp_path / f"batch.{rank}")])
        assert (actual - get_gradient(model)).norm() < 1e-3 * actual.norm()


def test_acd_loss_rejects_logits_without_contrast():
    clean = 5 * torch.randn(4, 100, generator=torch.Generator().manual_seed(0))
    labels = torch.arange(4)
    with pytest.raises(ValueError, match="are equal"):
        acd_loss(clean, clean.clone(), labels)
    for dtype in (torch.bfloat16, torch.float32):  # Accelerate converts 16-bit outputs to float32
        with pytest.raises(ValueError, match="only by bfloat16 rounding"):
            acd_loss(clean.bfloat16().to(dtype), (clean + 1e-2).bfloat16().to(dtype), labels)
    assert acd_loss(clean, clean, labels, delta=0) == cross_entropy(clean, labels)
    assert acd_loss(clean.bfloat16(), clean.flip(1).bfloat16(), labels).isfinite()


def test_batch_without_labels_and_repeated_label_count(model_directory):
    model = AutoModelForImageTextToText.from_pretrained(model_directory)
    inputs = collate_records(model_directory)
    repeated_count = torch.full((3, 1), 6)  # as a Trainer passes it under DataParallel
    assert compute_acd_losses(model, inputs, num_items_in_batch=repeated_count) == compute_acd_losses(model, inputs)
    losses = compute_acd_losses(model, inputs | {"labels": torch.full_like(inputs["labels"], -100)})
    sum(losses).backward()
    assert losses == (0, 0)


def test_flash_attention_is_replaced_only_in_the_copy(model_directory):
    model = AutoModelForImageTextToText.from_pretrained(model_directory)
    inputs = collate_records(model_directory)
    expected_losses = compute_acd_losses(model, inputs)
    model.config._attn_implementation = "flash_attention_2"
    assert compute_acd_losses(model, inputs) == expected_losses
    assert VLM(model).model.config.text_config._attn_implementation == "sdpa"
    assert model.config.text_config._attn_implementation == "flash_attention_2"
