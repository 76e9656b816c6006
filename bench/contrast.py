"""Measure the contrast of `compute_acd_losses` inside TRL's `SFTTrainer`, against plain float32 transformers.

Usage: python bench/contrast.py RECORDS IMAGE_DIRECTORY [--model NAME] [--limit N]
"""

import argparse
import copy
from tempfile import mkdtemp
from typing import Any

import pandas as pd
import torch
from datasets import Dataset
from peft import LoraConfig
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, cross_entropy
from transformers import AutoModelForImageTextToText, AutoProcessor, BitsAndBytesConfig
from trl.trainer.sft_config import SFTConfig
from trl.trainer.sft_trainer import SFTTrainer

from acd import compute_acd_losses
from acd.config.experiments import DEFAULT_MODEL_ID
from acd.datasets.records import Record, load_records
from acd.fidelity import fidelity

EPS = 1e-5


def compute_reference(model: nn.Module, inputs: dict[str, Tensor]) -> tuple[Tensor, float]:
    """Return the contrast in the logits and `loss_acd - loss_gen`, for a float32 `model`."""
    is_label = inputs["labels"][:, 1:] != -100
    labels = inputs["labels"][:, 1:][is_label]
    pixels = inputs["pixel_values"].float().requires_grad_()
    clean = model(**{**inputs, "pixel_values": pixels}).logits[:, :-1][is_label]
    (gradient,) = torch.autograd.grad(cross_entropy(clean, labels), pixels)
    with torch.no_grad():
        adversarial = model(**{**inputs, "pixel_values": pixels + EPS * gradient.sign()}).logits[:, :-1][is_label]
        difference = cross_entropy(2 * clean - adversarial, labels) - cross_entropy(clean, labels)
        return (clean - adversarial).flatten(), difference.item()


class MeasuringTrainer(SFTTrainer):
    """Compares each precision with `reference_model` in its first step, and appends the results to `rows`."""

    reference_model: nn.Module
    rows: dict[str, dict[str, float]]

    def compute_loss(self, model: Any, inputs: dict[str, Tensor], *args: object, **kwargs: object) -> Tensor:
        expected_contrast, expected_difference = compute_reference(self.reference_model, inputs)
        is_label = inputs["labels"][:, 1:] != -100
        outputs: list[Tensor] = []
        with model.get_output_embeddings().register_forward_hook(
            lambda *arguments: outputs.append(arguments[-1].detach())
        ):
            for precision in ("float32", "bfloat16"):
                loss_gen, loss_acd = compute_acd_losses(model, inputs, EPS, precision=precision)
                clean, adversarial = outputs[-1].chunk(2)
                contrast = (clean - adversarial)[is_label[:, is_label.any(0)]].flatten().double()
                self.rows[f"compute_acd_losses, {precision}"] = {
                    "cosine": cosine_similarity(contrast, expected_contrast.double(), dim=0).item(),
                    "norm ratio": (contrast.norm() / expected_contrast.norm()).item(),
                    "loss difference ratio": (loss_acd - loss_gen).item() / expected_difference,
                }
        return loss_gen + loss_acd


def measure_model(model_name: str, records: list[Record], quantization: BitsAndBytesConfig | None) -> pd.DataFrame:
    model = AutoModelForImageTextToText.from_pretrained(model_name, dtype="bfloat16", quantization_config=quantization)
    trainer_row = fidelity(model, records[0], [EPS]).iloc[0]
    reference_model = copy.deepcopy(model).dequantize(torch.float32) if quantization else copy.deepcopy(model)
    rows = []
    for record in records:
        assert record.image
        question, answer = ({"role": turn.role, "content": turn.text} for turn in record.turns[:2])
        rows.append({"images": [record.image.open()], "prompt": [question], "completion": [answer]})
    trainer = MeasuringTrainer(
        model,
        SFTConfig(mkdtemp(), max_steps=1, use_cpu=not torch.cuda.is_available(), save_strategy="no"),
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoProcessor.from_pretrained(model_name, do_image_splitting=False),
        peft_config=LoraConfig(target_modules=["q_proj", "v_proj"], exclude_modules=".*vision.*", lora_dropout=0.05),
    )
    trainer.reference_model = reference_model.float().requires_grad_(False).to(model.device)
    trainer.rows = {"ACDTrainer, bfloat16": {"cosine": trainer_row["cosine"], "norm ratio": trainer_row["size"]}}
    trainer.train()
    return pd.DataFrame(trainer.rows).T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records")
    parser.add_argument("images")
    parser.add_argument("--model", default=DEFAULT_MODEL_ID)
    parser.add_argument("--limit", type=int, default=2)
    arguments = parser.parse_args()
    records = list(load_records(arguments.records, arguments.images, arguments.limit))
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype="bfloat16",
        llm_int8_skip_modules=["model.vision_model", "model.connector", "lm_head"],
    )
    for name, quantization in {"bfloat16 weights": None, "NF4 weights": nf4}.items():
        print(f"{name}\n{measure_model(arguments.model, records, quantization).round(4)}\n", flush=True)


if __name__ == "__main__":
    main()
