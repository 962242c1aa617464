"""Errors as people read them."""

from collections.abc import Mapping
from typing import Any


def describe_problem(problem: Mapping[str, Any], *parents: str) -> str:
    """One of the problems in a Pydantic error, as "logprob.temperature: Input should be ...; got 0"."""
    message: str = problem["msg"].removeprefix("Value error, ")
    if problem["type"] not in ("value_error", "missing"):
        message += f"; got {problem['input']!r:.80}"
    place = ".".join([*parents, *map(str, problem["loc"])])
    return f"{place}: {message}" if place else message


def describe_error(error: Exception) -> str:
    """An error's message, without Pydantic's links and type codes or an OS error's number."""
    from pydantic import ValidationError  # not at the top, where the CLI's help would wait for it

    if isinstance(error, ValidationError):
        return "\n".join(describe_problem(problem) for problem in error.errors())
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)
