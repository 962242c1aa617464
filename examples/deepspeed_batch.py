"""A real `RaggedBatchWrapper` with no engine and no GPU, for trying the DeepSpeed integration."""

from types import SimpleNamespace
from unittest.mock import patch

import torch
from deepspeed.inference.v2.ragged import DSStateManagerConfig, ragged_wrapper


def wrapper_of(*sequences, padding=False):
    """Each sequence is its new token ids, and how many tokens came before them."""
    # Only the wrapper's pinned buffers need CUDA.
    buffers = SimpleNamespace(load=lambda: SimpleNamespace(allocate_fast_host_buffer=torch.zeros_like))
    cpu = SimpleNamespace(current_device=lambda: "cpu")
    with patch.multiple(ragged_wrapper, RaggedUtilsBuilder=lambda: buffers, get_accelerator=lambda: cpu):
        wrapper = ragged_wrapper.RaggedBatchWrapper(DSStateManagerConfig())
    for ids, seen in sequences:
        descriptor = SimpleNamespace(seen_tokens=seen, kv_blocks_ptr=0)
        wrapper.insert_sequence(descriptor, torch.tensor(ids, dtype=torch.int64))
    wrapper.finalize(padding)
    return wrapper
