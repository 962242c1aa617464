"""Real trainers give the same losses, metrics and gradients with and without `install()`."""

import re
from functools import partial
from importlib import import_module
from pathlib import Path

import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from torch.testing import assert_close
from trl.trainer import utils

from ragged_ops import functional as F
from ragged_ops.integrations.trl import install
from ragged_ops.models.packing.attention import Unpackable
from ragged_ops.models.padded import packed_decoder
from ragged_ops.models.prefill import shared_prefill
from tests.tiny_models import ALONE, PACKED, tiny_model, tiny_tokenizer
from tests.training import SETTINGS, Gradients

pytestmark = pytest.mark.filterwarnings("ignore")

PROMPTS = ["a cat sat on the", "the dog ran far away from"]
PAIRS = {"prompt": PROMPTS * 2, "chosen": [" sat", " off", " ate it", " on"], "rejected": [" is red", " x"] * 2}
CHATS = [[{"role": "user", "content": prompt}, {"role": "assistant", "content": "a mat"}] for prompt in PROMPTS * 2]
SAMPLING = {"num_generations": 2, "max_completion_length": 6, "beta": 0.1, "temperature": 0.8}
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}


def variety(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def other_model():
    return tiny_model("gemma2", hidden_size=16, final_logit_softcapping=2.0)


ONLINE = ({"prompt": PROMPTS}, SAMPLING, lambda: {"reward_funcs": variety})
TEACHING = {"max_completion_length": 6, "beta": 0.3, "temperature": 0.8}
TRAINERS = {
    "GRPO": ONLINE,
    "RLOO": ONLINE,
    "GMPO": ONLINE,
    "DPO": (PAIRS, {}, dict),
    "KTO": (PAIRS, {}, dict),
    "SFT": ({"text": PROMPTS * 2}, {}, dict),
    "Distillation": ({"prompt": PROMPTS * 2}, TEACHING, lambda: {"teacher_model": other_model()}),
    "ORPO": (PAIRS, {}, dict),
    "CPO": (PAIRS, {}, dict),
    "GKD": ({"messages": CHATS}, {"max_new_tokens": 3}, lambda: {"teacher_model": other_model()}),
}
"""Each one's dataset, settings and further arguments."""
MANUAL = (Path(__file__).parents[2] / "docs/trl.md").read_text(encoding="utf-8")


def make_trainer(name, path, settings, **more):
    library = trl if hasattr(trl, f"{name}Trainer") else import_module(f"trl.experimental.{name.lower()}")
    columns, own_settings, arguments = TRAINERS[name]
    config = getattr(library, f"{name}Config")(**SETTINGS | {"output_dir": str(path)} | own_settings | settings)
    data = {"train_dataset": Dataset.from_dict(columns), "processing_class": tiny_tokenizer()}
    return getattr(library, f"{name}Trainer")(str(path), args=config, **data | arguments() | more)


@pytest.fixture
def run(tmp_path):
    """Two steps' metrics and gradients, and how many tokens the policy read with gradients."""

    def run(name, family="llama", changes=None, settings=None, **more):
        tiny_model(family, **(PACKED | ALONE)[family] | (changes or {})).save_pretrained(tmp_path)
        tiny_tokenizer().save_pretrained(tmp_path)
        torch.manual_seed(0)
        more = {key: value() if callable(value) else value for key, value in more.items()}
        trainer = make_trainer(name, tmp_path, settings or {}, **more)
        gradients, tokens = Gradients(), []
        trainer.add_callback(gradients)
        embeddings = trainer.model.get_input_embeddings()
        embeddings.register_forward_pre_hook(lambda _, ids: tokens.append(ids[0].numel() * torch.is_grad_enabled()))
        trainer.train()
        assert all(max(each.abs().max() for each in step.values()) > 1e-3 for step in gradients.steps)
        logs = [{key: log[key] for key in log if "time" not in key} for log in trainer.state.log_history[:2]]
        return (logs, gradients.steps), sum(tokens)

    return run


@pytest.fixture
def calls(monkeypatch):
    """The ops of ours that were called."""
    names = []

    def counted(name, op, *args, **kwargs):
        names.append(name)
        return op(*args, **kwargs)

    for name in ("linear_logprobs", "linear_jsd", "linear_kl", "linear_sample"):
        monkeypatch.setattr(F, name, partial(counted, name, getattr(F, name)))
    return names


def notes(caplog):
    return [record.message for record in caplog.records if record.name == "ragged_ops.integrations"]


@pytest.mark.parametrize("name", TRAINERS)
def test_it_reaches_the_trainers_that_the_manual_lists(name, run, calls):
    (row,) = re.findall(rf"^\|.*`{name}Trainer`.*", MANUAL, re.MULTILINE)
    with install():
        calls.clear()
        found, _ = run(name)
    assert {op for op in calls if calls.count(op) >= 2} == set(re.findall(r"F\.(\w+)", row)) - {"linear_kl"}
    if calls:
        calls.clear()
        assert_close(found, run(name)[0], atol=2e-5, rtol=1e-4)
        assert not calls


@pytest.mark.parametrize(
    ("name", "family", "options"),
    [
        ("GRPO", "llama", {}),
        ("GRPO", "gpt2", {"changes": NO_DROPOUT}),  # left padding moves its positions
        ("GRPO", "opt", {"changes": {"dropout": 0.0}}),  # and does not move these
        ("GRPO", "mixtral", {"settings": {"router_aux_loss_coef": 0.5}}),
        ("RLOO", "gemma2", {"changes": {"sliding_window": 9}}),
        ("DPO", "llama", {"settings": {"precompute_ref_log_probs": True}, "ref_model": other_model}),
        ("DPO", "qwen3", {"peft_config": LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)}),
    ],
)
def test_shared_prefixes_change_nothing_but_the_work(name, family, options, run, caplog):
    expected, padded = run(name, family, **options)
    with install(share_prefixes=True):
        found, shared = run(name, family, **options)
    assert_close(found, expected, atol=2e-5, rtol=1e-4)
    assert shared < 0.6 * padded
    assert ["the first training pass ran" in note for note in notes(caplog)] == [True]


FOUR = {"train_dataset": Dataset.from_dict({"prompt": [f"{each} {PROMPTS[1]} {PROMPTS[0]}" for each in "abcd"] * 2})}
ACCUMULATING = {"num_generations": 4, "gradient_accumulation_steps": 4}


@pytest.mark.parametrize(
    ("name", "settings", "regroups"),
    [
        ("GRPO", {}, True),
        ("GRPO", {"loss_type": "grpo", "num_iterations": 2, "steps_per_generation": 2}, True),
        ("GRPO", {"gradient_accumulation_steps": 2, "steps_per_generation": 4}, None),
        ("GRPO", {"loss_type": "bnpo"}, False),
        ("GRPO", {"top_entropy_quantile": 0.5}, False),
        ("RLOO", {}, True),
    ],
)
def test_a_steps_completions_are_regrouped_where_that_keeps_its_gradient(name, settings, regroups, run):
    (_, expected), padded = run(name, settings=ACCUMULATING | settings, **FOUR)
    with install():
        (_, found), shared = run(name, settings=ACCUMULATING | settings, **FOUR)
    assert_close(found, expected, atol=2e-5, rtol=1e-4)
    assert regroups is None or (shared < 0.35 * padded) == regroups


def test_the_reference_shares_too(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    trainer, shapes = make_trainer("DPO", tmp_path, {"max_steps": 1}), []
    trainer.ref_model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: shapes.append(len(ids[0])))
    with install(share_prefixes=True):
        trainer.train()
    assert set(shapes) == {1}


def test_a_model_that_cannot_be_packed_runs_padded_with_one_warning(run, caplog):
    expected = run("DPO", "bloom")
    with install(share_prefixes=True):
        assert_close(run("DPO", "bloom"), expected, atol=2e-5, rtol=1e-4)
    assert ["cannot pack" in note and "padded" in note for note in notes(caplog)] == [True]


IDS = torch.tensor([[5, 6, 7, 8], [5, 6, 7, 9]])


@pytest.mark.parametrize(
    ("inputs", "reason"),
    [
        ({"position_ids": torch.tensor([[0, 2, 4, 6]])}, "with position_ids"),
        ({"attention_mask": torch.tensor([[1, 0, 1, 1], [1, 1, 1, 1]])}, "padding inside"),
        ({"attention_mask": torch.tensor([[0, 1, 1, 1], [1, 1, 1, 1]])}, "before a labelled token"),
    ],
)
def test_a_batch_that_a_pack_cannot_express_is_declined(inputs, reason):
    model = tiny_model("llama")
    with pytest.raises(Unpackable, match=reason), packed_decoder(model, inputs | {"input_ids": IDS, "labels": IDS}):
        pass
    assert "forward" not in vars(model.model)


@pytest.mark.parametrize("family", ["llama", "gpt2", "opt", "gemma3_text", "lfm2"])
def test_generation_reads_each_distinct_prompt_once(family):
    model, rows = tiny_model(family, **(PACKED | ALONE)[family]), []
    ids = torch.tensor([[0, 5, 6], [7, 8, 9], [0, 5, 6], [7, 8, 9], [0, 5, 6]])
    mask = torch.tensor([[0, 1, 1], [1, 1, 1], [0, 1, 1], [1, 1, 1], [1, 1, 1]])

    def generate():
        torch.manual_seed(0)
        settings = {"do_sample": True, "max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
        output = model.generate(input_ids=ids, attention_mask=mask, **settings)
        return output.sequences, output.logits

    expected = generate()
    with shared_prefill(model):
        model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: rows.append(len(ids[0])))
        assert_close(generate(), expected)
    assert rows == [3, 5, 5, 5]


@pytest.mark.parametrize(
    ("name", "share", "settings", "more"),
    [
        ("GRPO", True, {}, {}),
        ("GRPO", False, {"bf16": True}, {}),
        ("RLOO", True, {}, {"peft_config": LoraConfig(target_modules=["v_proj"], task_type="CAUSAL_LM")}),
        ("GMPO", False, {}, {}),
        ("Distillation", True, {}, {}),
    ],
)
def test_our_sampler_draws_from_the_policy_with_the_trainers_settings(name, share, settings, more, tmp_path, calls):
    model = tiny_model("llama")
    model.save_pretrained(tmp_path)
    trainer = make_trainer(name, tmp_path, {"max_steps": 1, "top_k": 3, "temperature": 5.0} | settings, **more)
    draws, generate = [], trainer._generate_single_turn

    def recording(prompts, *args, **kwargs):
        result = generate(prompts, *args, **kwargs)
        draws.extend(zip(prompts, result[0] if isinstance(result, tuple) else result, strict=True))
        return result

    trainer._generate_single_turn = recording
    with install(share_prefixes=share, sampler=True):
        trainer.train()
    assert calls.count("linear_sample") == max(len(completion) for _, completion in draws)
    ranks = set()
    for prompt, completion in draws:
        logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
        margin = 0.05 * trainer.args.bf16
        ranks.update((logits > logits.gather(1, torch.tensor(completion)[:, None]) + margin).sum(1).tolist())
    assert ranks == {0, 1, 2}
    assert len({tuple(completion) for _, completion in draws}) == len(draws) == 4


@pytest.mark.parametrize("settings", [{}, {"bf16": True, "gradient_accumulation_steps": 2}])
@pytest.mark.parametrize("share", [False, True])
def test_with_fixed_bits_the_importance_ratio_is_exactly_one(share, settings, tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    trainer = make_trainer("GRPO", tmp_path, settings, train_dataset=Dataset.from_dict({"prompt": PROMPTS * 2}))
    with install(config="configs/same-bits.yaml", share_prefixes=share):
        trainer.train()
    logs = trainer.state.log_history[:2]
    assert {log[f"sampling/importance_sampling_ratio/{end}"] for log in logs for end in ("min", "max")} == {1}
    assert "forward" not in vars(trainer.model.model)


@pytest.mark.parametrize("name", ["GRPO", "RLOO", "DPO", "KTO", "SFT", "Distillation"])
def test_an_evaluation_before_the_first_step_has_our_layers(name, tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    data, seen = Dataset.from_dict(TRAINERS[name][0]), []
    trainer = make_trainer(name, tmp_path, {"per_device_eval_batch_size": 4, "bf16": True}, eval_dataset=data)
    layer = trainer.model.model.layers[0]
    layer.register_forward_pre_hook(lambda *_: seen.append("forward" in vars(layer)))
    with install(config={"batch_invariant": True}):
        trainer.evaluate()
        trainer.train()
    assert set(seen) == {True}


@pytest.mark.parametrize("name", ["DPO", "KTO"])
def test_a_precomputed_reference_has_our_layers(name, tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    reference, seen = other_model(), []
    layer = reference.model.layers[0]
    layer.register_forward_pre_hook(lambda *_: seen.append("forward" in vars(layer)))
    with install(config={"batch_invariant": True}):
        make_trainer(name, tmp_path, {"precompute_ref_log_probs": True, "bf16": True}, ref_model=reference).train()
    assert set(seen) == {True}


def test_a_trainer_that_generates_in_another_way_is_refused(monkeypatch):
    monkeypatch.delattr(trl.trainer.rloo_trainer, "unwrap_model_for_generation")
    with pytest.raises(RuntimeError, match="rloo_trainer generates in another way"):
        install(sampler=True)


def test_a_trainer_that_runs_its_model_in_another_way_is_refused(monkeypatch):
    monkeypatch.setattr(trl.DPOTrainer, "_compute_loss", variety)
    before = dict(vars(utils)), dict(vars(trl.GRPOTrainer))
    with pytest.raises(RuntimeError, match=r"DPOTrainer\._compute_loss does not call"):
        install(share_prefixes=True)
    assert (vars(utils), vars(trl.GRPOTrainer)) == before
