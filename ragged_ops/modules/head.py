"""What the ops over the vocabulary share: from a call's tensors to a checked recipe for its logits."""

from typing import ClassVar, TypeVar

import torch
from torch import Tensor

from ragged_ops.configs.head import HeadConfig
from ragged_ops.modules.arguments import RowLayout, Temperature
from ragged_ops.registry import ModuleBase
from ragged_ops.vocab.job import Job
from ragged_ops.vocab.logits import Logits, Rows
from ragged_ops.vocab.parallel import VocabShard, to_local

HeadConfigT = TypeVar("HeadConfigT", bound=HeadConfig)
Weights = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]
"""A head's weight, bias, gamma and beta."""

_NO_KERNELS = "a backend must implement this method, or list TunedHead before the op's base"
_ROUNDINGS = {"float32": None, "bfloat16": torch.bfloat16, "float16": torch.float16}


def _check_shape(name: str, tensor: Tensor | None, *shape: int) -> None:
    if tensor is not None and tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")


class HeadBase(ModuleBase[HeadConfigT]):
    """A backend implements the `compute_` method of its op, or inherits all three from `TunedHead`."""

    shardable: ClassVar[bool] = False

    def __init__(self, config: HeadConfigT, shard: VocabShard | None = None) -> None:
        super().__init__(config)
        self.shard = self._checked(shard)

    def compute_scores(self, job: Job) -> dict[str, Tensor]:
        """The fields of `TokenScores` that the job asks for, each `[rows, ...]`."""
        raise NotImplementedError(_NO_KERNELS)

    def compute_kl(self, job: Job) -> Tensor:
        """`[rows]` divergences."""
        raise NotImplementedError(_NO_KERNELS)

    def compute_logits(self, job: Job) -> Tensor:
        """`[rows, vocab]` logits, in float32 or wider."""
        raise NotImplementedError(_NO_KERNELS)

    def normalize(self, hidden: Rows, head: HeadConfig, gamma: Tensor | None, beta: Tensor | None) -> Tensor:
        """Gather rows of `[rows, model_dim]` hidden states and apply the head's norm, in float32 or wider."""
        dtype = torch.promote_types(hidden.table.dtype, torch.float32)
        x = hidden.read().to(dtype).contiguous()
        norm = torch.rms_norm if head.norm == "rms" else torch.layer_norm
        x = norm(x, x.shape[-1:], eps=head.eps)
        x = x if gamma is None else x * gamma.to(dtype)
        return x if beta is None else x + beta.to(dtype)

    def _checked(self, shard: VocabShard | None) -> VocabShard | None:
        if shard is not None and not isinstance(shard, VocabShard):
            raise TypeError(f"shard must come from VocabShard.from_local, not be a {type(shard).__name__}")
        if shard is not None and not self.shardable:
            raise ValueError(f"the {self.backend} backend cannot run on a shard of the vocabulary")
        if shard is not None and shard.vocab_size != self.config.vocab_size:
            raise ValueError(f"the shard is of a vocabulary of {shard.vocab_size}, not {self.config.vocab_size}")
        return shard

    def _logits(
        self,
        head: HeadConfig,
        layout: RowLayout,
        x: Tensor,
        weights: Weights,
        temperature: Temperature | None,
        mask: Rows | None,
        ignored: Tensor | None = None,
    ) -> tuple[Logits, VocabShard | None]:
        """The recipe, and the shard that it covers."""
        shard = self.shard
        if any(hasattr(tensor, "device_mesh") for tensor in (x, *weights) if tensor is not None):
            x, weights, shard = self._local_parts(head, x, weights)
        weight, bias, gamma, beta = weights
        columns = head.vocab_size if shard is None else shard.local_size
        if head.model_dim is None:
            self.check_inputs(logits=x)
            if weight is not None or bias is not None:
                raise ValueError("a weight or bias was given, but the config has no model_dim, so it expects logits")
            if x.shape[-1] != columns:
                raise ValueError(f"expected logits over {columns} tokens, not {x.shape[-1]}")
        else:
            self.check_inputs(hidden=x, weight=weight, bias=bias, gamma=gamma, beta=beta)
            if weight is None:
                raise ValueError("the config has a model_dim, so the head is fused in: pass its weight")
            if x.shape[-1] != head.model_dim:
                raise ValueError(f"expected hidden states of width {head.model_dim}, not {x.shape[-1]}")
            _check_shape("weight", weight, columns, head.model_dim)
            _check_shape("bias", bias, columns)
            _check_shape("gamma", gamma, head.model_dim)
            _check_shape("beta", beta, head.model_dim)

        rows = Rows(x, layout.index)
        if head.norm:
            learned = torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in (gamma, beta))
            if learned and shard is not None and not shard.reduce_hidden_grad:
                raise ValueError("with reduce_hidden_grad=False, gamma and beta would get only this rank's gradient")
            rows = Rows(x.reshape(-1, x.shape[-1]), layout.index)
            if ignored is not None:  # a NaN in an ignored row must not reach gamma's gradient
                rows = Rows(rows.read().masked_fill(ignored[:, None], 1))
            rows = Rows(self.normalize(rows, head, gamma, beta))
        elif gamma is not None or beta is not None:
            raise ValueError("gamma or beta was given, but the config has no norm")
        temperature = head.temperature if temperature is None else layout.temperature(temperature)
        rounding = _ROUNDINGS[head.logits_dtype]
        return Logits(rows, weight, bias, mask, temperature, head.logit_scale, head.softcap, rounding), shard

    def _local_parts(self, head: HeadConfig, x: Tensor, weights: Weights) -> tuple[Tensor, Weights, VocabShard | None]:
        """Unwrap DTensors. One that is sharded on the vocabulary brings its own shard."""
        vocab_dims = {"x": -1 if head.model_dim is None else None, "weight": 0, "bias": 0, "gamma": None, "beta": None}
        shard, parts = self.shard, []
        for (name, vocab_dim), tensor in zip(vocab_dims.items(), (x, *weights), strict=True):
            part, own = to_local(name, tensor, vocab_dim) if hasattr(tensor, "device_mesh") else (tensor, None)
            parts.append(part)
            if own is not None and shard is None:
                shard = self._checked(own)
            elif (
                own is not None and shard is not None and (own.sizes, own.group_name) != (shard.sizes, shard.group_name)
            ):
                raise ValueError(
                    f"{name} is split as {list(own.sizes)}, unlike the rest of the head, or over another group"
                )
        local, weight, bias, gamma, beta = parts
        assert local is not None
        return local, (weight, bias, gamma, beta), shard
