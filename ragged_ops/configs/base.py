"""What every config has in common."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, model_validator


def _dtype_name(value: object) -> str:
    return str(value).removeprefix("torch.")


DType = Annotated[Literal["float32", "bfloat16", "float16", "float64"], BeforeValidator(_dtype_name)]
LogitsDType = Annotated[Literal["float32", "bfloat16", "float16"], BeforeValidator(_dtype_name)]
Positive = Annotated[float, Field(gt=0)]
Size = Annotated[int, Field(gt=0)]


class UnknownFieldError(ValueError):
    def __init__(self, unknown: list[Any], valid: list[str]) -> None:
        super().__init__(unknown, valid)
        self.field = unknown[0]

    def __str__(self) -> str:
        unknown, valid = self.args
        return f"unknown field {', '.join(map(repr, unknown))}; valid fields: {', '.join(valid) or 'none'}"


class StrictModel(BaseModel):
    """A frozen model that answers an unknown field with the valid ones."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, protected_namespaces=()
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_fields(cls, data: Any) -> Any:
        if isinstance(data, dict) and (unknown := [key for key in data if key not in cls.model_fields]):
            raise UnknownFieldError(unknown, sorted(cls.model_fields))
        return data

    def replace(self, **changes: Any) -> Any:
        """A copy with some fields changed. Unlike `model_copy`, it is validated."""
        return self.model_validate({name: getattr(self, name) for name in self.model_fields_set} | changes)


class OpConfig(StrictModel):
    """The fields by which a backend is selected."""

    backend: str = "auto"
    """A backend's name, or "auto" for the best that fits. A named backend never falls back."""
    backend_options: dict[str, JsonValue] = Field(default_factory=dict)
    """Settings of the backend's own. A backend that does not know them does not fit."""
    dtype: DType = "float32"
    """The dtype of the inputs."""
    device: Annotated[str, Field(pattern=r"^[a-z]+(:\d+)?$"), BeforeValidator(str)] = "cpu"
    """The device of the inputs, such as "cpu" or "cuda:1"."""
    batch_invariant: bool = False
    """Require that a row gives the same bits in any batch, at any place, on any number of threads."""

    @property
    def device_type(self) -> str:
        return self.device.partition(":")[0]

    def __hash__(self) -> int:
        # Pydantic's own hash fails on the options, which are a dict.
        return hash((type(self), self.backend, self.dtype, self.device))
