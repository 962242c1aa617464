"""What is checked: each option alone in float32, and the options together in every dtype.

The cases are small enough for an interpreter, and their sizes are odd, so that every tile and vector has a tail.
"""

from dataclasses import dataclass, fields
from typing import Any, get_args

from ragged_ops.configs.head import Output
from ragged_ops.testing.inputs import Recipe

Settings = dict[str, Any]
"""Fields of a config and of a `Recipe`, mixed."""

DTYPES = ("float32", "bfloat16", "float16", "float64")
_RECIPE_FIELDS = {each.name for each in fields(Recipe)}


@dataclass(frozen=True)
class Case:
    name: str
    settings: Settings
    invariance: bool = False
    """Check batch invariance, not values and gradients."""

    @property
    def recipe(self) -> Recipe:
        return Recipe(**{name: value for name, value in self.settings.items() if name in _RECIPE_FIELDS})

    @property
    def config_fields(self) -> Settings:
        return {name: value for name, value in self.settings.items() if name not in _RECIPE_FIELDS}


_BATCHES: dict[str, Settings] = {
    "no sequences": {"lengths": ()},
    "only empty sequences": {"lengths": (0, 0)},
    "one-token sequences": {"lengths": (1, 1, 1)},
    "padding rows": {"padding": 3},
    **{f"{strides} inputs": {"strides": strides} for strides in ("transposed", "sliced", "stepped")},
}
_CROWD: Settings = {"lengths": (35, 2, 0, 1, 18)}


def _cases(label: str, base: Settings, alone: dict[str, Settings], together: dict[str, Settings]) -> list[Case]:
    cases = [Case(f"{label}{name}, float32", base | each) for name, each in (_BATCHES | alone).items()]
    plain: Settings = {}
    for dtype in DTYPES:
        for name, each in ({"plain": plain} | together).items():
            settings = base | each | {"dtype": dtype}
            cases.append(Case(f"{label}{name}, {dtype}", settings))
            if "kv_lengths" not in each and "prompt_lens" not in each:
                cases.append(Case(f"{label}{name}, batch invariance, {dtype}", settings | _CROWD, invariance=True))
    return cases


def _merged(options: dict[str, Settings]) -> Settings:
    return {name: value for each in options.values() for name, value in each.items()}


def _head_cases(op: str, fused: bool) -> list[Case]:
    options: dict[str, Settings] = {
        "logit_scale": {"logit_scale": 0.7},
        "softcap": {"softcap": 5.0},
        "temperature": {"temperature": 0.6},
        "temperature by row": {"row_temperature": True},
        **{f"mask of {kind}": {"mask": kind} for kind in ("ids", "vocab", "rows")},
    }
    alone: dict[str, Settings] = {
        "prompts": {"prompt_lens": (2, 0, 1, 7)} | ({} if op == "logprob" else {"rows": "scored"}),
        "one token in the vocabulary": {"vocab_size": 1},
        "-inf": {"impossible": True},
        "-inf under softcap": {"impossible": True, "softcap": 5.0},
        "undefined rows": {"undefined": True},
        **{f"logits in {dtype}": {"logits_dtype": dtype, "coarse": fused} for dtype in ("bfloat16", "float16")},
    }
    base: Settings = {"vocab_size": 131} | ({} if op == "logprob" else {"rows": "all"})
    if fused:
        base["model_dim"] = 37
        options |= {"bias": {"bias": True}, "rms norm": {"norm": "rms"}, "layer norm": {"norm": "layer"}}
        alone |= {"frozen weight": {"frozen": ("weight",)}, "frozen input": {"frozen": ("x", "hidden")}}
    else:
        alone |= {f"shifted by {shift:g}": {"shift": shift, "temperature": 0.6} for shift in (-200.0, 1e4)}

    if op == "logprob":
        outputs = {"outputs": get_args(Output), "top_k": 5, "score_ids": 3}
        options |= {name: {"outputs": (name,)} for name in get_args(Output)}
        options |= {"top_k": {"top_k": 5}, "score_ids": {"score_ids": 3}, "every output": outputs}
        options["ignored rows"] = {"ignored": 3}
        alone |= {
            "every row ignored": outputs | {"ignored": 1, "ignore_index": -1},
            "ties": outputs | {"coarse": True, "top_k": 20},
            "top_k past the possible tokens": outputs | {"impossible": True, "top_k": 100},
            "every output of undefined rows": outputs | {"undefined": True},
        }
    else:
        alone["last rows"] = {"rows": "last"}
    if op == "kl":
        options["q with its own head"] = {"logit_scale_q": 1.3, "softcap_q": 9.0, "temperature_q": 1.5}
        alone["q of another width"] = {"model_dim_q": 19}
        alone["frozen p"], alone["frozen q"] = ({"frozen": (f"x_{side}", f"weight_{side}")} for side in "pq")
        if fused:
            alone["q as logits"] = {"model_dim_q": None}

    everything = _merged(options) | {"padding": 2, "strides": "sliced"}
    together: dict[str, Settings] = {
        "long rows": {"vocab_size": 4133} | ({"outputs": ("entropy",)} if op == "logprob" else {}),
        "every option": everything,
        # After a norm a logit is inexact, so that float32 and float64 may rightly round it different ways.
        "every option, rounded": everything | {"norm": None, "logits_dtype": "bfloat16", "coarse": fused},
    }
    if op != "unembed":
        alone["support"] = {"support": 9}
        together["every option, on a support"] = everything | {"support": 9}
    return _cases("fused, " if fused else "from logits, ", base, options | alone, together)


def _rotary_cases() -> list[Case]:
    trained = {"factor": 4.0, "original_max_position_embeddings": 6}
    scalings: dict[str, Settings] = {
        "linear": {"factor": 4.0},
        "dynamic": trained,
        "longrope": trained | {"short_factor": (1.5,) * 22, "long_factor": (3.0,) * 22},
        "llama3": trained,
        "proportional": {"partial_rotary_factor": 0.5},
        "yarn": trained,
    }
    options: dict[str, Settings] = {
        "partial": {"rotary_dim": 38},
        "base": {"base": 1e6},
        "positions": {"positions": True},
        **{name: {"scaling": {"rope_type": name} | each} for name, each in scalings.items()},
    }
    alone: dict[str, Settings] = {
        "offsets": {"offsets": (257, 3, 0, 100_000)},
        "one pair": {"head_dim": 2},
        "axes": {"positions": True, "mrope_section": (8, 7, 7)},
        "interleaved axes": {"positions": True, "mrope_section": (8, 7, 7), "mrope_interleaved": True},
        "frozen k": {"frozen": ("k",)},
        "in place": {"inplace": True},
        "in place, stepped": {"inplace": True, "strides": "stepped"},
    }
    everything = _merged(options) | {"padding": 2, "strides": "sliced", "inplace": True}
    together: dict[str, Settings] = {
        "interleaved": {"interleaved": True},
        "wide heads": {"head_dim": 128},
        "every option": everything,
        "every option, interleaved": everything | {"interleaved": True},
    }
    return _cases("", {"head_dim": 44}, options | alone, together)


def _attention_cases() -> list[Case]:
    options: dict[str, Settings] = {
        "scale": {"scale": 0.4},
        "sliding window": {"sliding_window": 3},
        "softcap": {"softcap": 2.0},
        "one KV head": {"heads": (3, 1)},
        "other KV lengths": {"kv_lengths": (9, 2, 0, 4)},
    }
    alone: dict[str, Settings] = {
        "not causal": {"causal": False},
        "ungrouped heads": {"heads": (2, 2)},
        "decoding": {"lengths": (1, 1, 1), "kv_lengths": (40, 1, 7)},
    }
    everything = _merged(options) | {"padding": 2, "strides": "sliced"}
    together = {"every option": everything, "every option, not causal": everything | {"causal": False}}
    return _cases("", {"head_dim": 16}, options | alone, together)


CASES: dict[str, list[Case]] = {
    "attention": _attention_cases(),
    "rotary": _rotary_cases(),
    "unembed": _head_cases("unembed", fused=True),
    **{op: _head_cases(op, fused=False) + _head_cases(op, fused=True) for op in ("entropy", "kl", "logprob")},
}
