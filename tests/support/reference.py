"""A direct implementation of the paper on whole transformers models. It shares no code with acd, which it checks."""

from dataclasses import replace
from importlib.util import find_spec
from itertools import cycle

import torch
from peft import PeftModel
from PIL import Image
from torch.nn.functional import cross_entropy
from transformers import (
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    BatchFeature,
    CLIPImageProcessorPil,
    Idefics3Processor,
    Qwen2VLImageProcessorPil,
)

VICUNA_SYSTEM_PROMPT = (
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions."
)
CLIP_MEAN_COLOR = (122, 116, 104)
TINY_LLAVA_IMAGE_TOKEN_COUNT = 16
QWEN_IMAGE_TOKEN = "<|image_pad|>"
QWEN_PATCHES_PER_TOKEN = 4


def render_chat_template(processor, turns, image):
    """Return `turns` as text, with a generation prompt if the last turn is the user's."""
    messages = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in turns]
    if image:
        messages[0]["content"].insert(0, {"type": "image"})
    is_prompt = messages[-1]["role"] == "user"
    text = processor.apply_chat_template(messages, add_generation_prompt=is_prompt, tokenize=False)
    return text if is_prompt else text.rstrip("\n")


def build_llava_inputs(processor, turns, image):
    """Encode a question and its optional answer as LLaVA's original code does."""
    (_, question), *answer_turns = turns
    placeholder = "<image>\n" if image else ""
    text = f"{VICUNA_SYSTEM_PROMPT} USER: {placeholder}{question} ASSISTANT:"
    for _, answer in answer_turns:
        text += f" {answer}</s>"
    segment_ids = [processor.tokenizer(segment).input_ids for segment in text.split("<image>")]
    if not image:
        return {"input_ids": [segment_ids[0]]}

    side_length = max(image.size)
    padded_image = Image.new("RGB", (side_length, side_length), CLIP_MEAN_COLOR)
    padded_image.paste(image, ((side_length - image.width) // 2, (side_length - image.height) // 2))
    image_ids = [processor.image_token_id] * TINY_LLAVA_IMAGE_TOKEN_COUNT
    input_ids = segment_ids[0] + image_ids + segment_ids[1][1:]  # without the second BOS token
    return {"input_ids": [input_ids], **processor.image_processor(padded_image)}


def build_instructblip_inputs(processor, turns, image, is_t5):
    """Encode a question and its optional answer, which T5 takes as `labels`."""
    (_, question), *answer_turns = turns
    batch = dict(processor(text=question, images=image))
    del batch["attention_mask"]
    if not answer_turns:
        return batch
    _, answer = answer_turns[0]
    if is_t5:
        batch["labels"] = [processor.tokenizer(answer).input_ids]
    else:
        batch["input_ids"][0] += processor.tokenizer(f"{answer}</s>").input_ids[1:]
    return batch


def build_qwen_inputs(model_directory, turns, image):
    """Encode `turns` with Qwen's processor if torchvision is installed, or else with its components."""
    tokenizer = AutoTokenizer.from_pretrained(model_directory)
    image_processor = Qwen2VLImageProcessorPil.from_pretrained(model_directory)
    text = render_chat_template(tokenizer, turns, image)
    if find_spec("torchvision"):
        processor = AutoProcessor.from_pretrained(model_directory)
        processor.image_processor = image_processor
        return processor(text=text, images=image)

    batch = dict(image_processor(image)) if image else {}
    image_token_count = len(batch.get("pixel_values", [])) // QWEN_PATCHES_PER_TOKEN
    input_ids = tokenizer(text.replace(QWEN_IMAGE_TOKEN, QWEN_IMAGE_TOKEN * image_token_count)).input_ids
    token_type_ids = [int(token == QWEN_IMAGE_TOKEN) for token in tokenizer.convert_ids_to_tokens(input_ids)]
    return batch | {"input_ids": [input_ids], "mm_token_type_ids": [token_type_ids]}


class ReferenceModel:
    """A transformers model that processes one single-turn record at a time, without caching.

    Args:
        model: The base model's directory or hub id. Its weights are frozen.
        adapter: The directory of an adapter to load as trainable.
        dtype: The dtype of the weights and the pixels.
        image_splitting: Whether SmolVLM's processor splits an image into tiles.
    """

    def __init__(self, model, adapter=None, dtype=torch.float32, image_splitting=False):
        self.model = AutoModelForImageTextToText.from_pretrained(model, dtype=dtype).requires_grad_(False)
        self.model_directory = model
        self.dtype = dtype
        self.kind = self.model.config.model_type
        self.is_t5 = self.model.config.text_config.model_type == "t5"
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        if self.kind in ("idefics3", "smolvlm"):  # SmolVLMProcessor needs torchvision
            self.processor = Idefics3Processor.from_pretrained(model, do_image_splitting=image_splitting)
        elif "qwen" not in self.kind:
            self.processor = AutoProcessor.from_pretrained(model)
        if self.kind == "llava":  # the original code resizes with Pillow
            self.processor.image_processor = CLIPImageProcessorPil.from_pretrained(model)
        if adapter:
            self.model = PeftModel.from_pretrained(self.model, adapter, is_trainable=True, torch_device="cpu")
        self.model.eval()

    def build_inputs(self, turns, lazy_image):
        """Return the model's inputs for `turns` and an optional image, as a batch of size 1."""
        image = lazy_image.open() if lazy_image else None
        if self.kind == "llava":
            batch = build_llava_inputs(self.processor, turns, image)
        elif self.kind == "instructblip":
            batch = build_instructblip_inputs(self.processor, turns, image, self.is_t5)
        elif "qwen" in self.kind:
            batch = build_qwen_inputs(self.model_directory, turns, image)
        else:
            text = render_chat_template(self.processor, turns, image)
            batch = self.processor(text=text, images=[[image]] if image else None)
        return BatchFeature(dict(batch), tensor_type="pt").to(self.dtype)

    def forward(self, record, pixels=None):
        """Return the logits, last hidden states and labels of the answer in `record`. `pixels` replaces its image."""
        batch = dict(self.build_inputs(record.turns, record.image))
        prompt_length = self.build_inputs(record.turns[:1], record.image)["input_ids"].shape[1]
        if pixels is not None:
            batch["pixel_values"] = pixels
        model = self.model
        if self.kind == "instructblip" and not record.image:
            model = model.language_model
            batch = {name: value for name, value in batch.items() if "qformer" not in name}

        head_inputs = []
        with self.model.get_output_embeddings().register_forward_pre_hook(lambda _, args: head_inputs.append(args[0])):
            logits = model(**batch).logits[0]  # (length, vocab_size)
        hidden_states = head_inputs[0][0]  # (length, hidden_size)
        if self.is_t5:
            return logits, hidden_states, batch["labels"][0]
        positions = slice(prompt_length - 1, -1)
        return logits[positions], hidden_states[positions], batch["input_ids"][0, prompt_length:]

    def compute_pixel_gradient(self, record):
        """Return the pixels of `record`, and the gradient of its mean loss with respect to them."""
        pixels = self.build_inputs(record.turns, record.image)["pixel_values"].requires_grad_()
        logits, _, labels = self.forward(record, pixels)
        (gradient,) = torch.autograd.grad(cross_entropy(logits, labels), pixels)
        if "qwen" in self.kind:  # both frames contain the same pixel, and must be perturbed identically
            frame_gradients = gradient.view(len(pixels), 3, 2, -1)
            gradient = frame_gradients.mean(2, keepdim=True).expand_as(frame_gradients).flatten(1)
        return pixels.detach(), gradient

    def train(self, batches, learning_rates, eps, delta, attack="offline"):
        """Apply the generation update and the ACD update to each batch, yielding each loss and clipped gradient."""
        adversarial_pixels = {}

        def attack_batch(batch):
            for record in batch:
                if record.image:
                    pixels, gradient = self.compute_pixel_gradient(record)
                    adversarial_pixels[record] = pixels + eps * gradient.sign()

        if attack == "offline":
            for batch in batches:
                attack_batch(batch)
        parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(parameters, weight_decay=0)

        def compute_clean_logits(record):
            logits, _, labels = self.forward(record)
            return logits, labels

        def compute_contrastive_logits(record):
            clean_logits, labels = compute_clean_logits(record)
            adversarial_logits, _, _ = self.forward(record, adversarial_pixels[record])
            return (1 + delta) * clean_logits - delta * adversarial_logits, labels

        for batch, learning_rate in zip(batches, learning_rates, strict=True):
            optimizer.param_groups[0]["lr"] = learning_rate
            if attack == "online":
                attack_batch(batch)
            image_records = [record for record in batch if record.image]
            for compute_logits, records in [(compute_clean_logits, batch), (compute_contrastive_logits, image_records)]:
                logits, labels = zip(*map(compute_logits, records), strict=True)
                loss = cross_entropy(torch.cat(logits), torch.cat(labels))
                loss.backward()
                torch.nn.utils.clip_grad_norm_(parameters, 1.0)
                yield loss.item(), flatten_gradients(parameters)
                optimizer.step()
                optimizer.zero_grad()

    def generate_response(self, image, question, max_new_tokens):
        """Return the greedy response to `question` about `image`."""
        batch = self.build_inputs([("user", question)], image)
        token_ids = self.model.generate(
            **batch, max_new_tokens=max_new_tokens, do_sample=False, eos_token_id=self.tokenizer.eos_token_id
        )[0]
        prefix_length = 1 if self.is_t5 else batch["input_ids"].shape[1]
        return self.tokenizer.decode(token_ids[prefix_length:], skip_special_tokens=True).strip()

    def get_trainable_weights(self):
        """Return all trainable parameters as one vector."""
        parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        return torch.cat([parameter.detach().flatten() for parameter in parameters])


def flatten_gradients(parameters):
    """Return the gradients of `parameters` as one vector, skipping those that have none."""
    return torch.cat([parameter.grad.flatten() for parameter in parameters if parameter.grad is not None])


def vary_image_sizes(records):
    """Return copies of `records` whose images are in turn square, wide and tall."""
    sizes = cycle([(48, 48), (70, 33), (20, 64)])
    return [
        replace(record, image=record.image.from_source(record.image.open().resize(size)))
        for record, size in zip(records, sizes, strict=False)
    ]


def compute_relative_error(actual, expected):
    """Return the norm of `actual - expected` divided by the norm of `expected`."""
    return ((actual.cpu() - expected.cpu()).norm() / expected.cpu().norm()).item()
