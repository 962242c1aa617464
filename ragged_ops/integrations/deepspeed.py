"""Our unembed backends as modules of DeepSpeed inference v2. Importing this adds them to its `DSUnembedRegistry`."""

import inspect
from typing import Any, ClassVar

from torch import Tensor

from ragged_ops.batch import RaggedBatch
from ragged_ops.configs import UnembedConfig
from ragged_ops.configs.file import SETTINGS, AnyConfig, as_config
from ragged_ops.integrations._hosts import DEEPSPEED
from ragged_ops.layout import Integers
from ragged_ops.models.patch import Installation, original
from ragged_ops.modules.unembed import UnembedRegistry

with DEEPSPEED.seams():
    from deepspeed.accelerator import get_accelerator
    from deepspeed.inference.v2.inference_utils import DtypeEnum, NormTypeEnum
    from deepspeed.inference.v2.modules import heuristics
    from deepspeed.inference.v2.modules.configs import DSUnembedConfig
    from deepspeed.inference.v2.modules.interfaces import DSUnembedBase, DSUnembedRegistry
    from deepspeed.inference.v2.ragged import RaggedBatchWrapper

__all__ = ["install", "ragged_batch"]

_ENGINE_KEY = "ragged_unembed"
"""The name that the engine's heuristics always ask for."""
_NORMS = {NormTypeEnum.RMSNorm: "rms", NormTypeEnum.LayerNorm: "layer"}
_OWN_FIELDS = {*SETTINGS, "device", "eps", "logit_scale", "softcap"}
"""The fields of `UnembedConfig` that DeepSpeed's config leaves open."""


def ragged_batch(wrapper: RaggedBatchWrapper, prompt_lens: Integers | None = None) -> RaggedBatch:
    """The layout of a finalized `RaggedBatchWrapper`, read from its host copy. Tokens seen become position offsets."""
    _, lengths, seen, _ = wrapper.inflight_seq_descriptors(on_device=False)[: wrapper.current_sequences].unbind(1)
    batch = RaggedBatch.from_lengths(lengths, prompt_lens, seen, device=wrapper.input_ids().device)
    if batch.num_tokens != wrapper.current_tokens:
        raise ValueError("this RaggedBatchWrapper has changed since its finalize(): call that first")
    return batch


def install(backend: str = "auto", *, config: AnyConfig = None, **fields: Any) -> Installation:
    """Make the engines built from now on use our unembed, until `undo()` or the end of a `with` block.

    `fields` are those of `UnembedConfig` that DeepSpeed's config lacks, such as `eps`. They override the `unembed`
    section of `config`.
    Raises RuntimeError, and changes nothing, if this DeepSpeed selects or calls its unembed in another way.
    """
    with DEEPSPEED.seams():
        _check_seam()
    ops = as_config(config, backend)
    stated = ops.unembed.model_dump(include=_OWN_FIELDS, exclude_unset=True) if ops.unembed else {}
    fields = {"backend": "auto"} | stated | ops.settings("unembed") | fields
    smallest = DSUnembedConfig(max_tokens=1, max_sequences=1, model_dim=1, vocab_size=1)
    UnembedRegistry.explain(_config(smallest, fields))  # refuses a bad field now, not once the weights have loaded
    return Installation((DSUnembedRegistry.registry, {_ENGINE_KEY: _unembed_class(fields)}))


def _check_seam() -> None:
    own = original(DSUnembedRegistry.registry, _ENGINE_KEY)
    if own is None or f'"{_ENGINE_KEY}"' not in inspect.getsource(heuristics.instantiate_unembed):
        DEEPSPEED.refuse(f"its engine does not use an unembed named {_ENGINE_KEY!r}")
    theirs, ours = (list(inspect.signature(each.forward).parameters) for each in (own, _Unembed))
    if theirs != ours:
        DEEPSPEED.refuse(f"its unembed takes ({', '.join(theirs[1:])})")


def _config(config: DSUnembedConfig, fields: dict[str, Any]) -> UnembedConfig:
    if unknown := sorted(fields.keys() - _OWN_FIELDS):
        raise ValueError(f"cannot set {', '.join(unknown)} here; valid fields: {', '.join(sorted(_OWN_FIELDS))}")
    return UnembedConfig(
        model_dim=config.model_dim,
        vocab_size=config.vocab_size,
        norm=None if config.norm_type is None else _NORMS[NormTypeEnum(config.norm_type)],
        dtype=DtypeEnum(config.dtype).value,
        **{"device": get_accelerator().current_device_name(), **fields},
    )


class _Unembed(DSUnembedBase):  # type: ignore[misc]
    """Each sequence's last row as logits over this rank's vocabulary, in the config's dtype."""

    fields: ClassVar[dict[str, Any]]

    @classmethod
    def name(cls) -> str:
        return "ragged_ops" if cls.fields["backend"] == "auto" else f"ragged_ops_{cls.fields['backend']}"

    @staticmethod
    def supports_config(config: DSUnembedConfig) -> bool:
        # Whether the backend fits is left to the constructor, whose error can give the reasons.
        return bool(DtypeEnum(config.dtype).value.is_floating_point)

    def __init__(self, config: DSUnembedConfig, implementation_config: dict[str, Any]) -> None:
        super().__init__(config, implementation_config)
        self.unembed = UnembedRegistry.build(_config(config, self.fields | implementation_config))
        self._dtype = DtypeEnum(config.dtype).value

    def forward(
        self,
        hidden_states: Tensor,
        vocab_embedding: Tensor,
        ragged_metadata: RaggedBatchWrapper,
        bias: Tensor | None = None,
        gamma: Tensor | None = None,
        beta: Tensor | None = None,
    ) -> Tensor:
        norm, batch = self.unembed.config.norm, ragged_batch(ragged_metadata)
        if (norm and gamma is None) or (norm == "layer" and beta is None):
            raise ValueError(f"the config's {norm} norm needs {'gamma' if gamma is None else 'beta'}")
        if 0 in batch.host_lengths:
            raise ValueError(f"sequence {batch.host_lengths.index(0)} has no tokens, and so no last row")
        logits: Tensor = self.unembed(hidden_states, vocab_embedding, batch, bias, gamma, beta)
        return logits.to(self._dtype)


def _unembed_class(fields: dict[str, Any]) -> type[_Unembed]:
    return type("RaggedOpsUnembed", (_Unembed,), {"fields": fields})


for _backend in ("auto", *UnembedRegistry.backends):
    DSUnembedRegistry.register_module(_unembed_class({"backend": _backend}))
