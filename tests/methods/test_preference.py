"""The preference methods match their formulas, and preference pairs load from every supported layout."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from datasets import Dataset
from PIL import Image
from torch.nn.functional import cross_entropy, logsigmoid
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForImageTextToText
from trl import DPOConfig, DPOTrainer

from acd import ACDConfig
from acd.cli import main
from acd.datasets.images import LazyImage
from acd.datasets.records import Record, Turn, load_records
from acd.datasets.tokenization import count_common_prefix, encode_records
from acd.generation.noise import RawNoisedImage
from acd.methods.mdpo import CroppedImage
from acd.methods.preference import Povid, PreferenceMethod
from acd.models.vlm import VLM
from acd.utils.errors import InputError

from reference import ReferenceModel, compute_relative_error

REJECTED_ANSWERS = [
    "A dog and a bus in the snow.",
    "No",
    "There is a red bus on the street, and a cat with a kite.",
    "3",
]
BETA = 0.3
SPAN_WEIGHT = 3


@pytest.fixture
def pairs(records):
    return [
        replace(record, rejected=(record.turns[0], Turn("assistant", answer)))
        for record, answer in zip(records, REJECTED_ANSWERS, strict=True)
    ]


def compute_rlhf_v_scores(reference, pair):
    """Return the chosen and rejected scores of a `pair` whose answers differ in a single span."""
    log_probs = []
    token_ids = []
    for turns in (pair.turns, pair.rejected):
        logits, _, labels = reference.forward(Record(turns, pair.image))
        log_probs.append(-cross_entropy(logits, labels, reduction="none"))
        token_ids.append(labels.tolist())
    prefix_length = count_common_prefix(token_ids)
    suffix_length = count_common_prefix([reversed(ids) for ids in token_ids])
    if suffix_length < 3:  # a shorter match counts as part of the replaced span
        suffix_length = 0
    scores = []
    for answer_log_probs in log_probs:
        span_log_probs = answer_log_probs[prefix_length : len(answer_log_probs) - suffix_length]
        scores.append(answer_log_probs.sum() + (SPAN_WEIGHT - 1) * span_log_probs.sum())
    return torch.stack(scores)


def compute_povid_scores(reference, pair):
    """Return the scores of the chosen answer, the rejected answer and the predictions for the noised image."""
    chosen_logits, _, chosen_labels = reference.forward(pair)
    rejected_logits, _, rejected_labels = reference.forward(Record(pair.rejected, pair.image))
    noised_logits, _, _ = reference.forward(Record(pair.turns, RawNoisedImage(pair.image, seed=0)))
    noised_tokens = noised_logits.argmax(1)
    answers = [(chosen_logits, chosen_labels), (rejected_logits, rejected_labels), (chosen_logits, noised_tokens)]
    return torch.stack([-cross_entropy(logits, labels, reduction="sum") for logits, labels in answers])


def compute_log_probability(reference, turns, image):
    logits, _, labels = reference.forward(Record(turns, image))
    return -cross_entropy(logits, labels, reduction="sum")


def compute_dpo_scores(reference, pair):
    return torch.stack([compute_log_probability(reference, turns, pair.image) for turns in (pair.turns, pair.rejected)])


def compute_mdpo_scores(reference, pair):
    """Return DPO's scores, and that of the chosen answer given the crop."""
    crop = pair.image and CroppedImage(pair.image, seed=0)
    return torch.stack([*compute_dpo_scores(reference, pair), compute_log_probability(reference, pair.turns, crop)])


def compute_dpo_loss(log_ratios):
    return -logsigmoid(BETA * (log_ratios[:, :1] - log_ratios[:, 1:])).mean()


def compute_mdpo_loss(log_ratios):
    chosen, rejected, cropped = log_ratios.T
    response_loss = -logsigmoid(BETA * (chosen - rejected))
    image_loss = -logsigmoid(BETA * (chosen - cropped))
    anchor_loss = -logsigmoid(BETA * chosen)
    return (response_loss + image_loss + anchor_loss).mean()


def train_reference_dpo(reference, pairs, compute_scores, compute_loss, learning_rates):
    """Take one DPO step on all `pairs` at each of `learning_rates`, and return the losses."""
    parameters = [parameter for parameter in reference.model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, weight_decay=0)
    initial_scores = torch.stack([compute_scores(reference, pair) for pair in pairs]).detach()
    losses = []
    for learning_rate in learning_rates:
        optimizer.param_groups[0]["lr"] = learning_rate
        log_ratios = torch.stack([compute_scores(reference, pair) for pair in pairs]) - initial_scores
        loss = compute_loss(log_ratios)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("model_type", ["idefics3", "qwen2_vl", "gemma3"])
@pytest.mark.parametrize(
    ("settings", "compute_scores", "compute_loss"),
    [
        pytest.param(
            {"method": "rlhf-v", "span_weight": SPAN_WEIGHT}, compute_rlhf_v_scores, compute_dpo_loss, id="rlhf-v"
        ),
        pytest.param({"method": "povid"}, compute_povid_scores, compute_dpo_loss, id="povid"),
        pytest.param({"method": "dpo"}, compute_dpo_scores, compute_dpo_loss, id="dpo"),
        pytest.param({"method": "mdpo"}, compute_mdpo_scores, compute_mdpo_loss, id="mdpo"),
    ],
)
def test_preference_method_matches_reference(
    run_training, get_tiny_model, pairs, model_type, settings, compute_scores, compute_loss
):
    if settings["method"] in ("dpo", "mdpo"):
        pairs[1] = replace(pairs[1], image=None)
    model_directory = get_tiny_model(model_type)
    initial_directory, _ = run_training("initial", model_directory, lr=0)
    run_directory, log = run_training("run", model_directory, pairs, beta=BETA, lr=1e-3, epochs=2, **settings)

    reference = ReferenceModel(model_directory, initial_directory)
    initial_weights = reference.get_trainable_weights()
    expected_losses = train_reference_dpo(reference, pairs, compute_scores, compute_loss, learning_rates=[1e-3, 5e-4])

    assert [row["loss_dpo"] for row in log] == pytest.approx(expected_losses, rel=1e-3)
    actual_change = ReferenceModel(model_directory, run_directory).get_trainable_weights() - initial_weights
    expected_change = reference.get_trainable_weights() - initial_weights
    assert compute_relative_error(actual_change, expected_change) < 2e-2


def build_trl_batch(reference, pairs):
    """Return the batch of TRL's `DPOTrainer` for `pairs`: all chosen answers, followed by all rejected answers."""
    rows = []
    for turns, image in [(pair.turns, pair.image) for pair in pairs] + [(pair.rejected, pair.image) for pair in pairs]:
        row = {name: value[0] for name, value in reference.build_inputs(turns, image).items()}
        prompt_length = reference.build_inputs(turns[:1], image)["input_ids"].shape[1]
        rows.append(row | {"completion_mask": (torch.arange(len(row["input_ids"])) >= prompt_length).long()})
    return {name: pad_sequence([row[name] for row in rows], batch_first=True) for name in rows[0]}


def test_dpo_loss_equals_trl_loss(run_training, model_directory, pairs, tmp_path):
    first_step_directory, _ = run_training("one step", records=pairs, method="dpo", lr=1e-2)
    _, (_, row) = run_training("two steps", records=pairs, method="dpo", lr=1e-2, epochs=2)

    policy = ReferenceModel(model_directory, first_step_directory)
    trainer = DPOTrainer(
        policy.model.merge_and_unload(),
        ReferenceModel(model_directory).model,
        DPOConfig(tmp_path / "trl", use_cpu=True, bf16=False, gradient_checkpointing=False),
        train_dataset=Dataset.from_list([{"images": [], "prompt": "", "chosen": "", "rejected": ""}]),
        processing_class=policy.processor,
    )
    expected_loss = trainer.compute_loss(trainer.model, build_trl_batch(policy, pairs)).item()
    assert expected_loss < 0.6
    assert row["loss_dpo"] == pytest.approx(expected_loss, rel=1e-4)


def test_mdpo_without_extra_terms_equals_dpo(run_training, pairs):
    settings = {"records": pairs, "lr": 1e-3, "epochs": 3}
    _, dpo_log = run_training("dpo", method="dpo", **settings)
    _, mdpo_log = run_training("mdpo", method="mdpo", image_weight=0, anchor_weight=0, **settings)
    for dpo_row, mdpo_row in zip(dpo_log, mdpo_log, strict=True):
        assert {name: mdpo_row[name] for name in dpo_row} == pytest.approx(dpo_row, abs=1e-4)
    assert dpo_log[-1]["margin"] > 0.01


def test_mdpo_weights_scale_their_own_terms(run_training, pairs):
    _, log = run_training(records=pairs[:1], method="mdpo", image_weight=2, anchor_weight=0.5, lr=1e-2, epochs=2)
    arguments = torch.tensor([log[-1][name] for name in ("margin", "image_margin", "chosen_reward")])
    expected_loss = -logsigmoid(arguments) @ torch.tensor([1, 2, 0.5])
    assert log[-1]["loss_dpo"] == pytest.approx(expected_loss.item(), rel=1e-5)


def test_crop_covers_expected_range_of_areas_and_aspect_ratios(records):
    image = LazyImage.from_source(records[0].image.open().resize((64, 48)))
    left, top, right, bottom = np.array([CroppedImage(image, seed).sample_box() for seed in range(300)]).T
    area_fractions = (right - left) * (bottom - top) / (64 * 48)
    aspect_ratios = (right - left) / (bottom - top)

    assert (area_fractions.min(), area_fractions.max()) == pytest.approx((0.01, 0.2), abs=0.005)
    assert (aspect_ratios.min(), aspect_ratios.max()) == pytest.approx((3 / 4, 4 / 3), abs=0.02)
    assert (left.min(), top.min(), right.max(), bottom.max()) == pytest.approx((0, 0, 64, 48), abs=2)


def test_cropped_image_contains_only_its_box():
    columns, rows = np.meshgrid(np.arange(200), np.arange(100))
    image = Image.fromarray(np.dstack([columns, rows, rows]).astype(np.uint8))  # each pixel holds its coordinates
    crop = CroppedImage(LazyImage.from_source(image), seed=0)
    (left, right), (top, bottom), _ = crop.open().getextrema()
    assert (left, top, right, bottom) == pytest.approx(crop.sample_box(), abs=1.5)


@pytest.mark.parametrize("size", [(1, 1), (300, 1), (2, 300)])
def test_cropped_image_keeps_extreme_size(size):
    image = LazyImage.from_source(Image.new("RGB", size))
    assert {CroppedImage(image, seed).open().size for seed in range(20)} == {size}


@pytest.mark.parametrize("method", ["dpo", "mdpo"])
@pytest.mark.parametrize("settings", [{"precision": "bfloat16"}, {"quantization": "nf4"}], ids=["bfloat16", "nf4"])
def test_margin_increases_in_reduced_precision(run_training, pairs, method, settings):
    _, log = run_training(records=pairs, method=method, lr=3e-3, epochs=3, **settings)
    assert log[0]["margin"] == pytest.approx(0, abs=0.02)
    assert log[-1]["margin"] > 0.1


@pytest.mark.parametrize("method", ["dpo", "mdpo"])
def test_loaded_model_trains_like_its_directory(run_training, model_directory, pairs, method):
    settings = {"records": pairs, "method": method, "lr": 1e-3, "epochs": 2}
    _, expected_log = run_training("directory", **settings)
    _, log = run_training("loaded", AutoModelForImageTextToText.from_pretrained(model_directory), **settings)
    assert log == [pytest.approx(row, abs=1e-5) for row in expected_log]


def test_povid_score_of_noised_prediction_equals_chosen_score_if_labels_are_predicted(run_training, pairs):
    run_directory, _ = run_training(records=pairs[:1], method="plain", lr=1e-2, epochs=60)
    vlm = VLM(run_directory)
    pair = pairs[0]
    (example,) = encode_records(vlm.chat_encoder, [pair], 128)
    method = Povid(vlm, ACDConfig(out="unused", method="povid"))
    method.prepare([example])
    chosen_score, rejected_score, noised_score = method.reference_cache.get_required(method._get_cache_key(example))[
        "scores"
    ]
    assert noised_score == pytest.approx(chosen_score.item(), abs=1e-4)
    assert rejected_score < chosen_score


def test_povid_run_of_earlier_version_loads_as_model_and_does_not_resume(run_training, pairs, monkeypatch):
    def interrupt_second_step(method, batch):
        if list(method.args.out.glob("checkpoint*")):
            raise RuntimeError("interrupted")
        return PreferenceMethod.step(method, batch)

    settings = {"records": pairs, "method": "povid", "epochs": 3, "save_steps": 1}
    with monkeypatch.context() as patch:
        patch.setattr(Povid, "fixed", ())
        finished_directory, _ = run_training("finished", **settings)
        patch.setattr(Povid, "step", interrupt_second_step)
        with pytest.raises(RuntimeError, match="interrupted"):
            run_training("interrupted", **settings)

    with pytest.raises(InputError, match="set out to another directory"):
        run_training("interrupted", **settings)
    _, log = run_training("continued", finished_directory, pairs, method="povid")
    assert log[0]["loss_dpo"] == pytest.approx(math.log(2), abs=1e-3)


def test_povid_reference_cache_key_depends_on_version(model_directory, pairs, monkeypatch):
    vlm = VLM(model_directory)
    (example,) = encode_records(vlm.chat_encoder, pairs[:1], 128)
    method = Povid(vlm, ACDConfig(out="unused", method="povid"))
    current_key = method._get_cache_key(example)
    monkeypatch.setattr(Povid, "fixed", ())
    assert method._get_cache_key(example) != current_key


def test_load_records_reads_all_pair_layouts(records):
    image = records[0].image.open()
    prompt = [{"role": "user", "content": "Why?"}]
    chosen = [{"role": "assistant", "content": "Snow."}]
    rejected = [{"role": "assistant", "content": "Rain."}]
    flat_row = {"question": "Why?", "chosen": "Snow.", "rejected": "Rain."}
    rows = [
        flat_row,
        {"text": json.dumps(flat_row)},
        {"prompt": prompt, "chosen": chosen, "rejected": rejected},
        {"prompt": "Why?", "chosen": prompt + chosen, "rejected": prompt + rejected},
        {"conversations": prompt + chosen, "rejected_conversations": prompt + rejected},
    ]
    for row in rows:
        dataset = Dataset.from_list([row | {"image": image}])
        (pair,) = load_records(dataset, require_pairs=True)
        assert [turn.text for turn in pair.turns + pair.rejected] == ["Why?", "Snow.", "Why?", "Rain."]
        (record,) = load_records(dataset)
        assert record.turns == pair.turns
        assert record.rejected == ()


def test_preference_method_rejects_unpaired_records(run_training):
    with pytest.raises(InputError, match="record 1: the method requires preference pairs"):
        run_training(method="povid")


def test_train_command_rejects_file_without_pairs(llava_file, model_directory, tmp_path):
    options = [f"--model={model_directory}", f"--data={llava_file}", f"--images={tmp_path}", f"--out={tmp_path}/run"]
    with pytest.raises(SystemExit, match="record 1: no 'rejected_conversations' field"):
        main(["train", "--method=povid", *options])
