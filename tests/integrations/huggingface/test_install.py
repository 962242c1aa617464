"""One config in a Transformers model: plain `generate`, the loss, and continuous batching."""

import logging

import pytest
import torch
from torch.testing import assert_close
from transformers import ContinuousBatchingConfig, GenerationConfig

from ragged_ops.backends.torch.head import TorchKernels
from ragged_ops.integrations import huggingface as hf
from ragged_ops.integrations.huggingface.batching import COPY_STEP
from ragged_ops.registry import SelectionError, registries
from tests.tiny_models import own_scores, ragged, tiny_model, watch_logits

PROMPTS = [[1, *range(4 + start, 4 + start + length)] for start, length in ((0, 40), (3, 5), (9, 21), (2, 1))]
SAMPLING = {"do_sample": True, "max_new_tokens": 12, "eos_token_id": -1, "pad_token_id": 0}
REQUESTS = [
    {"seed": 1, "temperature": 0.7, "top_p": 0.9},
    {"seed": 2, "top_k": 5, "repetition_penalty": 1.8},
    {"seed": 3, "temperature": 0},
    {"seed": 2**64 - 1, "min_p": 0.1, "repetition_penalty": 0.7},
]


@pytest.fixture
def model():
    return tiny_model("granite", logits_scaling=2.0)


def engine(**limits):
    return ContinuousBatchingConfig(
        **{"num_blocks": 64, "page_size": 8, "max_batch_tokens": 64} | limits, return_logprobs=True
    )


def alone(model, prompt, seed, temperature=1.0, **settings):
    settings = {"top_k": 0} | SAMPLING | {"eos_token_id": None, "do_sample": temperature > 0} | settings
    out = model.generate(
        torch.tensor([prompt]), seed=[seed], temperature=temperature or 1.0, outputs="logprobs", **settings
    )
    return out.sequences[0, len(prompt) :].tolist(), out.logprobs[0].tolist()


def test_a_file_selects_the_ops_of_generate_the_loss_and_token_scores(model, tmp_path, monkeypatch):
    (tmp_path / "ops.yaml").write_text("sample: {backend: torch}\nlogprob: {backend: torch}")
    ids, calls, own, before = torch.tensor(PROMPTS[:1]), [], TorchKernels.matmul, dict(vars(model))
    monkeypatch.setattr(TorchKernels, "matmul", lambda *call, **more: calls.append(own(*call, **more)))
    loss, made_logits = model(ids, labels=ids).loss, watch_logits(model)
    with hf.install(model, tmp_path / "ops.yaml"):
        for work in (
            lambda: model.generate(ids, do_sample=True, max_new_tokens=2),
            lambda: hf.token_scores(model, *ragged([(PROMPTS[0], 3)])),
            lambda: assert_close(model.train()(ids, labels=ids).loss, loss),
        ):
            calls.clear()
            work()
            assert calls
    assert not made_logits()
    assert vars(model.eval()).keys() == before.keys()


def test_beam_search_is_left_to_transformers(model, caplog):
    call = {"inputs": torch.tensor(PROMPTS[1:2]), "num_beams": 2, "max_new_tokens": 3}
    expected = model.generate(**call)
    with hf.install(model), caplog.at_level(logging.WARNING):
        assert torch.equal(model.generate(**call), expected)
        with pytest.raises(ValueError, match="not beam search"):
            model.generate(**call, seed=1)
    assert "own loop runs" in caplog.text


def test_a_config_that_cannot_run_changes_nothing(model, caplog):
    with pytest.raises(SelectionError, match="runs on cuda, not cpu"):
        hf.install(model, {"sample": {"backend": "triton"}})
    with hf.install(model, {"sample": {"top_p": 0.5}}):
        assert "sample.top_p will not be read" in caplog.text


@pytest.mark.parametrize("op", ["sample", "logprob"])
def test_a_fault_of_the_fused_form_is_found_at_install(model, op, monkeypatch):
    backend = registries()[op].backends["torch"]
    monkeypatch.setattr(backend, "faults", lambda _, config: ["is wrong when fused"] if config.model_dim else [])
    with pytest.raises(SelectionError, match="is wrong when fused"):
        hf.install(model, {op: {"backend": "torch"}})


@pytest.mark.parametrize(
    ("order", "limits"),
    [((0, 1, 2, 3), {}), ((3, 1, 0, 2), {"max_batch_tokens": 7}), ((2, 0, 3, 1), {"num_blocks": 10})],
)
def test_a_request_gets_the_tokens_of_generate_in_any_order_chunk_and_cache(model, order, limits):
    hf.install(model)
    settings = {"generation_config": GenerationConfig(**SAMPLING), "continuous_batching_config": engine(**limits)}
    with model.continuous_batching_context_manager(**settings) as manager:
        for index in order:
            manager.add_request(PROMPTS[index], str(index), **REQUESTS[index])
        results = [manager.get_result(timeout=60) for _ in order]
    for result in results:
        prompt, request = PROMPTS[int(result.request_id)], REQUESTS[int(result.request_id)]
        tokens, logprobs = alone(model, prompt, **request)
        assert result.generated_tokens == tokens
        if request.get("temperature") == 0:
            logprobs = own_scores(model, prompt + tokens, len(prompt))[0]
        assert_close(result.logprobs, logprobs, atol=1e-4, rtol=0)


def test_generate_batch_takes_options_and_its_copies_are_independent(model):
    hf.install(model)
    config = GenerationConfig(**SAMPLING, top_k=20, num_return_sequences=2)
    results = model.generate_batch(PROMPTS[:2], config, engine(), seed=10, temperature=[0.5, 2.0])
    expected = [(0, 10 + COPY_STEP, 0.5), (0, 10, 0.5), (1, 11 + COPY_STEP, 2.0), (1, 11, 2.0)]
    assert [each.generated_tokens for each in results.values()] == [
        alone(model, PROMPTS[index], seed, temperature, top_k=20)[0] for index, seed, temperature in expected
    ]
    made_logits = watch_logits(model, lambda logits: logits.shape[1] < 16)  # Transformers first probes with 16 tokens
    model.generate_batch(PROMPTS[1:2], config, engine())
    assert not made_logits()


def test_a_presence_penalty_counts_each_requests_own_tokens(model):
    hf.install(model)
    results = model.generate_batch(PROMPTS, GenerationConfig(**SAMPLING), engine(), temperature=0, presence_penalty=99)
    assert [len(set(each.generated_tokens)) for each in results.values()] == [12] * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_p": 0}, "top_p"),
        ({"seeds": 1}, "unknown option 'seeds'"),
        ({"seed": 0.5}, "seed must"),
        ({"top_k": [1, 2]}, "2 values for 4"),
    ],
)
def test_a_bad_option_raises_in_the_callers_thread(model, options, message):
    with hf.install(model), pytest.raises(ValueError, match=message):
        model.generate_batch(PROMPTS, GenerationConfig(**SAMPLING), engine(), **options)


def test_a_processor_that_we_do_not_serve_keeps_transformers_sampler(model, caplog):
    config = GenerationConfig(**SAMPLING, suppress_tokens=list(range(1, 96)))
    with hf.install(model):
        assert next(iter(model.generate_batch(PROMPTS[:1], config, engine()).values())).generated_tokens == [0] * 12
        assert "does not serve SuppressTokensLogitsProcessor" in caplog.text
        with pytest.raises(ValueError, match="does not serve"):
            model.generate_batch(PROMPTS[:1], config, engine(), seed=1)
