"""The memory and the operations of the `paper` preset's language model, computed on meta tensors."""

from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch.utils.flop_counter import FlopCounterMode
from transformers import LlamaConfig, LlavaConfig, LlavaForConditionalGeneration

from acd.config.training import ACDConfig
from acd.experiments.paper import PAPER_HYPERPARAMETERS
from acd.experiments.throughput import count_flops
from acd.families.llava import LlavaFamily
from acd.generation.attention import select_attention_backend
from acd.models.memory import _ACTIVATION_BYTES, _estimate_parameter_bytes
from acd.precision import PrecisionState, cast_to_mixed_precision, enable_bfloat16_matmul

LAYER_COUNT = 32
CONFIG = ACDConfig(out="unused", **PAPER_HYPERPARAMETERS)


@pytest.fixture(scope="module")
def vlm():
    """LLaVA-1.5-7B's architecture in mixed precision, with the preset's adapter."""
    with torch.device("meta"):
        model = LlavaForConditionalGeneration(LlavaConfig(text_config=LlamaConfig(vocab_size=32064)))
        cast_to_mixed_precision(model, [model.model.multi_modal_projector])
        inject_adapter_in_model(LoraConfig(r=CONFIG.lora_rank, target_modules=r".*language_model.*_proj"), model)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    precision_state = PrecisionState()
    enable_bfloat16_matmul(model, [model.model.multi_modal_projector], precision_state)
    return SimpleNamespace(model=model, family=LlavaFamily, precision_state=precision_state)


def attend_without_scores(module, query, key, value, *_, **__):
    """Save what a fused kernel saves. On meta tensors, SDPA falls back to storing the attention scores."""
    return (query * key * value).transpose(1, 2), None


def run_paired_layer(vlm, length, monkeypatch):
    embeddings = torch.empty(2, length, 4096, device="meta", requires_grad=True)
    decoder = vlm.model.model.language_model
    monkeypatch.setattr(decoder.config, "num_hidden_layers", 1)
    with vlm.precision_state.enable_paired_batch(), select_attention_backend(decoder.config, attend_without_scores):
        return decoder(inputs_embeds=embeddings, use_cache=False).last_hidden_state


def test_longest_paired_record_fits_in_80_gb(vlm, monkeypatch):
    storages = {}

    def record_storage(tensor):
        storages[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
        run_paired_layer(vlm, CONFIG.max_length, monkeypatch)
    monkeypatch.undo()
    for parameter in vlm.model.parameters():
        storages.pop(parameter.untyped_storage()._cdata, None)
    saved_bytes = LAYER_COUNT * sum(storage.nbytes() for storage in storages.values())

    assert saved_bytes <= _ACTIVATION_BYTES * 2 * CONFIG.max_length * 4096 * LAYER_COUNT
    assert saved_bytes + _estimate_parameter_bytes(vlm.model) < 0.9 * 80e9


def test_count_flops_matches_counted_operations(vlm, monkeypatch):
    length = 1000
    with FlopCounterMode(display=False) as counter:
        run_paired_layer(vlm, length, monkeypatch).sum().backward()
    monkeypatch.undo()
    # A step is two paired passes' worth of tokens. The tower, the head and attention add a few percent.
    example = SimpleNamespace(ids=range(length), label_count=400)
    assert 1 < count_flops(vlm, [example]) / (2 * LAYER_COUNT * counter.get_total_flops()) < 1.08
