"""Sampling, logits processors and prompts, and how an evaluation records them."""

import pytest
import torch
from transformers import LogitsProcessorList, NoRepeatNGramLogitsProcessor, SuppressTokensLogitsProcessor

from acd import evaluate, score
from acd.config.evaluation import GenerationSettings
from acd.generation.local import generate
from acd.generation.strategy import DecodingStrategy
from acd.models.vlm import VLM
from acd.reports.discovery import find_answers
from acd.utils.errors import InputError
from acd.utils.json_files import read_json

from reference import ReferenceModel


@pytest.fixture
def requests(records):
    return [(record.image, question) for record in records[:2] for question in ("Why?", "Is there a dog?")]


@pytest.fixture
def pope_settings(demo_settings):
    return {"data": demo_settings["pope"], "images": demo_settings["images"], "limit": 1, "max_new_tokens": 2}


@pytest.mark.parametrize("model_type", ["idefics3", "instructblip_t5", "gemma3"])
def test_processors_match_transformers(get_tiny_model, requests, model_type):
    reference = ReferenceModel(get_tiny_model(model_type))
    actual_inputs, expected_inputs = [], []

    def build_processors(calls):
        def record_input_ids(input_ids, scores):
            calls.append(input_ids.tolist())
            return scores

        return LogitsProcessorList([NoRepeatNGramLogitsProcessor(2), record_input_ids])

    strategy = DecodingStrategy(GenerationSettings(repetition_penalty=1.5), 0, build_processors(actual_inputs))
    generate(VLM(get_tiny_model(model_type)), requests, 6, batch_size=3, strategy=strategy)

    for image, question in requests:
        reference.model.generate(
            **reference.build_inputs([("user", question)], image),
            max_new_tokens=6,
            repetition_penalty=1.5,
            logits_processor=build_processors(expected_inputs),
            eos_token_id=reference.tokenizer.eos_token_id,
        )
    assert sorted(actual_inputs) == sorted(expected_inputs)


def test_samples_depend_only_on_seed_and_request(model_directory, requests):
    vlm = VLM(model_directory)

    def sample_responses(requests, batch_size, seed=0, is_cacheable=False, **settings):
        strategy = DecodingStrategy(GenerationSettings(do_sample=True, **settings), seed)
        strategy.is_cacheable = is_cacheable
        return generate(vlm, requests, 6, batch_size, strategy=strategy)

    rng_state = torch.get_rng_state()
    greedy_responses = generate(vlm, requests, 6)
    expected = sample_responses(requests, 4, is_cacheable=True)
    assert len({*expected, *greedy_responses}) == len(requests) + len(set(greedy_responses))
    assert sample_responses(requests[::-1], 1) == expected[::-1]
    assert sample_responses(requests[1:2], 4) == expected[1:2]
    assert sample_responses(requests, 4, seed=1, is_cacheable=True) != expected
    for settings in ({"top_k": 1}, {"top_p": 1e-6}, {"temperature": 1e-6}):
        assert sample_responses(requests, 4, is_cacheable=True, **settings) == greedy_responses
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_settings_are_recorded_with_score(model_directory, pope_settings, tmp_path):
    settings = {"decoding": "m3id:rate=0.1", "prompt": "{question} Be brief.", "do_sample": True, "top_k": 5, "seed": 0}
    directory = tmp_path / "runs/sampled"
    result = evaluate("pope", model_directory, out=directory, **settings, **pope_settings)
    plain_result = evaluate("pope", model_directory, out=tmp_path / "runs/plain", **pope_settings)

    assert result.about == plain_result.about | settings
    assert settings.items() <= evaluate("pope", model_directory, **settings, **pope_settings).about.items()
    assert settings.items() <= read_json(directory / "run.json")["deciding"].items()
    assert read_json(directory / "scores.json")["about"] == result.about
    assert score("pope", directory) == result
    assert len({answers.model for answers in find_answers([(None, tmp_path / "runs")])}) == 2
    with pytest.raises(InputError, match="top_k was 5, now 6"):
        evaluate("pope", model_directory, out=directory, **settings | {"top_k": 6}, **pope_settings)


def test_logits_processor_never_gets_stale_responses(model_directory, pope_settings, tmp_path):
    tokenizer = VLM(model_directory).chat_encoder.tokenizer

    def evaluate_with_letter(letter, name):
        token_ids = set(range(len(tokenizer))) - {tokenizer.convert_tokens_to_ids(letter)}
        processor = SuppressTokensLogitsProcessor(token_ids)
        return evaluate("pope", model_directory, out=tmp_path / name, logits_processor=processor, **pope_settings)

    evaluate("pope", model_directory, out=tmp_path / "plain", **pope_settings)
    for letter in "ab":
        result = evaluate_with_letter(letter, letter)
        assert f'"{letter * 2}"' in (tmp_path / letter / "answers.jsonl").read_text()
        assert result.about["logits_processor"] == "SuppressTokensLogitsProcessor"
        assert score("pope", tmp_path / letter) == result
    for name in ("a", "plain"):
        with pytest.raises(InputError, match="contains another run .logits_processor"):
            evaluate_with_letter("b", name)
    with pytest.raises(InputError, match="contains another run .logits_processor"):
        evaluate("pope", model_directory, out=tmp_path / "a", **pope_settings)


def test_endpoint_receives_prompt_and_sampling_settings(chat_server, demo_settings, pope_settings):
    def get_request_texts():
        return {request["messages"][0]["content"][1]["text"] for request in chat_server.requests}

    chair_settings = pope_settings | {"data": demo_settings["chair"], "vocabulary": demo_settings["vocabulary"]}
    evaluate("chair", "served", chat_server.url, prompt="List {all} objects.", **chair_settings)
    assert get_request_texts() == {"List {all} objects."}

    chat_server.requests.clear()
    evaluate("pope", "served", chat_server.url, prompt="Q: {question}", do_sample=True, top_p=0.9, **pope_settings)
    assert all(text.startswith("Q: Is there a") for text in get_request_texts())
    assert {(request["temperature"], request["top_p"]) for request in chat_server.requests} == {(1, 0.9)}
    assert len({request["seed"] for request in chat_server.requests}) == len(chat_server.requests)


@pytest.mark.parametrize(
    "settings",
    [
        {"vcd": True},
        {"decoding": "dola"},
        {"top_k": 5, "do_sample": True},
        {"repetition_penalty": 1.2},
        {"logits_processor": NoRepeatNGramLogitsProcessor(2)},
        {"quantization": "nf4"},
        {"processing_class": object()},
    ],
)
def test_endpoint_refuses_unsupported_settings(chat_server, pope_settings, settings):
    with pytest.raises(InputError, match=f"^{next(iter(settings))}.* cannot be combined with endpoint"):
        evaluate("pope", "served", chat_server.url, **settings, **pope_settings)
    assert not chat_server.requests


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"temperature": 0.7}, "temperature=0.7 requires do_sample=True"),
        ({"do_sample": True, "top_p": 1.5}, "top_p=1.5"),
        ({"vcd": True, "decoding": "pai"}, "vcd=True cannot be combined with decoding='pai'"),
        ({"prompt": "Describe it."}, "must contain {question}, because the questions of pope differ"),
        ({"logits_processor": lambda _, scores: scores - torch.inf}, "logits_processor excludes every token"),
        ({"logits_processor": NoRepeatNGramLogitsProcessor}, "expected a logits processor instance"),
    ],
)
def test_invalid_settings_are_refused(model_directory, pope_settings, settings, message):
    with pytest.raises(InputError, match=message):
        evaluate("pope", model_directory, **settings, **pope_settings)
