"""`token_scores` gives the values and gradients of each sequence run alone."""

import gc
import weakref

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.testing import assert_close

from ragged_ops import RaggedBatch
from ragged_ops.integrations.huggingface import fuse_head, token_scores
from ragged_ops.models.packing.attention import packed_attention
from ragged_ops.models.packing.packs import Scored, make_tree
from ragged_ops.models.profile import Profile
from tests.tiny_models import ALONE, EXPERTS, LONGROPE, PACKED, VOCAB, own_logprobs, ragged, tiny_model, watch_rows

A, B, C, D = torch.randint(3, VOCAB - 8, (4, 30), generator=torch.Generator().manual_seed(0)).tolist()
TREE = [
    (A + B + C[:5], 60),
    (D[:7], 0),
    (A + C[:4], 30),
    ([], 0),
    (A + B + D[:3], 25),
    (A[:9], 9),
    (A + B[:20] + D, 30),
    (A + C[:4], 30),
    (A[:12], 2),
]
"""Sequences and their prompts' lengths: nested branches, a twin, a stranger, a stump, and two with nothing to score."""


def gradients(model, logprobs):
    """With a weight for each token, so that a score in the wrong place shows."""
    model.zero_grad()
    (logprobs * torch.linspace(-1, 2, len(logprobs))).mean().backward()
    return {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def assert_as_alone(model, sequences=TREE, oracle=None):
    found = token_scores(model, *ragged(sequences)).logprobs
    found = found, gradients(model, found)
    expected = own_logprobs(oracle or model, sequences)
    assert_close(found, (expected, gradients(oracle or model, expected)), atol=5e-5, rtol=1e-4)


def notes(caplog):
    return [record.message for record in caplog.records if record.name == "ragged_ops.integrations"]


def rows_read(model, sequences):
    hook, sizes = watch_rows(model)
    with hook:
        token_scores(model, *ragged(sequences))
    return sizes


@pytest.mark.parametrize("family", PACKED | ALONE)
def test_family(family, caplog):
    model = tiny_model(family, **(PACKED | ALONE)[family])
    assert_as_alone(model, TREE if family in PACKED else [(A[:8], 3), (A[:6] + B[:4], 3)])
    token_scores(model, *ragged([(A[:3], 1)]))
    assert ["as padded batches" in note for note in notes(caplog)] == [True] * (family in ALONE)


def test_one_row_predicts_several_tokens():
    model, sequences = tiny_model("llama"), [([5, 6, 7], 0), ([5, 6, 8], 0), ([5, 6], 0)]
    scores = token_scores(model, *ragged(sequences))
    assert (scores.batch.host_lengths, scores.targets.tolist()) == ((2, 2, 1), [6, 7, 6, 8, 6])
    assert rows_read(model, sequences) == [2]
    assert_as_alone(model, sequences)


def test_a_shared_row_adds_up_its_gradients():
    model = tiny_model("phi", vocab_size=2, eos_token_id=1)
    with torch.no_grad():
        token_scores(model, *ragged([]))
        model.lm_head.weight.zero_()
        model.lm_head.bias.copy_(torch.tensor([3.0, 1.0]).log())
    loss = -token_scores(model, *ragged([([1, 0], 1), ([1, 0], 1), ([1, 1], 1)])).logprobs.sum()
    loss.backward()
    assert_close((loss.item(), model.lm_head.bias.grad.tolist()), (1.961659, [0.25, -0.25]), atol=1e-6, rtol=0)


@pytest.mark.parametrize(("window", "expected"), [(None, [1, 1.5, 7 / 3, 11 / 3]), (2, [1, 1.5, 3, 5])])
def test_a_branch_attends_to_its_prefix_and_not_to_its_sibling(window, expected):
    from transformers import AttentionInterface, AttentionMaskInterface

    model, pack = tiny_model("llama"), make_tree({0: Scored([1, 2, 4, 0], [3]), 1: Scored([1, 2, 8, 0], [3])})
    v = torch.tensor(pack.ids, dtype=torch.float32).view(1, 1, 4, 1)
    with packed_attention(model, pack, Profile()):
        mask = AttentionMaskInterface()["ragged_ops"](config=model.config, local_size=window)
        found, _ = AttentionInterface()["ragged_ops"](model, 0 * v, 0 * v, v, mask)
    assert_close(found.flatten(), torch.tensor(expected))


def test_the_last_mlp_runs_only_on_rows_that_are_scored():
    model, rows = tiny_model("llama"), []
    model.model.layers[-1].mlp.down_proj.register_forward_pre_hook(lambda _, args: rows.append(args[0].shape[1]))
    token_scores(model, *ragged([(A + B[:3], 30), (A + C[:3], 30)]))
    assert rows[-1] == 5


@pytest.mark.parametrize("order", [(0, 1, 0, 1), (1, 1)])
@pytest.mark.parametrize("checkpoints_at_first", [False, True])
def test_a_last_mlp_that_attention_follows_runs_on_every_row(order, checkpoints_at_first):
    model = tiny_model("llama", num_hidden_layers=len(order)).train()
    model.model.layers = torch.nn.ModuleList(model.model.layers[index] for index in order)
    _, rows = watch_rows(model)
    if checkpoints_at_first:
        model.gradient_checkpointing_enable()
    token_scores(model, *ragged([(A + B, 1), (A + C, 1)]))  # no smaller pack is checked after this one
    for layer in model.model.layers:
        layer.gradient_checkpointing = False
    assert_as_alone(model, [(A + B[:3], 30), (A + C[:3], 30)])
    assert rows[1] == 34  # it is still packed


def test_a_last_mixture_with_no_experts_attribute_routes_every_row():
    model, sequences = tiny_model("jetmoe", head_dim=None, kv_channels=8, **EXPERTS), [(A + B[:3], 30), (A + C[:3], 30)]
    ids, batch = ragged(sequences)
    expected = model(ids.view(2, -1), labels=ids.view(2, -1), output_router_logits=True).aux_loss
    _, rows = watch_rows(model)
    assert_close(token_scores(model, ids, batch, output_router_logits=True).aux_loss, expected)
    assert rows == [36]


def test_each_node_of_the_tree_runs_once():
    scored = [ids for ids, prompt in TREE if len(ids) > prompt]
    nodes = {tuple(ids[:length]) for ids in scored for length in range(1, len(ids))}
    assert rows_read(tiny_model("llama"), TREE) == [len(nodes)]


@pytest.mark.parametrize("window", [None, 120])  # with a window, each branch gets a copy of the shared keys
def test_what_backward_keeps_follows_the_tree(window):
    model = tiny_model("mistral", sliding_window=window)

    def kept(branches):
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            # The first is scored from its start, so that the last layer reads the prompt's rows too.
            scores = token_scores(model, *ragged([([*A * 4, n, 5], 120 if n else 1) for n in range(branches)]))
        assert scores.logprobs.requires_grad
        return sum(storages.values())

    assert kept(60) < 180 / 122 * kept(2)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("phi3", {"original_max_position_embeddings": 4, "rope_parameters": LONGROPE}),
        ("llama", {"max_position_embeddings": 4, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}),
    ],
)
def test_rotary_that_depends_on_the_length(family, changes):
    assert_as_alone(tiny_model(family, **changes), [([5, 6, *ending], 2) for ending in (A[:9], [7], [8, 9, 10], [11])])


def test_a_model_that_goes_wrong_past_a_length_that_no_config_names(caplog):
    model = tiny_model("llama", max_position_embeddings=1024)
    fade = torch.where(torch.arange(2048) < 550, 1, 0.5)[:, None]
    model.model.embed_tokens.register_forward_hook(lambda _, __, output: output * fade[: output.shape[1]])
    assert_as_alone(model, [(A * 18, 530), (B * 18, 530)])
    assert "540 tokens differs" in notes(caplog)[0]


@pytest.mark.parametrize("family", ["gemma2", "gpt2"])
@pytest.mark.parametrize("kind", ["reentrant", "non-reentrant", "wrapper"])
def test_gradient_checkpointing(family, kind):
    no_dropout = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0} if family == "gpt2" else {}
    model = tiny_model(family, **PACKED[family], **no_dropout).train()
    if kind == "wrapper":
        apply_activation_checkpointing(model, check_fn=lambda module: type(module).__name__ in model._no_split_modules)
    else:
        model.gradient_checkpointing_enable({"use_reentrant": kind == "reentrant"})

    def both(logprobs):
        """Two packs and one of the model's own passes are all replayed in one backward."""
        values = torch.cat([logprobs(TREE[:3]), own_logprobs(model, TREE[:1]), logprobs(TREE[3:])])
        return values.detach(), gradients(model, values)

    def state():
        return model.config._attn_implementation, [
            {**x._forward_pre_hooks, **x._forward_hooks} for x in model.modules()
        ]

    before = state()
    found = both(lambda part: token_scores(model, *ragged(part)).logprobs)
    assert_close(found, both(lambda part: own_logprobs(model, part)), atol=5e-5, rtol=1e-4)
    gc.collect()
    assert state() == before


@pytest.mark.parametrize("target", ["v_proj", "lm_head"])
def test_lora(target):
    base = tiny_model("llama").train()
    token_scores(base, *ragged(TREE))
    base.gradient_checkpointing_enable()
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", target_modules=[target], init_lora_weights=False))
    assert_as_alone(model)
    assert_as_alone(base)


def without_dropout(family):
    config = tiny_model(family, **(PACKED | ALONE)[family]).config
    noise = {name: 0.0 for name, value in vars(config).items() if "drop" in name or "jitter" in name}
    return tiny_model(family, **(PACKED | ALONE)[family] | noise).train()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", PACKED | ALONE)
def test_family_with_lora_and_checkpointing(family, reentrant):
    base = without_dropout(family)
    if base.supports_gradient_checkpointing:
        base.gradient_checkpointing_enable({"use_reentrant": reentrant})
    targets = {"mamba": ["in_proj"], "phimoe": ["v_proj"], "llama4_text": ["v_proj"]}.get(family, "all-linear")
    model = get_peft_model(base, LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    assert_as_alone(model, TREE[:3] if family in PACKED else [(A[:8], 3), (A[:6] + B[:2], 3)])


@pytest.mark.parametrize("family", PACKED)
def test_autocast_is_as_near_to_float32_as_the_models_own_forward(family, caplog):
    every_expert = {"num_experts_per_tok": 4} if family == "gpt_oss" else {}  # or rounding picks others, by chance
    model = tiny_model(family, **PACKED[family] | every_expert)

    def run(logprobs, autocast):
        with torch.autocast("cpu", torch.bfloat16, autocast):
            values = logprobs()
        return values.detach(), torch.cat([each.flatten() for each in gradients(model, values).values()])

    found = run(lambda: token_scores(model, *ragged(TREE)).logprobs, True)
    own, exact = (run(lambda: own_logprobs(model, TREE), autocast) for autocast in (True, False))
    for ours, theirs, right in zip(found, own, exact, strict=True):
        assert 0 < (ours - right).norm() < 1.5 * (theirs - right).norm()
    assert not notes(caplog)


def test_the_checks_leave_no_trace_and_dropout_is_shared():
    model = tiny_model("llama", attention_dropout=0.5).train()

    def run(seed):
        torch.manual_seed(seed)
        return token_scores(model, *ragged([(A, 10), (A, 10), (B, 10)])).logprobs.view(3, -1), torch.get_rng_state()

    probed, again, other = run(0), run(0), run(1)
    assert_close(probed, again, atol=0, rtol=0)
    assert torch.equal(probed[0][0], probed[0][1])
    assert not torch.allclose(probed[0], other[0], atol=0.01)
    assert all(each.grad is None for each in model.parameters())
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize("family", ["granite", "bloom"])
def test_options_follow_the_callers_order(family):
    model, (ids, batch) = tiny_model(family, **(PACKED | ALONE)[family]), ragged(TREE)
    temperature = torch.linspace(0.5, 2, batch.num_scored)
    scores = token_scores(model, ids, batch, temperature=temperature, outputs=("entropy",), top_logprobs=2)
    logits = torch.cat([model(torch.tensor([x])).logits[0, max(prompt, 1) - 1 : -1] for x, prompt in TREE if x])
    expected = torch.distributions.Categorical(logits=logits / temperature[:, None])
    assert_close(scores.sum(), batch.scored.sum(expected.log_prob(ids[batch.scored_tokens])))
    assert_close((scores.entropy, scores.top_ids), (expected.entropy(), logits.topk(2).indices))


@pytest.mark.parametrize("family", ["llama", "roberta"])
def test_a_penalty_finds_each_tokens_history_in_the_batch(family):
    model, sequences = tiny_model(family, **(PACKED | ALONE)[family]), [([5, 6, 7, 7, 5], 2), ([5, 6, 7, 7, 7], 3)]
    found = token_scores(model, *ragged(sequences), frequency_penalty=0.5).logprobs
    expected = []
    for ids, prompt in sequences:
        logits = model(torch.tensor([ids])).logits[0]
        for place in range(prompt, len(ids)):
            counts = torch.tensor(ids[prompt:place], dtype=torch.int64).bincount(minlength=VOCAB)
            expected.append((logits[place - 1] - 0.5 * counts).log_softmax(0)[ids[place]])
    expected = torch.stack(expected)
    assert_close((found, gradients(model, found)), (expected, gradients(model, expected)), atol=5e-5, rtol=1e-4)


def test_offsets_are_the_positions():
    model, ids = tiny_model("gpt2"), torch.tensor([A[:6]] * 3)
    scores = token_scores(model, ids.flatten(), RaggedBatch.from_lengths([6] * 3, offsets=[5, 0, 5]))
    logits = model(ids, position_ids=torch.arange(6) + torch.tensor([[5], [0], [5]])).logits[:, :-1]
    assert_close(scores.logprobs, logits.log_softmax(2).gather(2, ids[:, 1:, None]).flatten())


@pytest.mark.parametrize("sequences", [[], [(A, 30)]])
def test_nothing_to_score_gives_zero_gradients(sequences):
    model = tiny_model("llama")
    scores = token_scores(model, *ragged(sequences))
    assert scores.sum().tolist() == [0] * len(sequences)
    scores.logprobs.sum().backward()
    assert not any(each.grad.any() for each in model.parameters())


def test_a_fused_model_is_scored_too_and_no_model_is_kept_alive():
    model = tiny_model("llama")
    fuse_head(model)
    assert_as_alone(model, oracle=tiny_model("llama"))
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    ("ids", "options", "message"),
    [
        ([[5, 6]], {}, r"packed as \[tokens\]"),
        ([5], {}, "past the 1 rows"),
        ([5, VOCAB], {}, "outside the model's vocabulary"),
        ([5, 6], {"temprature": 2}, "temprature"),
    ],
)
def test_bad_input_is_named(ids, options, message):
    model = tiny_model("llama")
    with pytest.raises((ValueError, TypeError), match=message):
        token_scores(model, torch.tensor(ids), RaggedBatch([0, 2]), **options)
    assert_as_alone(model, TREE[:2])
