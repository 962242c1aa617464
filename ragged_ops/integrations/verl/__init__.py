"""Our head behind the fused forward of verl's FSDP engine."""

import logging
from types import MethodType
from typing import Any
from weakref import WeakKeyDictionary

from ragged_ops.configs.file import AnyConfig, as_config
from ragged_ops.integrations._hosts import VERL
from ragged_ops.models.patch import Installation, original
from ragged_ops.registry import check_selection

with VERL.seams():
    from verl.models.transformers import monkey_patch

    from ragged_ops.integrations.verl._forward import SEAM, check_seam, fuse_forward, is_fused_by_verl

__all__ = ["install"]

_LOGGER = logging.getLogger("ragged_ops.integrations")


def install(backend: str = "auto", *, config: AnyConfig = None) -> Installation:
    """Give our head to each model that verl builds with `use_fused_kernels`. A `backend` overrides `config`.

    After `undo()`, or the end of a `with` block, those models run verl's own fused forward.
    Raises RuntimeError, and changes nothing, if this verl patches its models in another way.
    """
    ops = as_config(config, backend)
    check_selection(ops, ["logprob"], _LOGGER.warning)
    with VERL.seams():
        check_seam()
    return _Installation(ops.settings("logprob"))


class _Installation(Installation):
    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings, self._theirs = settings, original(vars(monkey_patch), SEAM)
        self._asked: WeakKeyDictionary[Any, str | None] = WeakKeyDictionary()
        super().__init__((vars(monkey_patch), {SEAM: self._patch}))

    def _patch(self, model: Any, use_fused_kernels: bool = False, fused_kernels_backend: str | None = None) -> None:
        has_head = getattr(model, "get_output_embeddings", lambda: None)() is not None  # a critic has none
        if not (has_head and use_fused_kernels):
            if has_head:
                _LOGGER.warning("verl builds this model's logits itself: set use_fused_kernels=True to use ragged_ops.")
            self._theirs(model, use_fused_kernels, fused_kernels_backend)
        elif is_fused_by_verl(model):
            raise RuntimeError(
                f"verl has already replaced {type(model).__name__}.forward, so its own head cannot run: "
                "call install() before verl builds any model"
            )
        elif model not in self._asked:
            self._asked[model] = fused_kernels_backend
            fuse_forward(model, self._settings)

    def undo(self) -> None:
        super().undo()
        while self._asked:
            model, their_backend = self._asked.popitem()
            # verl patches the whole class. Confined to this model, its forward lets a later install() work.
            kind = type(model)
            own = kind.forward
            self._theirs(model, True, their_backend)
            vars(model)["forward"], kind.forward = MethodType(kind.forward, model), own
