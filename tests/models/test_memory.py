"""Activation checkpointing and compilation apply together."""

from contextlib import nullcontext

import pytest
import torch

from acd.models.adapters import make_trainable
from acd.models.memory import compile_layers, enable_activation_checkpointing
from acd.models.vlm import VLM

from reference import compute_relative_error


def run_backward_pass(vlm, record, is_paired):
    """Return the adapter's gradients, and the number of bytes that autograd saved for the backward pass."""
    parameters = make_trainable(vlm, rank=4, alpha=8, seed=0)
    example = vlm.chat_encoder.encode(record.turns, record.image)
    (features,) = vlm.get_image_features([record.image])
    byte_counts = []

    def record_size(tensor):
        byte_counts.append(tensor.nbytes)
        return tensor

    examples = [example, example.append_answer_tokens([5, 6])] * 2  # unequal lengths are packed
    with vlm.enable_paired_batch() if is_paired else nullcontext():
        with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
            hidden_states, _ = vlm.compute_label_hidden_states(examples, [features] * 2 + [features * 1.01] * 2)
        gradients = torch.autograd.grad(hidden_states.sin().sum(), list(parameters.values()))
    return torch.cat([gradient.flatten() for gradient in gradients]), sum(byte_counts)


@pytest.mark.parametrize(("kind", "is_paired"), [("llava", True), ("qwen2_5_vl", False)])
def test_checkpointed_layers_compile(kind, is_paired, get_tiny_model, records, monkeypatch):
    monkeypatch.setattr("acd.models.memory._should_compile", lambda vlm: True)
    expected, uncheckpointed_bytes = run_backward_pass(VLM(get_tiny_model(kind), "bfloat16"), records[0], is_paired)

    vlm = VLM(get_tiny_model(kind), "bfloat16")
    graph_operations = []

    def record_graph(graph_module, inputs):
        graph_operations.append([node.target for node in graph_module.graph.nodes])
        return torch._dynamo.lookup_backend("aot_eager")(graph_module, inputs)

    enable_activation_checkpointing(vlm)
    compile_layers(vlm, record_graph)
    gradients, saved_bytes = run_backward_pass(vlm, records[0], is_paired)

    assert len(graph_operations) == 2  # one graph for the first layer, whose input is a leaf, and one for the others
    assert all(torch.ops.higher_order.tag_activation_checkpoint in operations for operations in graph_operations)
    assert saved_bytes < uncheckpointed_bytes / 2
    assert compute_relative_error(gradients, expected) < 1e-6
