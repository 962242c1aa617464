"""What the ops over the vocabulary share: from a call's tensors to a checked job."""

from dataclasses import replace
from numbers import Real
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor

from ragged_ops import plan
from ragged_ops.checks import require_shape
from ragged_ops.configs.head import HeadConfig
from ragged_ops.modules.arguments import Mask, PerRow, RowLayout, SupportArgument
from ragged_ops.registry import Backend, ModuleBase
from ragged_ops.tracing import is_compiling
from ragged_ops.vocab.edits import Edits
from ragged_ops.vocab.logits import ROUNDINGS, Logits, Rows
from ragged_ops.vocab.reduction import Job, Reduction
from ragged_ops.vocab.reductions.unembed import Unembed
from ragged_ops.vocab.shard import VocabShard, to_local

__all__ = ["Head", "HeadBase"]

HeadConfigT = TypeVar("HeadConfigT", bound=HeadConfig)


class LowRank(NamedTuple):
    """An adapter whose first half has run, as it must have if it has dropout. It adds `low @ b.T` to the projection."""

    low: Tensor
    """One row for each row of the hidden states."""
    b: Tensor


Lora = tuple[Tensor, Tensor, float] | LowRank
"""`(a, b, scale)`, which adds `scale * hidden @ a.T @ b.T` to the projection."""


class Head(NamedTuple):
    """The tensors of a call that make logits: `x` alone, or hidden states `x` and the head's parameters."""

    x: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    gamma: Tensor | None = None
    beta: Tensor | None = None
    lora: Lora | None = None


def _check_lora(lora: object) -> None:
    if lora is None or isinstance(lora, LowRank):
        return
    if not isinstance(lora, tuple | list) or len(lora) != 3 or not isinstance(lora[2], Real | Tensor):
        raise ValueError("lora must be (a, b, scale): two tensors and a number")


class HeadBase(ModuleBase[HeadConfigT]):
    """The base of an op over the vocabulary. Its `forward` makes a `job`, and gives it to `compute`."""

    reduction: ClassVar[type[Reduction]]
    _held: Any = None

    def __init__(self, config: HeadConfigT, shard: VocabShard | None = None) -> None:
        super().__init__(config)
        self.shard = shard
        if hasattr(self, "backend"):  # otherwise it has yet to `hold` its kernels
            self._checked(shard)

    def hold(self, kernels: Backend, batch_invariant: bool) -> None:
        """Take a backend's kernels, and with them all that the backend declares."""
        declared = {name: getattr(kernels, name) for name in ("backend", "devices", "dtypes", "options")}
        vars(self).update(declared, batch_invariant=batch_invariant, _held=kernels)
        self._checked(self.shard)

    @property
    def kernels(self) -> Any:
        """What does the arithmetic. A backend that was written for this one op is its own kernels."""
        return self if self._held is None else self._held

    @property
    def plan_key(self) -> object:
        return self if self.shard is None else None

    def compute(self, job: Job) -> Any:
        """The result of the job's reduction."""
        if self._held is None:
            raise NotImplementedError("a backend must list TunedHead before the op's base")
        return self._held.compute(job)

    def job(
        self,
        reduction: Reduction,
        layout: RowLayout,
        head: Head,
        *,
        temperature: PerRow | None = None,
        mask: Mask | Rows | None = None,
        support: SupportArgument | None = None,
        edits: Edits | None = None,
        ignored: Tensor | None = None,
        config: HeadConfig | None = None,
    ) -> Job:
        """Check a call, and describe it. `ignored` rows may hold NaN. `config` replaces the module's own."""
        config = self.config if config is None else config
        if not (is_compiling() or vars(type(self.kernels)).get("has_plans")):  # it is not inherited
            plan.forbid()
        _check_lora(head.lora)
        head, shard = self._local_parts(config, head)
        self._check(config, head, config.vocab_size if shard is None else shard.local_size)
        x, weight, bias, gamma, beta, lora = head
        rows = Rows(x, layout.index)
        if config.norm or (lora is not None and not isinstance(lora, LowRank)):
            replicated = {"gamma and beta": (gamma, beta), "lora's a": lora[:1] if lora and len(lora) == 3 else ()}
            for name, tensors in replicated.items():
                learned = torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)
                if learned and shard is not None and not shard.reduce_hidden_grad:
                    raise ValueError(f"with reduce_hidden_grad=False, {name} would get only this rank's gradient")
            rows = Rows(x.reshape(-1, x.shape[-1]), layout.index)
            if layout.index is not None and is_compiling():
                # Inductor before torch 2.13 can add up gradients before it has scattered them: hide the gather from it.
                rows = Rows(self.compute(Job(Unembed(), (Logits(rows),), x.shape[-1])))
            if ignored is not None:  # a NaN in an ignored row must not reach those gradients
                rows = Rows(rows.read().masked_fill(ignored[:, None], 1))
        if config.norm:
            rows = Rows(self.kernels.normalize(rows, config, gamma, beta))
        side = Logits(
            rows,
            weight,
            bias,
            mask if isinstance(mask, Rows) else layout.mask(mask, config.vocab_size),
            config.temperature if temperature is None else layout.temperature(temperature),
            config.logit_scale,
            config.softcap,
            ROUNDINGS[config.logits_dtype],
            edits=edits,
        )
        side = side if lora is None else replace(side, adapter=self._adapter(layout, side, lora, ignored))
        return Job(reduction, (side,), config.vocab_size, shard, layout.support(support))

    def _adapter(self, layout: RowLayout, side: Logits, lora: Lora, ignored: Tensor | None) -> Logits:
        if isinstance(lora, LowRank):
            low = Rows(lora.low.reshape(-1, lora.low.shape[-1]), layout.index).read()
            low = low if ignored is None else low.masked_fill(ignored[:, None], 0)
        else:  # by our own projection, which is batch-invariant where the backend is, and which autocast leaves alone
            a = lora[0].double() if side.dtype == torch.float64 else lora[0]
            low = self.compute(Job(Unembed(), (Logits(side.x, a),), a.shape[0])) * lora[2]
        return Logits(Rows(low.to(side.dtype)), lora[1].to(side.dtype) if lora[1].dtype == torch.float64 else lora[1])

    def _check(self, config: HeadConfig, head: Head, columns: int) -> None:
        x, weight, bias, gamma, beta, lora = head
        if not config.norm and (gamma is not None or beta is not None):
            raise ValueError("gamma or beta was given, but the config has no norm")
        if config.model_dim is None:
            self.check_inputs(logits=x)
            if weight is not None or bias is not None or lora is not None:
                given = "a weight or bias" if lora is None else "lora"
                raise ValueError(f"{given} was given, but the config has no model_dim, so it expects logits")
            if x.shape[-1] != columns:
                raise ValueError(f"expected logits over {columns} tokens, not {x.shape[-1]}")
            return
        self.check_inputs(hidden=x, weight=weight, bias=bias, gamma=gamma, beta=beta)
        if weight is None:
            raise ValueError("the config has a model_dim, so the head is fused in: pass its weight")
        if x.shape[-1] != config.model_dim:
            raise ValueError(f"expected hidden states of width {config.model_dim}, not {x.shape[-1]}")
        require_shape("weight", weight, columns, config.model_dim)
        require_shape("bias", bias, columns)
        require_shape("gamma", gamma, config.model_dim)
        require_shape("beta", beta, config.model_dim)
        if lora is not None:
            a, b = lora[:2]
            self.check_inputs(hidden=x, **{"lora's a": a, "lora's b": b})
            if a is None or b is None or b.ndim != 2 or not b.shape[1]:
                raise ValueError("lora must be (a, b, scale), where a is [rank, model_dim] and b is [vocab, rank]")
            rank = b.shape[1]
            require_shape("lora's b", b, columns, rank)
            require_shape("lora's a", a, *((*x.shape[:-1], rank) if isinstance(lora, LowRank) else (rank, x.shape[-1])))

    def _checked(self, shard: VocabShard | None) -> VocabShard | None:
        if shard is not None and not isinstance(shard, VocabShard):
            raise TypeError(f"shard must come from VocabShard.from_local, not be a {type(shard).__name__}")
        if shard is not None and not getattr(self.kernels, "shardable", False):
            raise ValueError(f"the {self.backend} backend cannot run on a shard of the vocabulary")
        if shard is not None and shard.vocab_size != self.config.vocab_size:
            raise ValueError(f"the shard is of a vocabulary of {shard.vocab_size}, not {self.config.vocab_size}")
        return shard

    def _local_parts(self, config: HeadConfig, head: Head) -> tuple[Head, VocabShard | None]:
        """Unwrap DTensors. One that is sharded on the vocabulary brings its own shard."""
        shard, parts = self.shard, [*head[:5], *(head.lora or ())[:2]]
        if not any(hasattr(tensor, "device_mesh") for tensor in parts if tensor is not None):
            return head, shard
        vocab_dims = {"x": -1 if config.model_dim is None else None, "weight": 0, "bias": 0, "gamma": None}
        vocab_dims |= {"beta": None, "lora's a": None, "lora's b": 0}
        for place, ((name, vocab_dim), tensor) in enumerate(zip(vocab_dims.items(), parts, strict=False)):
            if not hasattr(tensor, "device_mesh"):
                continue
            parts[place], own = to_local(name, tensor, vocab_dim)
            shard = shard or self._checked(own)
            if own and shard and (own.sizes, own.group_name) != (shard.sizes, shard.group_name):
                raise ValueError(
                    f"{name} is split as {list(own.sizes)}, unlike the rest of the head, or over another group"
                )
        local: Any = parts
        if head.lora is not None:
            local[5:] = [LowRank(*local[5:]) if isinstance(head.lora, LowRank) else (*local[5:], head.lora[2])]
        return Head(*local), shard
