"""Batched generation with shared prefixes matches transformers' `generate`."""

from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from acd.config.evaluation import GenerationSettings
from acd.datasets.images import LazyImage
from acd.datasets.records import Turn
from acd.generation.attention import SlotCache
from acd.generation.local import compute_next_token_logits, generate
from acd.generation.strategy import DecodingStrategy
from acd.models.vlm import VLM
from acd.tiny import KINDS, create_tiny_records, tiny_model
from acd.utils.json_files import read_json
from acd.utils.writing import write_json

from reference import ReferenceModel, vary_image_sizes

QUESTIONS = ["Why?", "Is there a dog in the image?", "What is in the picture?", "Describe the image. " * 5 + "Go."]


def generate_texts(model_directory, requests):
    return [response.text for response in generate(VLM(model_directory), requests, max_new_tokens=8)]


def get_module_states(model):
    """Return every module attribute that `generate` changes temporarily."""
    states = []
    for path, module in model.named_modules():
        attention = getattr(getattr(module, "config", None), "_attn_implementation", None)
        states.append((path, module, type(module), id(getattr(module, "generation_config", None)), attention))
    return states


@pytest.mark.parametrize(
    ("model_type", "batch_size"), [("idefics3", 1), ("idefics3", 3), *((model_type, 32) for model_type in KINDS)]
)
def test_generate_matches_unbatched_reference(run_training, get_tiny_model, records, model_type, batch_size):
    model_directory = get_tiny_model(model_type)
    records = vary_image_sizes(records)
    # After 12 epochs, a subset of the responses ends before the token limit.
    run_directory, _ = run_training("run", model_directory, records, lr=1e-2, epochs=12)
    requests = [(record.image, question) for question in QUESTIONS for record in records]

    reference = ReferenceModel(model_directory, run_directory)
    expected = [reference.generate_response(image, question, 10) for image, question in requests]
    for merge_on_load in (False, True):
        vlm = VLM(run_directory, merge_on_load=merge_on_load)
        strategy = DecodingStrategy()
        strategy.is_cacheable = False  # both models have the same cache key
        responses = generate(vlm, requests, max_new_tokens=10, batch_size=batch_size, strategy=strategy)
        assert [response.text for response in responses] == expected
        assert {response.is_truncated for response in responses} == {True, False}


@pytest.mark.parametrize("decoding", [None, "pai:alpha=2"])
def test_merged_slots_give_same_responses(run_training, records, monkeypatch, decoding):
    """An accelerator attends to all slots with one new token in one padded call, which can span idle slots."""
    run_directory, _ = run_training(lr=1e-2, epochs=12)
    requests = [
        (record.image, question) for count, record in enumerate(records, 1) for question in QUESTIONS[: count % 3 + 1]
    ]
    strategy = DecodingStrategy(GenerationSettings(decoding=decoding, do_sample=True))
    strategy.is_cacheable = False
    expected = generate(VLM(run_directory), requests, 80, batch_size=1, strategy=strategy)
    monkeypatch.setattr("acd.generation.attention._should_merge_slots", lambda device: True)
    assert generate(VLM(run_directory), requests, 80, batch_size=5, strategy=strategy) == expected


def test_long_response_continues_after_short_ones_in_its_slot(model_directory, records, monkeypatch):
    monkeypatch.setattr("acd.generation.packed._MAX_FINISHED_TOKEN_COUNT", 0)
    requests = [(record.image, question) for record in records for question in QUESTIONS]
    limits = [2, 12, 5, 1] * len(records)

    responses = generate(VLM(model_directory), requests, limits, batch_size=7)

    reference = ReferenceModel(model_directory)
    expected = [reference.generate_response(*request, limit) for request, limit in zip(requests, limits, strict=True)]
    assert [response.text for response in responses] == expected


@pytest.mark.parametrize(("free_bytes", "expected_size"), [(0, 1), (1e12, 4)])
def test_default_batch_size_follows_free_memory(model_directory, records, monkeypatch, free_bytes, expected_size):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=free_bytes))
    vlm = VLM(model_directory)
    batch_sizes = []
    vlm.head.register_forward_pre_hook(lambda _, args: batch_sizes.append(len(args[0])))
    generate(vlm, [(record.image, "Why?") for record in records], max_new_tokens=2)
    assert max(batch_sizes) == expected_size


def test_cache_stays_within_budget_when_one_image_has_many_questions(model_directory, monkeypatch):
    images = [record.image for record in create_tiny_records(12)]
    requests = [(image, "Why?") for image in images[1:]] + [(images[0], "Why? " * count) for count in range(1, 7)]
    monkeypatch.setattr("acd.generation.scheduler.estimate_cache_tokens", lambda vlm: 1000)
    monkeypatch.setattr("acd.generation.local.get_stop_token_ids", lambda vlm: [])
    with patch.object(SlotCache, "store_tokens", autospec=True, side_effect=SlotCache.store_tokens) as store_tokens:
        generate(VLM(model_directory), requests, max_new_tokens=30)
    writes = [call.args[-1] for call in store_tokens.call_args_list]
    assert 500 < max(write.slot_count * write.length for write in writes) <= 1000


def test_weights_cast_once_give_same_responses(run_training, records):
    run_directory, _ = run_training(lr=1e-2)
    prompts = [VLM(run_directory).chat_encoder.encode([Turn("user", "Why?")], records[0].image)]
    expected, logits = (
        compute_next_token_logits(VLM(run_directory, "bfloat16", merge_on_load=flag), prompts) for flag in (False, True)
    )
    assert logits.equal(expected)


def test_finished_request_is_replaced_at_once(model_directory, records):
    vlm = VLM(model_directory)
    end_token_id = vlm.chat_encoder.end_token_id
    requests = [(record.image, "Why?") for record in records]
    prompt_length = len(vlm.chat_encoder.encode([Turn("user", "Why?")], records[0].image).ids)
    step_counts = iter([6, 2, 2, 2])

    class LengthProcessor:
        step_count = None

        def __call__(self, input_ids, scores):
            self.step_count = self.step_count or next(step_counts)
            is_last_step = input_ids.shape[1] + 1 == prompt_length + self.step_count
            scores[:, end_token_id] = 1e9 if is_last_step else -1e9
            return scores

    token_counts = []
    vlm.model.model.text_model.norm.register_forward_hook(lambda _, args, __: token_counts.append(args[0].shape[:2]))
    generate(vlm, requests, 10, batch_size=2, strategy=DecodingStrategy(logits_processor=LengthProcessor()))
    assert [shape for shape in token_counts if shape[1] < prompt_length - 1] == [(1, 2)] * 6


def test_generate_encodes_image_once_for_all_questions(model_directory, records, monkeypatch):
    monkeypatch.setenv("ACD_CACHE_GB", "0")
    vlm = VLM(model_directory)
    image_counts = []
    vlm.model.model.connector.register_forward_pre_hook(lambda _, args: image_counts.append(len(args[0])))
    requests = [(record.image, question) for question in QUESTIONS * 2 for record in records]
    generate(vlm, requests, max_new_tokens=2, batch_size=10)
    assert sum(image_counts) == len(records)


@pytest.mark.parametrize("model_type", ["idefics3", "instructblip", "gemma3"])
def test_generate_ignores_sampling_config(get_tiny_model, records, tmp_path, model_type):
    sampling_directory = tiny_model(tmp_path / "sampling", kind=model_type)
    config_path = sampling_directory / "generation_config.json"
    write_json(config_path, read_json(config_path) | {"do_sample": True, "temperature": 5.0, "repetition_penalty": 9.0})
    requests = [(records[0].image, question) for question in QUESTIONS]
    assert generate_texts(sampling_directory, requests) == generate_texts(get_tiny_model(model_type), requests)


def test_generate_caches_by_content_of_weights_and_image(records, tmp_path, monkeypatch):
    image_path = tmp_path / "image.png"
    texts = []
    for seed, record in [(0, records[0]), (1, records[0]), (1, records[1])]:
        model_directory = tiny_model(tmp_path / "model", seed)
        record.image.open().save(image_path)
        (text,) = generate_texts(model_directory, [(LazyImage.from_source(image_path), "Why?")])
        assert text == ReferenceModel(model_directory).generate_response(record.image, "Why?", 8)
        texts.append(text)
    assert len(set(texts)) == 3

    monkeypatch.delattr("acd.generation.local._decode_prompts")  # a cache miss now raises NameError
    assert generate_texts(model_directory, [(LazyImage.from_source(image_path), "Why?")]) == [texts[-1]]


@pytest.mark.parametrize("model_type", ["idefics3", "instructblip", "gemma3"])
def test_generate_restores_model(get_tiny_model, run_training, records, model_type):
    run_directory, _ = run_training(model=get_tiny_model(model_type), lr=1e-2)
    vlm = VLM(run_directory)
    expected_states = get_module_states(vlm.model)
    expected_weights = {name: tensor.clone() for name, tensor in vlm.model.state_dict().items()}

    generate(vlm, [(record.image, "What is this?") for record in records], max_new_tokens=3)

    assert get_module_states(vlm.model) == expected_states
    torch.testing.assert_close(vlm.model.state_dict(), expected_weights, rtol=0, atol=0)
