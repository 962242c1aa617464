"""Our ops behind TRL's trainers."""

from ragged_ops.configs.file import AnyConfig, as_config
from ragged_ops.integrations._hosts import TRL
from ragged_ops.models.patch import Installation
from ragged_ops.models.profile import Profile
from ragged_ops.registry import check_selection

with TRL.seams():
    from ragged_ops.integrations.trl._backbone import backbone_changes
    from ragged_ops.integrations.trl._generation import generation_changes
    from ragged_ops.integrations.trl._head import divergence_change, logprob_change
    from ragged_ops.integrations.trl._sharing import sharing_changes

__all__ = ["install"]


def install(
    backend: str = "auto", *, config: AnyConfig = None, share_prefixes: bool = True, sampler: bool = False
) -> Installation:
    """Put our head behind TRL's GRPO, RLOO, DPO, KTO, SFT and distillation trainers.

    The change lasts until `undo()` is called on the result, or until the end of a `with` block. `config` selects
    the ops, as a path, a dict or an `OpsConfig`. A `backend` overrides it.

    Unless `share_prefixes` is off, GRPO, RLOO and DPO run a prompt once for all of its completions in a micro-batch.
    The first two also bring those together, where that leaves an optimizer step's gradient as it is.
    With `sampler`, the trainers that generate with Transformers draw their tokens with the fused sampler. A seed then
    gives other completions than it does in TRL alone.

    Raises RuntimeError, and changes nothing, if this TRL's functions are called differently or give other results.
    """
    ops = as_config(config, backend)
    check_selection(ops, ("logprob", "entropy", "kl", "jsd", "sample"), Profile().say)
    with TRL.seams():
        installation = Installation(
            logprob_change(ops),
            divergence_change(ops),
            *generation_changes(ops, share_prefixes, sampler or ops.batch_invariant),
            *(sharing_changes() if share_prefixes else ()),
        )
        models = Installation()
        layers = Installation(*backbone_changes(ops, models) if ops.in_the_backbone() else ())
    return installation.including(layers).including(models)
