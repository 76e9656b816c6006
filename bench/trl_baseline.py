"""ACD written directly on TRL's `SFTTrainer`, in float32."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from baseline import BatchSize, LlavaRecord, SampleCount, load_model, processor
from cyclopts import App, Parameter
from datasets import Dataset
from peft import LoraConfig
from PIL import Image
from trl.trainer.sft_config import SFTConfig
from trl.trainer.sft_trainer import SFTTrainer

from acd.experiments.direct import IGNORE_INDEX, attack_pixels, compute_update_loss

app = App(default_parameter=Parameter(consume_multiple=True))


class DualUpdateTrainer(SFTTrainer):
    """Attacks the initial weights and takes the first update in `training_step`. The trainer takes the second."""

    eps: float

    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: object = None) -> torch.Tensor:
        inputs = dict(self._prepare_inputs(inputs))
        labels = torch.nn.functional.pad(inputs.pop("labels")[:, 1:], (0, 1), value=IGNORE_INDEX)
        with model.disable_adapter():
            adversarial_pixels = attack_pixels(model, inputs, labels, self.eps)

        assert self.optimizer
        self.accelerator.backward(compute_update_loss(model, inputs, labels, None))
        self.optimizer.step()
        model.zero_grad()

        loss = compute_update_loss(model, inputs, labels, adversarial_pixels)
        self.accelerator.backward(loss)
        return loss.detach()


def convert_record(record: LlavaRecord, image_directory: Path) -> dict[str, object]:
    """Return `record` as a prompt and a completion. With images, TRL can restrict the loss only to the last answer."""
    messages = [
        {"role": "assistant" if index % 2 else "user", "content": turn["value"].replace("<image>", "").strip()}
        for index, turn in enumerate(record["conversations"])
    ]
    image = Image.open(image_directory / record["image"]).convert("RGB")
    return {"images": [image], "prompt": messages[:-1], "completion": messages[-1:]}


@app.command(name="train")
def train_models(
    data: Path, images: Path, *, record_count: SampleCount, batch_size: BatchSize, eps: list[float]
) -> None:
    """Train a LoRA adapter with ACD at each value of `eps`."""
    records = json.loads(data.read_text())[:record_count]
    dataset = Dataset.from_list([convert_record(record, images) for record in records])
    for eps_value in eps:
        with TemporaryDirectory() as output_directory:
            config = SFTConfig(
                output_directory,
                learning_rate=1e-5,
                num_train_epochs=1,
                per_device_train_batch_size=batch_size,
                bf16=False,
                gradient_checkpointing=False,
                loss_type="nll",
                max_length=None,
                save_strategy="no",
            )
            peft_config = LoraConfig(r=16, lora_alpha=32, target_modules=r".*text_model.*_proj")
            trainer = DualUpdateTrainer(
                load_model(), config, train_dataset=dataset, processing_class=processor, peft_config=peft_config
            )
            trainer.eps = eps_value
            trainer.train()


if __name__ == "__main__":
    app()
