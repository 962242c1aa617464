"""A few of the kit's checks, for kernels that must prove themselves on a user's device before they serve."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from threading import Lock, current_thread
from typing import Any

import torch

from ragged_ops.testing.suite import Check
from ragged_ops.testing.table import OPS

SIZES = {"model_dim": 320, "vocab_size": 1024, "head_dim": 128}
LAYOUT = {"strides": "contiguous", "layer_width": 320}
"""With these, a case gets the blocks of a real model, and more steps than a pipeline has stages."""
LEFT_OUT = ("long rows", "lora", "wide heads", "not causal")
"""These reach no further kernel."""

_LOCK, _THREAD, _LOG = Lock(), "ragged_ops first use", logging.getLogger("ragged_ops")


def first_use_faults(op: str, backend: str, config: Any) -> list[str]:
    """Why a backend failed on small inputs of this config's dtype and device. Each process finds that out once."""
    if current_thread().name.startswith(_THREAD) or op not in OPS:  # a check may select this backend
        return []
    form = "fused" if getattr(config, "model_dim", None) else "from logits" if hasattr(config, "model_dim") else ""
    with _LOCK:  # other threads wait for the verdict
        faults = _verdict(op, backend, config.dtype, config.device, form, False)
        return faults or _verdict(op, backend, config.dtype, config.device, form, config.batch_invariant)


@cache
def _verdict(op: str, backend: str, dtype: str, device: str, form: str, invariance: bool) -> list[str]:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"{op} checks its kernels at first use: run this call once before a CUDA graph captures it")
    _LOG.info(f"checking the {backend} backend of {op} on {device}")
    # A new thread has none of the caller's modes and tracers. It runs its own backward: the caller may be autograd's.
    with ThreadPoolExecutor(1, _THREAD, torch.autograd.set_multithreading_enabled, (False,)) as pool:
        for case in OPS[op].cases:
            is_wanted = case.name.startswith(form) and case.settings.get("dtype") == dtype and not case.sharded
            if not is_wanted or case.invariance != invariance or any(each in case.name for each in LEFT_OUT):
                continue
            settings = case.settings | LAYOUT | {name: size for name, size in SIZES.items() if case.settings.get(name)}
            result = pool.submit(Check(op, backend, replace(case, settings=settings), device).run).result()
            if result.status == "failed":
                fault = f"failed its check on {device} ({result.case}): {result.detail}"
                _LOG.warning(f"the {backend} backend of {op} will not run: it {fault}")
                return [fault]
    return []
