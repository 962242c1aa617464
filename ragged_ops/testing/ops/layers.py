"""Linear, norm and activation: each row by itself."""

from collections.abc import Callable
from math import pi, sqrt
from typing import Any, get_args

from torch import Tensor

from ragged_ops.configs.layers import Activation
from ragged_ops.testing.call import Call
from ragged_ops.testing.cases import Named, make_cases
from ragged_ops.testing.inputs import Sample
from ragged_ops.testing.op import Op, input_dtype

OUTPUTS = 71


def _draw_rows(sample: Sample, config: Any) -> None:
    sample.per_token["x"] = sample.normal(sample.tokens, sample.recipe.layer_width, std=2, mean=0.5)
    sample.takes_batch = False


def _draw_linear(sample: Sample, config: Any) -> None:
    _draw_rows(sample, config)
    sample.shared["weight"] = sample.normal(OUTPUTS, sample.recipe.layer_width, std=0.1)
    sample.shared |= {"bias": sample.normal(OUTPUTS)} if sample.recipe.bias else {}


def _draw_norm(sample: Sample, config: Any) -> None:
    _draw_rows(sample, config)
    sample.shared |= {
        name: sample.normal(sample.recipe.layer_width) for name in ("weight", "bias") if sample.recipe.bias
    }


def _linear(call: Call) -> Any:
    return call.arguments["x"] @ call.arguments["weight"].T + call.arguments.get("bias", 0)


def _norm(call: Call) -> Any:
    x = call.arguments["x"]
    x = x - x.mean(1, keepdim=True) * (call.config.kind == "layer")
    unit = x / (x.square().mean(1, keepdim=True) + call.config.eps).sqrt()
    return unit * call.arguments.get("weight", 1) + call.arguments.get("bias", 0)


_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": lambda x: x / (1 + (-x).exp()),
    "gelu": lambda x: x * (1 + (x / sqrt(2)).erf()) / 2,
    "gelu_tanh": lambda x: x * (1 + (sqrt(2 / pi) * (x + 0.044715 * x**3)).tanh()) / 2,
    "sigmoid": lambda x: 1 / (1 + (-x).exp()),
    "softplus": lambda x: x.exp().log1p(),
}


def _activation(call: Call) -> Tensor:
    return _FUNCTIONS[call.config.function](call.arguments["x"])


_BIAS: Named = {"a bias": {"bias": True}}
_FROZEN: Named = {f"a frozen {name}": {"bias": True, "frozen": (name,)} for name in ("x", "weight")}
_LAYER: Named = {"layer": {"kind": "layer", "eps": 0.1, "bias": True}}
_EACH: Named = {name: {"function": name} for name in get_args(Activation)[1:]}

LINEAR = Op(make_cases({}, _FROZEN, _BIAS), _draw_linear, _linear, dtype=input_dtype)
NORM = Op(make_cases({}, _FROZEN, _BIAS | _LAYER), _draw_norm, _norm, dtype=input_dtype)
ACTIVATION = Op(make_cases({}, {}, _EACH), _draw_rows, _activation, dtype=input_dtype)
