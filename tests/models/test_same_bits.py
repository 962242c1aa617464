"""With `batch_invariant`, a token's log-prob has the same bits in every sampler, in training and in the scorer."""

from copy import deepcopy

import pytest
import torch
from torch.testing import assert_close
from transformers import ContinuousBatchingConfig, GenerationConfig

from ragged_ops.backends.native.backend import NativeBackend
from ragged_ops.integrations import huggingface as hf
from ragged_ops.scoring import Scorer
from tests.tiny_models import EXPERTS, LONGROPE, own_logprobs, ragged, tiny_model

pytestmark = pytest.mark.skipif(bool(NativeBackend.unavailable()), reason="the native kernels are not built")

WINDOW = {"sliding_window": 9}
FAMILIES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "mistral": WINDOW,
    "gemma3_text": WINDOW | {"layer_types": ["sliding_attention", "full_attention"]},
    "phi3": {},
    "olmo2": {},
    "gpt2": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "norm_topk_prob": True},
    "gpt_oss": EXPERTS | WINDOW,
}
PROMPTS = [list(range(5, 35)), list(range(5, 35)), [*range(5, 20), 77, 78], [9]]
SEEDS, NEW = [1, 2, 3, 4], 10
SAMPLING = {"do_sample": True, "temperature": 0.8, "top_k": 0, "max_new_tokens": NEW, "pad_token_id": 0}


def same_bits(actual, expected):
    assert_close(actual, expected, atol=0, rtol=0)


def generate(model, prompts, seeds, **settings):
    ids = torch.tensor([[0] * (max(map(len, prompts)) - len(each)) + each for each in prompts])
    settings = SAMPLING | {"eos_token_id": None, "outputs": "logprobs"} | settings
    out = model.generate(ids, attention_mask=(ids != 0).long(), seed=seeds, **settings)
    return out.sequences[:, -NEW:].tolist(), out.logprobs


def build(family, dtype, lora=False):
    model = tiny_model(family, intermediate_size=40, **FAMILIES[family]).to(dtype)
    if not lora:
        return model
    from peft import LoraConfig, get_peft_model  # the check on a GPU runs without it

    return get_peft_model(model, LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False)).eval()


@pytest.mark.parametrize(("dtype", "lora"), [(torch.float32, False), (torch.bfloat16, False), (torch.bfloat16, True)])
@pytest.mark.parametrize("family", FAMILIES)
def test_samplers_trainer_and_scorer_agree(family, dtype, lora):
    model = build(family, dtype, lora)
    hf.install(model, batch_invariant=True)
    tokens, logprobs = generate(model, PROMPTS, SEEDS)
    same_bits(generate(model, PROMPTS[2:3], SEEDS[2:3])[1], logprobs[2:3])

    engine = ContinuousBatchingConfig(num_blocks=64, page_size=8, max_batch_tokens=13, return_logprobs=True)
    results = model.generate_batch(PROMPTS, GenerationConfig(**SAMPLING, eos_token_id=-1), engine, seed=SEEDS)
    same_bits(torch.tensor([each.logprobs for each in results.values()]), logprobs)

    sequences = [(prompt + completion, len(prompt)) for prompt, completion in zip(PROMPTS, tokens, strict=True)]
    trained = hf.token_scores(model, *ragged(sequences), temperature=0.8).logprobs
    assert trained.requires_grad
    same_bits(trained.view(-1, NEW), logprobs)
    same_bits(hf.token_scores(model, *ragged(sequences[1:2]), temperature=0.8).logprobs, logprobs[1])

    records = [{"prompt_ids": ids[:prompt], "completion_ids": ids[prompt:]} for ids, prompt in sequences]
    scored = [each["scores"]["token_logprobs"] for each in Scorer(model, temperature=0.8).score(records)]
    same_bits(torch.tensor(scored), logprobs)


@pytest.mark.parametrize("family", FAMILIES)
def test_values_and_gradients_are_as_close_to_float64_as_the_stock_models(family):
    sequences = [([*prompt, 40, 41, 42 + index], 1) for index, prompt in enumerate(PROMPTS)]

    def run(model, score):
        logprobs = score(model)
        return logprobs.detach().double(), torch.cat(
            [each.flatten() for each in torch.autograd.grad(logprobs.sum(), list(model.parameters()))]
        ).double()

    for dtype in (torch.float32, torch.bfloat16):
        stock = build(family, dtype)
        exact, ours = deepcopy(stock).double(), deepcopy(stock)
        exact.set_experts_implementation("eager")
        hf.install(ours, batch_invariant=True)
        right, theirs = (run(each, lambda model: own_logprobs(model, sequences)) for each in (exact, stock))
        found = run(ours, lambda model: hf.token_scores(model, *ragged(sequences)).logprobs)
        for actual, other, expected in zip(found, theirs, right, strict=True):
            assert (actual - expected).norm() <= 1.5 * (other - expected).norm()


def test_threads_a_static_cache_greedy_decoding_and_checkpointing_change_no_bit():
    model, threads = build("llama", torch.float32), torch.get_num_threads()
    hf.install(model, batch_invariant=True)
    expected = generate(model, PROMPTS, SEEDS)
    try:
        torch.set_num_threads(3)
        same_bits(generate(model, PROMPTS, SEEDS), expected)
    finally:
        torch.set_num_threads(threads)
    for settings in ({"cache_implementation": "static"}, {"use_cache": False}):
        same_bits(generate(model, PROMPTS, SEEDS, **settings), expected)

    ids = torch.tensor(PROMPTS[:1])
    greedy = model.to(torch.bfloat16).generate(ids, max_new_tokens=4, eos_token_id=None, outputs="raw_logprobs")
    batch = ragged([(greedy.sequences[0].tolist(), 30), (PROMPTS[2], 3)])
    plain = hf.token_scores(model.train(), *batch).logprobs
    same_bits(plain[:4], greedy.raw_logprobs[0])
    model.gradient_checkpointing_enable()
    grads = (
        torch.autograd.grad(each.sum(), list(model.parameters()))
        for each in (plain, hf.token_scores(model, *batch).logprobs)
    )
    same_bits(*grads)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("settings", [{}, {"top_k": 0, "top_p": 0.9, "repetition_penalty": 1.2}, {"top_k": 0}])
def test_a_replay_has_the_bits_of_its_draws_after_cuts_and_bans(settings, dtype, device):
    model = build("llama", dtype).to(device)
    hf.install(model, batch_invariant=True)
    usual = {"do_sample": True, "temperature": 0.7, "min_new_tokens": 6, "max_new_tokens": 6, "outputs": "logprobs"}
    out = model.generate(torch.tensor(PROMPTS[:1], device=device), num_return_sequences=4, **usual | settings)
    token_ids, batch, options = out.replay()
    same_bits(hf.token_scores(model, token_ids, batch, **options).logprobs, out.logprobs.flatten())


def test_the_check_passes_in_training_with_checkpointing_on():
    model = build("llama", torch.float32).train()
    model.gradient_checkpointing_enable()
    hf.install(model, batch_invariant=True)
    batch = ragged([(PROMPTS[0], 3), (PROMPTS[2], 3)])
    same_bits(hf.token_scores(model, *batch).logprobs, hf.token_scores(model.eval(), *batch).logprobs)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_that_is_refilled_in_place_is_read_again(mode):
    model, ids = build("llama", torch.float32), torch.tensor(PROMPTS[:1])
    hf.install(model, batch_invariant=True)
    with mode():
        mask = torch.ones(1, 1, 30, 30, dtype=torch.bool).tril()
        model(ids, attention_mask=mask)
        mask[..., 15:, :15] = False
        same_bits(model(ids, attention_mask=mask).logits, model(ids, attention_mask=mask.clone()).logits)


def test_a_step_that_is_not_covered_is_named():
    model = build("llama", torch.float32)
    hf.install(model, batch_invariant=True)
    generate(model, PROMPTS, SEEDS)
    model.model.layers[1].mlp.register_forward_hook(lambda _, __, out: out * (1 + 1e-6 * out.shape[1]))
    with pytest.raises(ValueError, match=r"model\.layers\.1\.mlp \(LlamaMLP\) gives other bits in a padded batch"):
        generate(model, PROMPTS, SEEDS)


def test_a_rotary_that_depends_on_the_batch_is_refused_past_its_threshold():
    model = tiny_model("llama", rope_parameters=LONGROPE | {"original_max_position_embeddings": 32})
    hf.install(model, batch_invariant=True)
    with pytest.raises(ValueError, match="past 32 tokens its rotary"):
        generate(model, PROMPTS, SEEDS)


@pytest.mark.parametrize(("family", "is_used"), [("llama", True), ("cohere", False)])
def test_a_section_puts_its_op_in_the_layers_if_that_gives_the_models_results(family, is_used, caplog, monkeypatch):
    from ragged_ops.backends.torch.rotary import TorchRotary

    model, ids, calls, own = tiny_model(family), torch.tensor(PROMPTS[:2]), [], TorchRotary.apply_tables
    monkeypatch.setattr(TorchRotary, "apply_tables", lambda *call: calls.append(hf.is_checking()) or own(*call))
    expected = model(ids).logits
    with hf.install(model, {"rotary": {"backend": "torch"}, "linear": {"backend": "onednn"}}):
        assert_close(model(ids).logits, expected, atol=1e-4, rtol=0)
    assert (False in calls, "layers run as they are" not in caplog.text) == (is_used, is_used)
    same_bits(model(ids).logits, expected)
