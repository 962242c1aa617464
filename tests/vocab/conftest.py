import pytest

from ragged_ops.modules.logprob import LogProbRegistry

ON_CPU = [
    name
    for name in ("reference", "torch", "native", "triton")
    if "cpu" in (LogProbRegistry.backends[name].devices or ["cpu"])  # triton does, under its interpreter
    and not LogProbRegistry.backends[name].unavailable()  # .ci/run insists on native
]


@pytest.fixture(params=ON_CPU)
def backend(request):
    return request.param


@pytest.fixture(params=ON_CPU[1:])
def tuned(request):
    return request.param
