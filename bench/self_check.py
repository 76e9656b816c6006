"""Measure how well a model's own yes/no answers rank the COCO objects in its greedy captions, as an AUC.

Usage: python bench/self_check.py DATA [--vocabulary FILE] [--attack-limit N]

It takes the images of DATA/coco/train that the first 160 records do not use.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from acd import LazyImage, Turn
from acd.attack import Attack
from acd.benchmark.chair import Chair
from acd.benchmark.mentions import ObjectVocabulary
from acd.config.experiments import DEFAULT_MODEL_ID
from acd.datasets.tokenization import TokenizedExample
from acd.generation.local import generate
from acd.generation.verification import compute_yes_log_odds
from acd.models.vlm import VLM
from acd.text.objects import find_object_mentions, format_presence_question
from acd.utils.hashing import hash_values
from acd.utils.json_files import read_json

ATTACK_EPS = 1e-3
RESAMPLE_COUNT = 1000


class Mention(NamedTuple):
    """The first mention of a COCO object in a caption. `name` is the noun or compound that acd-plus extracts."""

    image_index: int
    name: str
    is_present: bool


class AttackedImage(LazyImage):
    """The image of `example` after one FGSM step against its answers."""

    def __init__(self, attack: Attack, example: TokenizedExample) -> None:
        assert example.image
        super().__init__(example.image.name, example.image.read_bytes)
        self.digest = hash_values(attack.get_cache_key(example), ATTACK_EPS)
        self.attack = attack
        self.example = example

    def transform_pixels(self, pixels: Tensor) -> Tensor:
        return self.attack.perturb_pixels(self.example, pixels, ATTACK_EPS)


def find_mentions(image_index: int, caption: str, objects: list[str], vocabulary: ObjectVocabulary) -> list[Mention]:
    extracted = find_object_mentions(caption)
    mentions: dict[str, Mention] = {}
    for object_name, start, end in vocabulary.find_mention_spans(caption):
        names = (mention.name for mention in extracted if mention.start < end and start < mention.end)
        mentions.setdefault(object_name, Mention(image_index, next(names, object_name), object_name in objects))
    return list(mentions.values())


def attack_images(vlm: VLM, images: list[LazyImage], mentions: list[Mention]) -> dict[int, LazyImage]:
    """Return each image of `mentions` by index, attacked against a yes to all of its questions."""
    turns_by_index: dict[int, list[Turn]] = {}
    for index, name, _ in mentions:
        turns = turns_by_index.setdefault(index, [])
        turns += [Turn("user", format_presence_question(name)), Turn("assistant", "Yes")]
    examples = {index: vlm.chat_encoder.encode(turns, images[index]) for index, turns in turns_by_index.items()}
    attack = Attack(vlm)
    attack.compute_signs(list(examples.values()))
    return {index: AttackedImage(attack, example) for index, example in examples.items()}


def compute_auc(scores: Tensor, mentions: list[Mention]) -> NDArray[np.float64]:
    """Return the AUC of `scores` on all images, followed by that on each bootstrap resample of the images."""
    image_indices = np.array([mention.image_index for mention in mentions])
    is_present = np.array([mention.is_present for mention in mentions])
    image_count = image_indices.max() + 1
    resamples = np.random.default_rng(0).multinomial(image_count, [1 / image_count] * image_count, RESAMPLE_COUNT)
    weights = np.vstack([np.ones(image_count), resamples])[:, image_indices]
    present, absent = weights[:, is_present], weights[:, ~is_present]
    is_ordered = scores.numpy()[is_present, None] > scores.numpy()[~is_present]
    return np.asarray((present @ is_ordered * absent).sum(1) / (present.sum(1) * absent.sum(1)))


def print_aucs(scores_by_title: dict[str, Tensor], mentions: list[Mention]) -> None:
    print(f"{len(mentions)} objects, {sum(not mention.is_present for mention in mentions)} absent")
    aucs = {title: compute_auc(scores, mentions) for title, scores in scores_by_title.items()}
    for title, values in aucs.items():
        low, high = np.percentile((values - next(iter(aucs.values())))[1:], [2.5, 97.5])
        print(f"  {title}: {values[0]:.2f}, minus the first: [{low:+.2f}, {high:+.2f}]", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL_ID)
    parser.add_argument("--vocabulary", type=Path)
    parser.add_argument("--attack-limit", type=int, default=0, help="the number of images to attack")
    arguments = parser.parse_args()

    directory = arguments.data / "coco"
    training_files = {f"train/{record['image']}" for record in read_json(directory / "instruct.json")[:160]}
    rows = read_json(directory / "objects.json").values()
    rows = [row for row in rows if row["file"].startswith("train/") and row["file"] not in training_files]
    images = [LazyImage.from_source(directory / row["file"]) for row in rows]
    vlm = VLM(arguments.model)
    vocabulary = ObjectVocabulary(arguments.vocabulary)
    captions = generate(vlm, [(image, Chair.prompt) for image in images], Chair.max_new_tokens)
    mentions = [
        mention
        for index, (caption, row) in enumerate(zip(captions, rows, strict=True))
        for mention in find_mentions(index, caption.text, row["chair_objects"], vocabulary)
    ]

    questions = {
        "acd-plus's question": [format_presence_question(name) for _, name, _ in mentions],
        "The same, with a compound's last word": [
            format_presence_question(name.split()[-1]) for _, name, _ in mentions
        ],
        "Is there a …?": [f"Is there a {name}?" for _, name, _ in mentions],
    }
    mention_images = [images[mention.image_index] for mention in mentions]
    scores = {
        title: compute_yes_log_odds(vlm, list(zip(mention_images, texts, strict=True)))
        for title, texts in questions.items()
    }
    print_aucs(scores, mentions)

    if subset := [mention for mention in mentions if mention.image_index < arguments.attack_limit]:
        attacked_images = attack_images(vlm, images, subset)
        requests = [(attacked_images[index], format_presence_question(name)) for index, name, _ in subset]
        clean_scores = scores["acd-plus's question"][: len(subset)]
        print_aucs({"Clean": clean_scores, "After FGSM": compute_yes_log_odds(vlm, requests)}, subset)


if __name__ == "__main__":
    main()
