"""Attention on PyTorch's own kernels, at a cost that follows the sequences and not the pack."""

import torch
from torch import Tensor
from torch.nn.functional import dropout, scaled_dot_product_attention

from ragged_ops.backends.torch.backend import TorchBackend
from ragged_ops.batch import RaggedBatch
from ragged_ops.modules.attention import AttentionBase, AttentionRegistry

# Up to this length, copying sequences of one shape into a batch costs less than a kernel call for each.
SHORT_SEQUENCE = 32
# Where scores or a mask must be written out, this many queries at a time meet only the keys that they can see.
QUERY_BLOCK = 256


@AttentionRegistry.register
class TorchAttention(TorchBackend, AttentionBase):
    """PyTorch's variable-length kernel where it applies, and its dense one on each sequence elsewhere."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor, batch: RaggedBatch, kv_batch: RaggedBatch) -> Tensor:
        if _has_varlen_kernel(q) and self._fits_varlen_kernel(v, batch, kv_batch):
            return self._varlen(q, k, v, batch, kv_batch)
        if not len(batch):
            return _zeros(q, k, v)
        # One split, not a slice for each sequence: a slice's gradient is as large as the pack.
        inputs = [q.split(batch.host_lengths), k.split(kv_batch.host_lengths), v.split(kv_batch.host_lengths)]
        outputs: dict[int, Tensor] = {}
        for members in _groups(batch, kv_batch):
            stacked = [_stack([pieces[index] for index in members]).transpose(1, 2) for pieces in inputs]
            outputs.update(zip(members, self._dense(*stacked).transpose(1, 2).unbind(), strict=True))
        return torch.cat([outputs[index] for index in range(len(batch))])

    def _fits_varlen_kernel(self, v: Tensor, batch: RaggedBatch, kv_batch: RaggedBatch) -> bool:
        head_dim = self.config.head_dim
        return (
            not (self.dropout or self.config.softcap)
            and head_dim == v.shape[2]
            and head_dim % 8 == 0
            and head_dim <= 192
            and batch.num_tokens > 0
            and all(0 < n <= m for n, m in zip(batch.host_lengths, kv_batch.host_lengths, strict=True))
        )

    def _varlen(self, q: Tensor, k: Tensor, v: Tensor, batch: RaggedBatch, kv_batch: RaggedBatch) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn

        reach = self.config.sliding_window - 1 if self.config.sliding_window else -1
        out = varlen_attn(
            q.contiguous(),
            k.contiguous(),
            v.contiguous(),
            batch.cu_seqlens.to(q.device, torch.int32, non_blocking=True),
            kv_batch.cu_seqlens.to(q.device, torch.int32, non_blocking=True),
            batch.max_length,
            kv_batch.max_length,
            scale=self.scale,
            window_size=(reach, 0 if self.config.causal else reach),
            enable_gqa=True,
        )
        assert isinstance(out, Tensor)
        return out

    def _dense(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Attention of `[sequences, heads, tokens, head_dim]`."""
        config, queries, keys = self.config, q.shape[2], k.shape[2]
        if not (queries and keys):
            return _zeros(q, k, v)
        everything = max(queries, keys)
        window = min(config.sliding_window or everything, everything)
        if window == everything and (queries == keys or not config.causal) and not config.softcap:
            return self._kernel(q, k, v, causal=config.causal)

        behind, ahead = window - 1, 0 if config.causal else window - 1
        blind = max(queries - keys - ahead, 0)  # the first queries, whose reach ends before the first key
        sizes = [min(QUERY_BLOCK, queries - row) for row in range(blind, queries, QUERY_BLOCK)]
        unseeing, *blocks = q.split([blind, *sizes], 2)
        outputs = [_zeros(unseeing, k, v)] if blind else []
        first = keys - queries + blind  # the key that a block's first query lines up with
        for block, size in zip(blocks, sizes, strict=True):
            start, end = max(first - behind, 0), min(first + size + ahead, keys)
            visible = None
            if size > 1:
                visible = torch.ones(size, end - start, dtype=torch.bool, device=q.device)
                visible = visible.tril(first - start + ahead).triu(first - start - behind)
            outputs.append(self._kernel(block, k[:, :, start:end], v[:, :, start:end], visible))
            first += size
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 2)

    def _kernel(self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None = None, causal: bool = False) -> Tensor:
        """One call of a dense kernel. Every query sees at least one key."""
        sequences, heads, queries, _ = q.shape
        shape = (sequences, heads, queries, v.shape[3])
        if self.config.softcap or queries == 1:
            # As rows of one matrix, the heads that share a KV head read it once.
            q, causal = q.reshape(sequences, k.shape[1], -1, q.shape[3]), False
        if not self.config.softcap:
            if not q.is_cpu and q.shape[1] != k.shape[1]:
                # Not every fused GPU kernel takes grouped heads, and the unfused one holds all the scores.
                k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
            out = scaled_dot_product_attention(
                q, k, v, visible, self.dropout, causal, scale=self.scale, enable_gqa=True
            )
            return out.reshape(shape)
        wide = torch.promote_types(q.dtype, torch.float32)
        scores = (q.to(wide) * (self.scale / self.config.softcap) @ k.to(wide).mT).tanh_() * self.config.softcap
        if visible is not None:
            scores.masked_fill_(~visible.repeat(heads // k.shape[1], 1), -torch.inf)
        return (dropout(scores.softmax(-1), self.dropout) @ v.to(wide)).to(q.dtype).reshape(shape)


def _has_varlen_kernel(q: Tensor) -> bool:
    return (
        q.is_cuda
        and q.dtype in (torch.float16, torch.bfloat16)
        and _VARLEN_IS_BUILT
        and torch.cuda.get_device_capability(q.device)[0] >= 8
    )


# The call above follows the signature of torch 2.13.
_VARLEN_IS_BUILT = (
    torch.__version__ >= "2.13"
    and torch.version.cuda is not None
    and torch.backends.cuda.is_flash_attention_available()
)


def _groups(batch: RaggedBatch, kv_batch: RaggedBatch) -> list[list[int]]:
    """The sequences that share each kernel call: short ones of one shape together, long ones alone."""
    groups: dict[tuple[int, ...], list[int]] = {}
    for index, shape in enumerate(zip(batch.host_lengths, kv_batch.host_lengths, strict=True)):
        groups.setdefault(shape if max(shape) <= SHORT_SEQUENCE else (index,), []).append(index)
    return list(groups.values())


def _stack(pieces: list[Tensor]) -> Tensor:
    return pieces[0][None] if len(pieces) == 1 else torch.stack(pieces)


def _zeros(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The result where there is nothing to see. It depends on each input, so each gets a gradient of zero."""
    return (q[:0].sum() + k[:0].sum() + v[:0].sum()).expand(*q.shape[:-1], v.shape[-1])
