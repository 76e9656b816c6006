"""Each decoder matches a direct statement of its formula, without batching or a KV cache."""

import math
from contextlib import ExitStack
from functools import cache, partial

import pytest
import torch
from torch.nn.functional import kl_div
from transformers import AttentionInterface, AttentionMaskInterface, AutoConfig, AutoModelForImageTextToText

from acd import evaluate
from acd.config.evaluation import GenerationSettings
from acd.generation.base import Decoder
from acd.generation.local import generate
from acd.generation.registry import DECODERS, parse_decoder, register_decoder
from acd.generation.strategy import DecodingStrategy
from acd.models.vlm import VLM
from acd.reports.discovery import find_answers
from acd.tiny import create_tiny_records, tiny_model
from acd.utils.errors import InputError
from acd.utils.json_files import read_json

from helpers import compute_noised_pixels
from reference import ReferenceModel, vary_image_sizes

SEED = 3
MAX_NEW_TOKENS = 4
LAYER_COUNT = 8
INSTRUCTION = "You are confused."
MODEL_TYPES = ["idefics3", "llava", "qwen3_vl", "instructblip", "instructblip_t5", "gemma3", "qwen3_5"]


@pytest.fixture(scope="module")
def get_deep_model(tmp_path_factory):
    """Returns the directory of a tiny model with `LAYER_COUNT` layers, and random normalization weights."""

    @cache
    def create_model(model_type):
        directory = tiny_model(tmp_path_factory.mktemp(model_type), kind=model_type)
        config = AutoConfig.from_pretrained(directory)
        text_config = config.text_config
        if text_config.model_type == "t5":
            text_config.initializer_factor = 3.0  # at the default scale, it repeats its start token
        else:
            if getattr(text_config, "layer_types", None):
                text_config.layer_types = (text_config.layer_types * LAYER_COUNT)[:LAYER_COUNT]
            text_config.num_hidden_layers = LAYER_COUNT
            text_config.initializer_range = 0.2
        torch.manual_seed(0)
        model = AutoModelForImageTextToText.from_config(config)
        for name, parameter in model.named_parameters():
            if name.endswith("norm.weight") or "qformer" in name or not parameter.any():
                parameter.data += 0.3 * torch.randn_like(parameter)
        # An uncached forward pass rejects a generated image token.
        model.get_output_embeddings().weight.data[config.image_token_id] = 0
        model.save_pretrained(directory)
        return directory

    return create_model


@pytest.fixture(scope="module")
def requests():
    first, second = (record.image for record in vary_image_sizes(create_tiny_records(2)))
    return [(first, "Why?"), (first, "Is there a dog?"), (second, "Why?")]


def generate_texts(vlm, requests, decoding, logits_processor=None, batch_size=3):
    strategy = DecodingStrategy(GenerationSettings(decoding=decoding), SEED, logits_processor)
    return [response.text for response in generate(vlm, requests, MAX_NEW_TOKENS, batch_size, strategy=strategy)]


def run_model(reference, prompt_inputs, token_ids):
    """Return the logits and each layer's hidden state at the last of the prompt's tokens and `token_ids`."""
    inputs = dict(prompt_inputs)
    model = reference.model
    if reference.kind == "instructblip" and "pixel_values" not in inputs:
        model, inputs = model.language_model, {"input_ids": inputs["input_ids"]}
    if reference.is_t5:
        return model(**inputs, decoder_input_ids=torch.tensor([[0, *token_ids]])).logits[0, -1], None
    new_ids = torch.tensor([token_ids], dtype=torch.long)
    extensions = {
        "input_ids": new_ids,
        "attention_mask": torch.ones_like(new_ids),
        "token_type_ids": torch.zeros_like(new_ids),
        "mm_token_type_ids": torch.zeros_like(new_ids),
    }
    for name in extensions.keys() & inputs.keys():
        inputs[name] = torch.cat([inputs[name], extensions[name]], dim=1)
    output = model(**inputs, use_cache=False, output_hidden_states=True)
    hidden_states = output.get("language_model_outputs", output).hidden_states
    return output.logits[0, -1], [states[0, -1] for states in hidden_states]


class ReferenceDecoders:
    """The scores of each decoder for the token after `question` about `image` and the generated `token_ids`."""

    def __init__(self, reference, image, question, token_ids):
        self.reference, self.image, self.question, self.token_ids = reference, image, question, token_ids
        self.turns = [("user", question)]
        self.inputs = dict(reference.build_inputs(self.turns, image))
        self.logits, self.hidden_states = run_model(reference, self.inputs, token_ids)
        self.head = reference.model.get_output_embeddings()

    def compute_logits(self, inputs):
        return run_model(self.reference, inputs, self.token_ids)[0]

    def compute_text_logits(self):
        return self.compute_logits(self.reference.build_inputs(self.turns, None))

    def apply_cutoff(self, scores):
        probs = self.logits.softmax(0)
        return scores.masked_fill(probs < 0.1 * probs.max(), -math.inf)

    def compute_vcd_scores(self):
        pixels = compute_noised_pixels(self.reference, self.image, self.turns, seed=SEED)
        return self.apply_cutoff(2 * self.logits - self.compute_logits(self.inputs | {"pixel_values": pixels}))

    def compute_icd_scores(self):
        reference = self.reference
        if reference.kind == "instructblip":
            disturbed = reference.build_inputs([("user", INSTRUCTION)], self.image)
            inputs = self.inputs | {name: value for name, value in disturbed.items() if "qformer" in name}
        else:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr("reference.VICUNA_SYSTEM_PROMPT", INSTRUCTION)
                patch.setattr("reference.render_chat_template", render_with_system_prompt)
                inputs = reference.build_inputs(self.turns, self.image)
        return self.apply_cutoff(2 * self.logits - self.compute_logits(inputs))

    def compute_m3id_scores(self):
        gamma = math.exp(-0.02 * len(self.token_ids))
        return self.apply_cutoff(self.logits + (self.logits - self.compute_text_logits()) * (1 - gamma) / gamma)

    def compute_pai_scores(self):
        input_ids = self.inputs["input_ids"][0]
        (image_indices,) = torch.where(input_ids == self.reference.model.config.image_token_id)
        AttentionInterface.register("pai_reference", partial(compute_pai_attention, len(input_ids), image_indices))
        AttentionMaskInterface.register("pai_reference", AttentionMaskInterface()["eager"])
        config = self.reference.model.get_decoder().config
        with ExitStack() as stack:
            stack.callback(setattr, config, "_attn_implementation", config._attn_implementation)
            config._attn_implementation = "pai_reference"
            self.logits = self.compute_logits(self.inputs)
        text_log_probs = self.compute_text_logits().log_softmax(0)
        return self.apply_cutoff(1.1 * (self.logits.log_softmax(0) - text_log_probs) + text_log_probs)

    def compute_dola_scores(self):
        log_probs = self.logits.log_softmax(0)

        def compute_divergence(exit_log_probs):
            mean = (log_probs.exp() + exit_log_probs.exp()) / 2
            return kl_div(log_probs, mean, reduction="sum") + kl_div(exit_log_probs, mean, reduction="sum")

        candidates = [self.head(self.hidden_states[index]).log_softmax(0) for index in (0, 2, 4, 6)]
        return self.apply_cutoff(log_probs - max(candidates, key=compute_divergence))

    def compute_deco_scores(self):
        probs, token_ids = self.logits.softmax(0).topk(20)
        candidates = token_ids[: torch.searchsorted(probs.cumsum(0), 0.9) + 1]
        norm = self.reference.model.get_decoder().norm
        exits = [self.head(norm(self.hidden_states[index])) for index in (5, 6)]  # 20 to 28 of 32 layers
        confidence, exit_logits = max((logits.softmax(0)[candidates].max().item(), logits) for logits in exits)
        scores = torch.full_like(self.logits, -math.inf)
        scores[candidates] = (self.logits + 0.6 * confidence * exit_logits)[candidates]
        return scores


def render_with_system_prompt(processor, turns, image):
    messages = [
        {"role": "system", "content": [{"type": "text", "text": INSTRUCTION}]},
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": turns[0][1]}]},
    ]
    return processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)


def compute_pai_attention(prompt_length, image_indices, module, query, key, value, mask, scaling, **_):
    """Eager attention. Each query from the prompt's last token onwards was once the last one, and is modified."""
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for states in (key, value))
    scores = query @ key.mT * scaling
    if module.layer_idx >= 1:
        scores[:, :, prompt_length - 1 :, image_indices] += 0.2 * scores[:, :, prompt_length - 1 :, image_indices].abs()
    return ((scores + mask).softmax(-1) @ value).transpose(1, 2), None


def has_same_distributions(actual_steps, expected_steps):
    """Return whether the scores of two responses agree, apart from one token that rounding moves across a cutoff."""
    if len(actual_steps) != len(expected_steps):
        return False
    scores = torch.stack([torch.stack(actual_steps), torch.stack(expected_steps)])
    is_ambiguous = scores[0].isinf() != scores[1].isinf()
    actual_probs, expected_probs = scores.masked_fill(is_ambiguous, -math.inf).softmax(-1)
    return is_ambiguous.sum() <= 1 and torch.allclose(actual_probs, expected_probs, atol=2e-4)


DECODINGS = {
    "vcd": "vcd",
    "icd": f"icd:instruction={INSTRUCTION}",
    "m3id": "m3id",
    "pai": "pai:start_layer=1",
    "dola": "dola:start_layer=0,end_layer=8",
    "deco": "deco",
}
CASES = [
    (model_type, name)
    for model_type in MODEL_TYPES
    for name in DECODINGS
    if model_type != "instructblip_t5" or name in ("vcd", "icd", "m3id")
]


@pytest.mark.parametrize(("model_type", "name"), CASES)
def test_scores_match_formula(get_deep_model, requests, model_type, name):
    directory = get_deep_model(model_type)
    vlm, reference = VLM(directory), ReferenceModel(directory)
    calls = []

    class ScoreRecorder:
        """Appends the scores of one request's steps to `calls`."""

        steps = None

        def __call__(self, input_ids, scores):
            if self.steps is None:
                self.steps = []
                calls.append(self.steps)
            self.steps.append(scores[0])
            return scores

    texts = generate_texts(vlm, requests, DECODINGS[name], ScoreRecorder())

    assert len(calls) == len(requests)
    for (image, question), text in zip(requests, texts, strict=True):
        expected, token_ids = [], []
        while len(token_ids) < MAX_NEW_TOKENS and reference.tokenizer.eos_token_id not in token_ids:
            decoders = ReferenceDecoders(reference, image, question, token_ids)
            expected.append(getattr(decoders, f"compute_{name}_scores")())
            token_ids.append(int(expected[-1].argmax()))
        assert text == reference.tokenizer.decode(token_ids, skip_special_tokens=True).strip()
        assert any(has_same_distributions(steps, expected) for steps in calls)


@pytest.mark.parametrize("model_type", ["idefics3", "gemma3"])
def test_neutral_settings_reduce_to_greedy_decoding(get_deep_model, requests, model_type):
    vlm = VLM(get_deep_model(model_type))
    expected = generate_texts(vlm, requests, None)
    neutral = ["vcd:alpha=0", "icd:alpha=0", "m3id:rate=0", "pai:alpha=0,gamma=1", "dola:beta=1", "deco:alpha=0"]
    for decoding in neutral:
        assert generate_texts(vlm, requests, decoding) == expected, decoding
    for decoding in ["vcd:alpha=9", "icd:alpha=9", "m3id:rate=1", "pai:alpha=2,gamma=1", "dola", "deco:alpha=99"]:
        assert generate_texts(vlm, requests, decoding) != expected, decoding


@pytest.mark.parametrize(
    ("layer_count", "expected"),
    [
        (32, [range(2, 32), range(0, 16, 2), range(20, 29)]),
        (28, [range(2, 28), range(0, 14, 2), range(18, 25)]),
        (2, [range(2), range(1), range(1, 2)]),
    ],
)
def test_default_layers_scale_with_depth(get_tiny_model, layer_count, expected):
    vlm = VLM(get_tiny_model("llava"))
    vlm.family.config.text_config.num_hidden_layers = layer_count
    pai, dola, deco = (parse_decoder(name)[0] for name in ("pai", "dola", "deco"))
    assert [pai.get_attention_layers(vlm), dola.get_exit_layers(vlm), deco.get_exit_layers(vlm)] == expected

    vlm.family.config.tie_word_embeddings = True
    assert dola.get_exit_layers(vlm) == (expected[1][1:] or expected[1])


@pytest.mark.parametrize(
    ("model_type", "decoding", "message"),
    [
        ("idefics3", "opera", "unknown decoder 'opera'; choose from greedy, vcd"),
        ("idefics3", "vcd:alpha=-1", "decoding='vcd:alpha=-1': alpha='-1'"),
        ("idefics3", "vcd:0.5", "expected distinct options of the form NAME=VALUE, got '0.5'"),
        ("idefics3", "deco:end_layer=3", "<= 2, got start_layer=1 and end_layer=3"),
        *(("instructblip_t5", name, "requires a decoder-only language model") for name in ("pai", "dola", "deco")),
    ],
)
def test_invalid_decoding_is_refused(get_tiny_model, requests, model_type, decoding, message):
    with pytest.raises(InputError, match=message):
        generate_texts(VLM(get_tiny_model(model_type)), requests, decoding)


def test_registered_decoder_is_used_and_not_cached(model_directory, requests, request):
    vlm = VLM(model_directory)
    request.addfinalizer(lambda: DECODERS.pop("constant"))
    for letter in "ab":
        DECODERS.pop("constant", None)

        @register_decoder("constant")
        class ConstantDecoder(Decoder):
            class Options(Decoder.Options):
                bonus: float = 0

            token_id = vlm.chat_encoder.tokenizer.convert_tokens_to_ids(letter)

            def compute_scores(self, vlm, step):
                step.logits[:, self.token_id] += self.options.bonus
                return step.logits

        assert set(generate_texts(vlm, requests, "constant:bonus=1000")) == {letter * MAX_NEW_TOKENS}


def test_vcd_evaluation_has_separate_run_and_model_name(model_directory, demo_settings, tmp_path):
    settings = {"data": demo_settings["pope"], "images": demo_settings["images"], "limit": 1, "max_new_tokens": 2}
    greedy_directory = tmp_path / "runs/greedy"
    evaluate("pope", model_directory, out=greedy_directory, vcd=False, **settings)
    evaluate("pope", model_directory, out=tmp_path / "runs/vcd", vcd=True, **settings)

    assert "vcd" not in read_json(greedy_directory / "run.json")["deciding"]
    model_names = [answers.model for answers in find_answers([(None, tmp_path / "runs")])]
    assert model_names == [model_directory.name, f"{model_directory.name} with VCD"]
    with pytest.raises(InputError, match="vcd was None, now True"):
        evaluate("pope", model_directory, out=greedy_directory, vcd=True, **settings)
    evaluate("pope", model_directory, out=tmp_path / "runs/vcd", decoding="vcd:alpha=1", **settings)  # the same run
