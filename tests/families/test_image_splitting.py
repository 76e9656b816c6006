"""Training and evaluation of SmolVLM with tiles."""

import pytest
import torch
from PIL import Image
from transformers import AutoProcessor

from acd.config.evaluation import EvalConfig
from acd.config.training import ACDConfig
from acd.datasets.images import LazyImage
from acd.datasets.records import Record
from acd.evaluation import evaluate
from acd.models.spec import ModelSpec
from acd.models.vlm import VLM
from acd.runs import get_identity_fields
from acd.tiny import create_tiny_records, tiny_model
from acd.trainer.acd_trainer import ACDTrainer
from acd.trainer.merging import merge
from acd.utils.errors import InputError
from acd.utils.json_files import read_json
from acd.utils.writing import write_json

from reference import ReferenceModel


def create_model(directory, kind, longest_edge):
    """Save a tiny model whose processor resizes images to `longest_edge`, and splits them into 32-pixel tiles."""
    path = tiny_model(directory, kind=kind) / "processor_config.json"
    config = read_json(path)
    config["image_processor"]["size"] = {"longest_edge": longest_edge}
    write_json(path, config)
    return directory


@pytest.mark.parametrize("kind", ["idefics3", "smolvlm"])
def test_tiled_logits_match_transformers(kind, records, tmp_path):
    directory = create_model(tmp_path / "model", kind, longest_edge=96)
    wide_image = LazyImage.from_source(records[1].image.open().resize((90, 50), Image.Resampling.BICUBIC))
    batch = [records[0], Record(records[1].turns, wide_image, "wide image")]
    vlm = VLM(directory, "float32", image_splitting=True)
    examples = [vlm.chat_encoder.encode(record.turns, record.image) for record in batch]
    features = vlm.get_image_features([record.image for record in batch])
    assert [len(views) for views in features] == [3 * 3 + 1, 2 * 3 + 1]

    reference = ReferenceModel(directory, image_splitting=True)
    expected_logits = torch.cat([reference.forward(record)[0] for record in batch])
    hidden_states, _ = vlm.compute_label_hidden_states(examples, features)
    torch.testing.assert_close(vlm.head(hidden_states).cpu(), expected_logits, atol=1e-4, rtol=1e-4)


def test_tiled_attack_matches_reference_gradient(run_training, get_tiny_model, records):
    model = get_tiny_model("smolvlm")
    run_directory, _ = run_training(model=model, limit=1, lr=0, eps=1e-4, image_splitting=True)
    _, gradient = ReferenceModel(model, image_splitting=True).compute_pixel_gradient(records[0])
    expected = 1e-4 * gradient.abs().sum().item()
    assert read_json(run_directory / "attack.json")["first_order_rise"] == pytest.approx(expected, rel=1e-3)


def test_run_and_merged_model_retain_image_splitting(run_training, get_tiny_model, tmp_path):
    run_directory, _ = run_training(model=get_tiny_model("smolvlm"), image_splitting=True)
    merge(run_directory, tmp_path / "merged")
    for directory in (run_directory, tmp_path / "merged"):
        assert AutoProcessor.from_pretrained(directory).image_processor.do_image_splitting
        tiled, single_view = ModelSpec.resolve(directory), ModelSpec.resolve(directory, image_splitting=False)
        assert tiled.get_metadata()["image_views"] == "tiles and the whole image"
        assert single_view.get_metadata()["image_views"] == 1
        assert tiled.feature_cache_key != single_view.feature_cache_key
    assert get_identity_fields(EvalConfig(image_splitting=False)) != get_identity_fields(EvalConfig())


def test_smolvlm2_run_without_the_setting_was_tiled(run_training, get_tiny_model):
    run_directory, _ = run_training(model=get_tiny_model("smolvlm"))
    assert ModelSpec.resolve(run_directory).get_metadata()["image_views"] == 1
    run = read_json(run_directory / "run.json")
    assert "image_splitting" not in run["deciding"]
    del run["settings"]["image_splitting"]
    write_json(run_directory / "run.json", run)
    assert ModelSpec.resolve(run_directory).family.image_splitting


@pytest.mark.parametrize("image_splitting", [False, True])
def test_other_families_reject_image_splitting(get_tiny_model, image_splitting):
    with pytest.raises(InputError, match="applies only to SmolVLM and Idefics3, got model_type='gemma3'"):
        VLM(get_tiny_model("gemma3"), image_splitting=image_splitting)


def test_default_max_length_grows_by_image_token_count(run_training, tmp_path):
    model = create_model(tmp_path / "model", "idefics3", longest_edge=23 * 32)
    with pytest.raises(InputError, match="max_length=2048 leaves no answer tokens"):
        run_training(model=model, limit=1, image_splitting=True, max_length=2048)
    trainer = ACDTrainer(model, ACDConfig(out=tmp_path / "run", image_splitting=True), create_tiny_records(1))
    example = trainer.examples[0]
    text_length = len(trainer.spec.family.chat_encoder.encode(create_tiny_records(1)[0].turns, None).ids)
    assert trainer.args.max_length == 2048 + len(example.ids) - text_length
    answer = trainer.spec.family.chat_encoder.tokenizer.decode(example.ids[example.is_label])
    assert answer == " A dog and a cat in the snow.<end_of_utterance>"


def test_evaluation_uses_and_records_image_splitting(get_tiny_model, demo_settings, tmp_path):
    settings = {"data": demo_settings["pope"], "images": demo_settings["images"], "limit": 1, "max_new_tokens": 2}
    evaluate("pope", get_tiny_model("smolvlm"), out=tmp_path, image_splitting=True, **settings)
    assert read_json(tmp_path / "run.json")["image_views"] == "tiles and the whole image"
    with pytest.raises(InputError, match="image_splitting was True, now None"):
        evaluate("pope", get_tiny_model("smolvlm"), out=tmp_path, **settings)
