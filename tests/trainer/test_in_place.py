"""Training and evaluating loaded models and 4-bit models."""

import copy

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForImageTextToText, AutoProcessor, BitsAndBytesConfig, TrainerCallback
from trl import SFTConfig, SFTTrainer

from acd import ACDConfig, ACDTrainer, Record, Turn, evaluate, merge
from acd.generation.local import compute_next_token_logits
from acd.methods.registry import METHODS
from acd.models.vlm import VLM
from acd.tiny import create_tiny_records
from acd.trainer.accelerator import isolate_accelerator_state
from acd.utils.errors import InputError
from acd.utils.json_files import read_json

load_model = AutoModelForImageTextToText.from_pretrained
DECODER_PATTERN = r".*text_model.*(q|v)_proj"


def create_trainer(model, out, settings=(), records=None, **options):
    args = ACDConfig(out=out, **{"eps": 1e-2, "lr": 1e-2, "batch_size": 2, "save_steps": 1} | dict(settings))
    return ACDTrainer(model, args, records or create_tiny_records(), **options)


def compute_logits(model):
    vlm = VLM(model)
    record = create_tiny_records()[0]
    return compute_next_token_logits(vlm, [vlm.chat_encoder.encode(record.turns[:1], record.image)])


def describe_model(model):
    modules = [(type(module), module.training) for module in model.modules()]
    tensors = {name: (value.dtype, value.requires_grad, value.tolist()) for name, value in model.named_parameters()}
    return modules, tensors, model.config.to_json_string(), model.generation_config.to_json_string()


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("idefics3", {}),
        ("idefics3", {"full": True}),
        ("idefics3", {"precision": "bfloat16", "gradient_checkpointing": True}),
        ("idefics3", {"image_splitting": True}),
        ("llava", {}),
        ("qwen2_vl", {"max_pixels": 1024}),
        ("instructblip", {}),
    ],
)
def test_loaded_model_trains_like_its_directory(get_tiny_model, tmp_path, kind, settings):
    expected_run = create_trainer(get_tiny_model(kind), tmp_path / "directory", settings).train()
    model = load_model(get_tiny_model(kind)).train()
    trainer = create_trainer(model, tmp_path / "loaded", settings)
    run = trainer.train()
    assert read_json(run / "log.jsonl") == read_json(expected_run / "log.jsonl")
    assert not (run / "base_model").exists()
    assert model.training
    torch.testing.assert_close(compute_logits(trainer.model), compute_logits(expected_run))
    torch.testing.assert_close(compute_logits(run), compute_logits(expected_run))


def test_bfloat16_model_keeps_its_weights_and_receives_exact_update(model_directory, tmp_path):
    model = load_model(model_directory, dtype=torch.bfloat16)
    model.save_pretrained(tmp_path / "base")
    processor = AutoProcessor.from_pretrained(model_directory)
    processor.save_pretrained(tmp_path / "base")
    model = load_model(tmp_path / "base")
    initial_weights = {weight: weight.clone() for weight in model.parameters()}
    trainer = create_trainer(model, tmp_path / "run", {"lr": 1e-4}, processing_class=processor)
    run = trainer.train()
    assert all(weight.dtype == torch.bfloat16 and weight.equal(value) for weight, value in initial_weights.items())
    torch.testing.assert_close(compute_logits(trainer.model), compute_logits(run))
    inputs = processor(text="<image> a", images=[create_tiny_records()[0].image.open()], return_tensors="pt")
    assert trainer.model(**inputs).logits.dtype == torch.bfloat16


def test_modified_base_is_saved_and_does_not_share_caches(model_directory, tmp_path):
    model = load_model(model_directory)
    first_run = create_trainer(copy.deepcopy(model), tmp_path / "first").train()
    model.model.vision_model.embeddings.patch_embedding.weight.data *= -1
    trainer = create_trainer(model, tmp_path / "second")
    run = trainer.train()
    expected_run = create_trainer(run / "base_model", tmp_path / "expected").train()
    assert read_json(run / "log.jsonl") == read_json(expected_run / "log.jsonl") != read_json(first_run / "log.jsonl")
    torch.testing.assert_close(compute_logits(run.rename(tmp_path / "moved")), compute_logits(trainer.model))


def test_peft_model_trains_its_marked_parameters(model_directory, tmp_path):
    model = get_peft_model(load_model(model_directory), LoraConfig(r=2, target_modules=DECODER_PATTERN))
    model.get_base_model().model.connector.requires_grad_()
    initial_weights = {name: weight.clone() for name, weight in model.named_parameters()}
    run = create_trainer(model, tmp_path / "run").train()
    changed_names = {name for name, weight in model.named_parameters() if not weight.equal(initial_weights[name])}
    assert changed_names == {name for name, weight in model.named_parameters() if weight.requires_grad}
    torch.testing.assert_close(compute_logits(run), compute_logits(model))
    with pytest.raises(InputError, match="is not a PeftModel"):
        create_trainer(model.get_base_model(), tmp_path / "other")


def test_interrupted_and_finished_runs_restore_loaded_model(model_directory, tmp_path):
    class Interrupt(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step == 1 and not vars(self):
                self.has_raised = True
                raise KeyboardInterrupt

    expected_logits = compute_logits(create_trainer(model_directory, tmp_path / "expected").train())
    trainer = create_trainer(load_model(model_directory), tmp_path / "run", callbacks=[Interrupt])
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    new_trainer = create_trainer(load_model(model_directory), tmp_path / "run")
    for current_trainer in (trainer, trainer, new_trainer):
        current_trainer.train()
        assert isinstance(current_trainer.model, PeftModel)
        assert current_trainer.state.global_step == 2
        torch.testing.assert_close(compute_logits(current_trainer.model), expected_logits)


def test_evaluate_leaves_loaded_model_unchanged(model_directory, demo_settings, tmp_path):
    run = create_trainer(model_directory, tmp_path / "run", {"lr": 0.1}).train()
    model = PeftModel.from_pretrained(load_model(model_directory), run, is_trainable=True).train()
    description = describe_model(model)

    def generate_captions(model, name):
        settings = {"images": demo_settings["images"], "vocabulary": demo_settings["vocabulary"], "max_new_tokens": 6}
        evaluate("chair", model, data=demo_settings["chair"], limit=3, out=tmp_path / name, **settings)
        return read_json(tmp_path / name / "answers.jsonl")

    captions = generate_captions(model, "loaded")
    assert describe_model(model) == description
    assert captions == generate_captions(run, "directory")
    with model.disable_adapter():
        assert generate_captions(model, "disabled") == generate_captions(model_directory, "base") != captions


@pytest.mark.parametrize("method", sorted(METHODS))
def test_qlora_trains_every_method(model_directory, tmp_path, method):
    records = [
        Record(record.turns[:2], record.image, rejected=(record.turns[0], Turn("assistant", "a green house")))
        for record in create_tiny_records()[:2]
    ]
    args = ACDConfig(out=tmp_path / "run", method=method, quantization="nf4", lr=1e-2)
    run = ACDTrainer(model_directory, args, records).train()
    assert VLM(run).spec.resolved_settings["quantization"] == "nf4"
    base_logits = compute_logits(VLM(run).spec.resolve(model_directory, quantization="nf4"))
    assert not torch.allclose(compute_logits(run), base_logits)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_qlora_contrast_equals_that_of_dequantized_weights(model_directory, tmp_path, precision):
    settings = {"eps": 1e-5, "lr": 0, "max_steps": 1}
    run = create_trainer(
        model_directory, tmp_path / "run", settings | {"quantization": "nf4", "precision": precision}
    ).train()
    merged = merge(run, tmp_path / "merged")
    torch.testing.assert_close(compute_logits(merged), compute_logits(run), atol=1e-4, rtol=1e-4)
    expected_run = create_trainer(merged, tmp_path / "expected", settings).train()
    assert read_json(run / "log.jsonl")["contrast"] == pytest.approx(
        read_json(expected_run / "log.jsonl")["contrast"], rel=0.1
    )


def test_quantized_model_trains_loaded_and_from_its_checkpoint(model_directory, tmp_path):
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype="bfloat16")
    model = load_model(model_directory, quantization_config=quantization)
    model.save_pretrained(tmp_path / "base")
    AutoProcessor.from_pretrained(model_directory).save_pretrained(tmp_path / "base")
    trainer = create_trainer(model, tmp_path / "run")
    run = trainer.train()
    assert not (run / "base_model").exists()
    torch.testing.assert_close(compute_logits(run), compute_logits(trainer.model))
    torch.testing.assert_close(
        compute_logits(create_trainer(tmp_path / "base", tmp_path / "other").train()), compute_logits(run)
    )


def test_model_from_sft_trainer_trains_and_keeps_its_gradients(get_tiny_model, tmp_path):
    directory = get_tiny_model("gemma3")
    with isolate_accelerator_state():
        sft_trainer = SFTTrainer(
            load_model(directory),
            SFTConfig(str(tmp_path / "sft"), max_steps=1, use_cpu=True, save_strategy="no"),
            train_dataset=Dataset.from_list([{"text": "A red sun."}]),
            processing_class=AutoProcessor.from_pretrained(directory),
            peft_config=LoraConfig(target_modules=r".*language_model.*(q|v)_proj"),
        )
        sft_trainer.train()
    initial_logits = compute_logits(sft_trainer.model)
    run = create_trainer(sft_trainer.model, tmp_path / "run").train()
    assert all(weight.grad is None for weight in sft_trainer.model.parameters())
    assert not torch.allclose(compute_logits(run), initial_logits, atol=1e-3)
    torch.testing.assert_close(compute_logits(run), compute_logits(sft_trainer.model))


def test_hook_changes_output_and_cache_key(model_directory):
    model = load_model(model_directory)
    plain_logits = compute_logits(model)
    plain_key = VLM(model).spec.cache_key
    model.lm_head.register_forward_hook(lambda module, inputs, output: -output)
    torch.testing.assert_close(compute_logits(model), -plain_logits)
    assert len({plain_key, VLM(model).spec.cache_key, VLM(model).spec.cache_key}) == 3


def test_run_resumes_with_another_random_adapter(model_directory, tmp_path):
    config = LoraConfig(target_modules=DECODER_PATTERN)
    first, second = (get_peft_model(load_model(model_directory), config) for _ in range(2))
    for model in (first, second):
        create_trainer(model, tmp_path / "run").train()
    torch.testing.assert_close(compute_logits(second), compute_logits(first))
