"""Validation of model weights and adapters."""

import shutil

import pytest
import torch
from huggingface_hub.utils import httpx
from safetensors.torch import load_file, save_file

from acd.models.vlm import VLM
from acd.tiny import tiny_model
from acd.utils.errors import InputError
from acd.utils.json_files import read_json
from acd.utils.writing import write_json


@pytest.fixture
def base_directory(model_directory, tmp_path):
    """A copy of the tiny model that also has its weights in pytorch_model.bin and adapter_model.bin."""
    directory = shutil.copytree(model_directory, tmp_path / "base")
    tensors = load_file(directory / "model.safetensors")
    for file_name in ("pytorch_model.bin", "adapter_model.bin"):
        torch.save(tensors, directory / file_name)
    return directory


def test_loading_rejects_remote_code(tmp_path):
    config = {"model_type": "qwen", "auto_map": {"AutoConfig": "configuration.QWenConfig"}}
    write_json(tiny_model(tmp_path) / "config.json", config)
    with pytest.raises(InputError, match="cannot be fine-tuned; evaluate it through an endpoint"):
        VLM(tmp_path)


def test_loading_rejects_stacked_adapters(run_training, model_directory):
    first_run, _ = run_training("first")
    second_run, _ = run_training("second")
    with pytest.raises(InputError, match="adapters can be stacked only"):
        VLM(f"{model_directory}+{first_run}+{second_run}")


def test_loading_rejects_changed_base_weights(run_training, tmp_path):
    run_directory, _ = run_training(model=tiny_model(tmp_path / "base", seed=0), save_steps=1)
    tiny_model(tmp_path / "base", seed=1)
    for directory in (run_directory, run_directory / "checkpoints/step-1"):
        with pytest.raises(InputError, match="trained on other base weights"):
            VLM(directory)


def test_loading_rejects_incomplete_or_truncated_weights(run_training, tmp_path):
    run_directory, _ = run_training(model=tiny_model(tmp_path / "base"))
    for path, message in [
        (run_directory / "adapter_model.safetensors", "adapter weights are missing"),
        (tmp_path / "base/model.safetensors", "model weights are missing"),
    ]:
        save_file({name: tensor.clone() for name, tensor in load_file(path).items() if "layers.1" not in name}, path)
        with pytest.raises(InputError, match=message):
            _ = VLM(path.parent).model
        path.write_bytes(path.read_bytes()[:-10])
        with pytest.raises(InputError, match="missing or corrupt"):
            VLM(path.parent)


@pytest.mark.parametrize("has_other_safetensors", [False, True])
def test_loading_rejects_pickled_model(base_directory, has_other_safetensors):
    weights_path = base_directory / "model.safetensors"
    if has_other_safetensors:
        weights_path.rename(base_directory / "other.safetensors")
    else:
        weights_path.unlink()
    with pytest.raises(InputError, match="expected config.json and model.safetensors"):
        VLM(base_directory)


def test_loading_rejects_pickle_in_shard_index(base_directory):
    weights_path = (base_directory / "model.safetensors").rename(base_directory / "other.safetensors")
    weight_map = dict.fromkeys(load_file(weights_path), "pytorch_model.bin")
    write_json(base_directory / "model.safetensors.index.json", {"metadata": {}, "weight_map": weight_map})
    with pytest.raises(InputError, match="must be in safetensors files, got 'pytorch_model.bin'"):
        VLM(base_directory)


def test_loading_rejects_pickle_in_config(base_directory):
    config_path = base_directory / "config.json"
    write_json(config_path, read_json(config_path) | {"transformers_weights": "adapter_model.bin"})
    with pytest.raises(InputError, match="must be in safetensors files, got 'adapter_model.bin'"):
        VLM(base_directory)


@pytest.mark.parametrize(
    ("peft_type", "source_name", "file_name", "message"),
    [
        ("LORA", "adapter_model.bin", "adapter_model.bin", "adapter_model.safetensors: the file is missing"),
        ("XLORA", "model.safetensors", "adapter_model.safetensors", "only LoRA adapters.*got peft_type='XLORA'"),
    ],
)
def test_loading_rejects_adapter_that_may_load_pickles(base_directory, peft_type, source_name, file_name, message):
    adapter_directory = base_directory.with_name("adapter")
    config = {"peft_type": peft_type, "base_model_name_or_path": str(base_directory)}
    write_json(adapter_directory / "adapter_config.json", config)
    shutil.copy(base_directory / source_name, adapter_directory / file_name)
    with pytest.raises(InputError, match=message):
        VLM(adapter_directory)


@pytest.mark.parametrize("key", ["quantization_config", "quantization"])
def test_loading_rejects_quantized_base(run_training, model_directory, base_directory, key):
    run_directory, _ = run_training(model=base_directory)
    config_path = base_directory / "config.json"
    write_json(config_path, read_json(config_path) | {key: {"quant_method": "awq", "bits": 4}})
    with pytest.raises(InputError, match=f"quantized weights .* are not supported .config.json has {key}.; use the"):
        VLM(base_directory)
    with pytest.raises(InputError, match=rf"quantized weights .* as BASE\+{run_directory}$"):
        VLM(run_directory)
    assert VLM(f"{model_directory}+{run_directory}").spec.weights.base == model_directory


def test_loading_rejects_unpacked_weights_declared_as_4_bit(base_directory):
    config_path = base_directory / "config.json"
    quantization = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    write_json(config_path, read_json(config_path) | {"quantization_config": quantization})
    with pytest.raises(InputError, match="declares 4-bit quantization, but the weights are not quantized"):
        _ = VLM(base_directory).model


def test_loading_ignores_appledouble_files(run_training, base_directory):
    run_directory, _ = run_training(model=base_directory)
    expected = VLM(run_directory)
    expected_digest = expected.spec.digest
    expected_weights = expected.model.state_dict()
    for path in [*base_directory.iterdir(), *run_directory.iterdir()]:
        path.with_name(f"._{path.name}").write_bytes(b"\x00\x05\x16\x07\xff")
    vlm = VLM(run_directory)
    assert vlm.spec.digest == expected_digest
    torch.testing.assert_close(vlm.model.state_dict(), expected_weights)


def test_loading_reports_interrupted_download(monkeypatch):
    def drop_connection(*arguments, **options):
        raise httpx.RemoteProtocolError("peer closed connection")

    monkeypatch.setattr("acd.models.loading.snapshot_download", drop_connection)
    with pytest.raises(InputError, match=r"^downloading example/model failed \(peer closed connection\); run again"):
        VLM("example/model")
