"""ACD and its evaluation as a script on transformers and peft, with the direct implementation's training step."""

import json
from collections.abc import Sequence
from itertools import batched
from pathlib import Path
from typing import Annotated, TypedDict

import torch
from cyclopts import App, Parameter
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, BatchFeature, PreTrainedModel

from acd.experiments.direct import IGNORE_INDEX, add_adapter, apply_dual_update, attack_pixels

MODEL_ID = "HuggingFaceTB/SmolVLM-256M-Instruct"
SHORT_ANSWER_SUFFIX = "\nAnswer the question using a single word or phrase."

# speed.py passes these options to every `--peer` script.
SampleCount = Annotated[int, Parameter(name="--n")]
BatchSize = Annotated[int, Parameter(name="--batch")]
TokenLimit = Annotated[int, Parameter(name="--tokens")]

app = App(default_parameter=Parameter(consume_multiple=True))
processor = AutoProcessor.from_pretrained(MODEL_ID, do_image_splitting=False)
torch.backends.cudnn.allow_tf32 = False


class LlavaRecord(TypedDict):
    image: str
    conversations: list[dict[str, str]]


def load_model() -> PreTrainedModel:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return AutoModelForImageTextToText.from_pretrained(MODEL_ID, dtype=torch.float32).to(device)


def encode_batch(conversations: list[list[str]], image_paths: list[Path], for_generation: bool) -> BatchFeature:
    """Return a padded batch. The texts of each of `conversations` alternate between question and answer."""
    prompts = []
    for texts in conversations:
        contents = [[{"type": "text", "text": text}] for text in texts]
        contents[0].insert(0, {"type": "image"})
        messages = [
            {"role": "assistant" if index % 2 else "user", "content": content} for index, content in enumerate(contents)
        ]
        prompts.append(processor.apply_chat_template(messages, add_generation_prompt=for_generation))
    processor.tokenizer.padding_side = "left" if for_generation else "right"
    images = [[Image.open(path).convert("RGB")] for path in image_paths]
    return processor(text=prompts, images=images, padding=True, return_tensors="pt")


def encode_training_batch(
    records: Sequence[LlavaRecord], image_directory: Path, device: torch.device
) -> tuple[BatchFeature, torch.Tensor]:
    """Return the inputs and the labels, of shape (batch_size, length): the next token wherever it is in an answer."""
    conversations = []
    for record in records:
        conversations.append([turn["value"].replace("<image>", "").strip() for turn in record["conversations"]])
    image_paths = [image_directory / record["image"] for record in records]
    inputs = encode_batch(conversations, image_paths, for_generation=False).to(device)

    labels = torch.full_like(inputs.input_ids, IGNORE_INDEX)
    end_token_id = processor.tokenizer.convert_tokens_to_ids("<end_of_utterance>")
    prefix_length = len(processor.tokenizer.encode("\nAssistant:"))
    for token_ids, row_labels in zip(inputs.input_ids, labels, strict=True):
        for question_end, answer_end in (token_ids == end_token_id).nonzero().view(-1, 2).tolist():
            start = question_end + prefix_length
            row_labels[start:answer_end] = token_ids[start + 1 : answer_end + 1]
    return inputs, labels


@app.command(name="train")
def train_models(
    data: Path, images: Path, *, record_count: SampleCount, batch_size: BatchSize, eps: list[float]
) -> None:
    """Train a LoRA adapter with ACD at each value of `eps`."""
    records = json.loads(data.read_text())[:record_count]
    batches = list(batched(records, batch_size, strict=False))
    for eps_value in eps:
        model = add_adapter(load_model(), rank=16)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
        encoded_batches = [encode_training_batch(batch, images, model.device) for batch in batches]
        adversarial_batches = [attack_pixels(model, *batch, eps_value) for batch in encoded_batches]
        for batch, adversarial_pixels in zip(encoded_batches, adversarial_batches, strict=True):
            apply_dual_update(model, optimizer, *batch, adversarial_pixels)


def write_responses(requests: list[tuple[Path, str]], batch_size: int, max_new_tokens: int, output_path: Path) -> None:
    """Generate a response to each (image path, prompt) in `requests`, and write them as JSON Lines."""
    model = load_model()
    with output_path.open("w") as file:
        for batch in batched(requests, batch_size, strict=False):
            conversations = [[prompt] for _, prompt in batch]
            image_paths = [image_path for image_path, _ in batch]
            inputs = encode_batch(conversations, image_paths, for_generation=True).to(model.device)
            sequences = model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False)
            prompt_length = inputs.input_ids.shape[1]
            for (image_path, prompt), token_ids in zip(batch, sequences[:, prompt_length:], strict=True):
                text = processor.decode(token_ids, skip_special_tokens=True).strip()
                print(json.dumps({"image": image_path.name, "prompt": prompt, "text": text}), file=file)


@app.command(name="pope")
def answer_pope_questions(*paths: Path, image_count: SampleCount, batch_size: BatchSize = 1, out: Path) -> None:
    """Answer POPE's questions on the first images. `paths` are the question files, then the image directory."""
    *question_paths, image_directory = paths
    rows: list[dict[str, str]] = []
    for path in question_paths:
        rows.extend(map(json.loads, path.read_text().splitlines()))
    image_names = list(dict.fromkeys(row["image"] for row in rows))[:image_count]
    selected_rows = [row for row in rows if row["image"] in image_names]
    requests = [(image_directory / row["image"], row["text"] + SHORT_ANSWER_SUFFIX) for row in selected_rows]
    write_responses(requests, batch_size, max_new_tokens=16, output_path=out)


@app.command(name="caption")
def caption_images(
    images: Path, *, image_count: SampleCount, batch_size: BatchSize, max_new_tokens: TokenLimit, out: Path
) -> None:
    """Caption the first images in the directory `images`."""
    requests = [(path, "Please describe this image in detail.") for path in sorted(images.iterdir())[:image_count]]
    write_responses(requests, batch_size, max_new_tokens, out)


if __name__ == "__main__":
    app()
