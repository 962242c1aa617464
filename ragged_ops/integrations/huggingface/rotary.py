"""The rotary config of a Transformers model."""

from typing import Any

from ragged_ops.configs.rotary import RotaryConfig

# How a family pairs a head's values is in its code, not its config. The tests check each name against that code.
HALVES = {
    "apertus", "arcee", "bitnet", "exaone4", "falcon", "gemma", "gemma2", "gemma3_text", "gemma3n_text", "gemma4_text",
    "glm4_moe", "glm4v_moe_text", "gpt_neox", "gpt_oss", "granite", "granitemoe", "lfm2", "llama", "ministral",
    "ministral3", "mistral", "mixtral", "nemotron", "olmo", "olmo2", "olmo3", "olmoe", "persimmon", "phi", "phi3",
    "qwen2", "qwen2_5_omni_text", "qwen2_5_vl_text", "qwen2_moe", "qwen2_vl_text", "qwen3", "qwen3_5_moe_text",
    "qwen3_5_text", "qwen3_moe", "qwen3_next", "qwen3_vl_moe_text", "qwen3_vl_text", "seed_oss", "smollm3", "stablelm",
    "starcoder2",
}  # fmt: skip
NEIGHBOURS = {
    "cohere", "cohere2", "deepseek_v2", "deepseek_v3", "ernie4_5", "ernie4_5_moe", "glm", "glm4", "glm4v_text",
    "helium", "llama4_text",
}  # fmt: skip
# The families whose positions have three axes, with the sections that they assume when the config gives none.
_AXES_IN_RUNS = {
    "qwen2_vl_text": (16, 24, 24),
    "qwen2_5_vl_text": (16, 24, 24),
    "qwen2_5_omni_text": (16, 24, 24),
    "glm4v_text": (8, 12, 12),
    "glm4v_moe_text": (8, 12, 12),
}
_AXES_IN_TURN = {
    "qwen3_vl_text": (24, 20, 20),
    "qwen3_vl_moe_text": (24, 20, 20),
    "qwen3_5_text": (11, 11, 10),
    "qwen3_5_moe_text": (11, 11, 10),
}
# Keys that some checkpoints carry and that no rotary embedding reads.
_NOT_ROTARY = ("finetuned", "llama_4_scaling_beta", "max_position_embeddings")


def rotary_config(model_config: Any, layer_type: str | None = None, **fields: Any) -> RotaryConfig:
    """The rotary embedding of a model's text layers. `fields` set or override fields of the result.

    A model whose layers differ, such as Gemma 3, needs `layer_type`. One of an unknown family needs `interleaved`.
    """
    if not hasattr(model_config, "get_text_config"):
        raise TypeError(f"expected a Transformers config, such as model.config, not {type(model_config).__name__}")
    config = model_config.get_text_config()
    family = config.model_type
    rope = _rope_parameters(config, layer_type)
    if layer_type is not None and getattr(config, "is_heterogeneous", False):
        config = config.per_layer_config[layer_type]
    if "interleaved" not in fields and family not in HALVES | NEIGHBOURS:
        raise ValueError(f"how {family!r} pairs a head's values is not known: pass interleaved=True or False")

    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    found = {
        "head_dim": head_dim,
        "base": rope.pop("rope_theta"),
        "interleaved": getattr(config, "rope_interleave", family in NEIGHBOURS),
        "mrope_section": rope.pop("mrope_section", (_AXES_IN_RUNS | _AXES_IN_TURN).get(family)),
        "mrope_interleaved": rope.pop("mrope_interleaved", False) or family in _AXES_IN_TURN,
    }
    if rope["rope_type"] != "proportional" and (share := rope.pop("partial_rotary_factor", 1)) != 1:
        found["rotary_dim"] = int(head_dim * share)
    if "scaling" not in fields:
        found["scaling"] = _scaling(rope, config)
    return RotaryConfig(**found | fields)


def _rope_parameters(config: Any, layer_type: str | None) -> dict[str, Any]:
    rope = getattr(config, "rope_parameters", None)
    if not rope:
        raise ValueError(f"the config of this {config.model_type!r} model has no rope_parameters")
    if by_layer := {name: each for name, each in rope.items() if isinstance(each, dict)}:
        if layer_type not in by_layer:
            raise ValueError(f"this model's rotary differs by layer: pass layer_type, one of {', '.join(by_layer)}")
        rope = by_layer[layer_type]
    return {name: value for name, value in rope.items() if value is not None and name != "type"}


def _scaling(rope: dict[str, Any], config: Any) -> dict[str, Any] | None:
    """Fill in what Transformers takes from outside `rope_parameters`. A key that we do not know stays, and raises."""
    if rope["rope_type"] == "default":
        return None
    if rope["rope_type"] == "dynamic":
        rope["original_max_position_embeddings"] = config.max_position_embeddings
    elif rope["rope_type"] in ("yarn", "longrope"):
        rope.setdefault("factor", config.max_position_embeddings / rope["original_max_position_embeddings"])
    return {name: value for name, value in rope.items() if name not in _NOT_ROTARY}
