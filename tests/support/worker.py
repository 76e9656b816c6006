"""Runs a list of acd commands under a distributed launcher, so that they share one slow process start.

The argument is a JSON list of [max_steps, command] pairs. Unless `max_steps` is null, the command is interrupted when
it starts a training step beyond that number. If the environment variable SHARD is set, the model is sharded with FSDP.
"""

import json
import os
import sys
from contextlib import nullcontext, suppress
from itertools import count
from unittest.mock import patch

from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
from torch.distributed.tensor import DTensor

from acd.cli import main
from acd.methods.dual_update import DualUpdate
from acd.utils.distributed import get_distributed_state

USE_FSDP = "SHARD" in os.environ


def create_fsdp_accelerator(**options):
    """Accelerate enables FSDP only on accelerators, although torch supports it on CPUs too."""
    accelerator = Accelerator(**options)
    get_distributed_state().distributed_type = DistributedType.FSDP
    accelerator.state.distributed_type = DistributedType.FSDP
    accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap"
    )
    return accelerator


def interrupt_after(max_steps):
    """Return a patch that interrupts training after `max_steps` steps, and checks the sharding at each step."""
    original_call = DualUpdate.__call__
    step_counter = count()

    def run_step(method, *arguments):
        is_sharded = any(isinstance(parameter, DTensor) for parameter in method.vlm.model.parameters())
        assert is_sharded == USE_FSDP
        if next(step_counter) == max_steps:
            raise InterruptedError
        return original_call(method, *arguments)

    return patch.object(DualUpdate, "__call__", run_step)


if USE_FSDP:
    patch("acd.trainer.accelerator.Accelerator", create_fsdp_accelerator).start()
for max_steps, command in json.loads(sys.argv[1]):
    exit_handler = nullcontext() if max_steps is None else suppress(SystemExit)
    with interrupt_after(max_steps), exit_handler:
        main(command)
