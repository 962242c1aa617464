import copy
import warnings

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import DataCollatorForSeq2Seq, DataCollatorWithFlattening, Trainer, TrainingArguments

from ragged_ops.integrations.huggingface import HeadError, fuse_head, fuse_loss
from ragged_ops.models.deferred import Deferred
from tests.tiny_models import EXPERTS, VOCAB, id_records, tiny_model, tiny_tokenizer, watch_logits
from tests.training import SETTINGS, Gradients, loss_and_gradients
from tools.sweep_models import outcomes

IDS = torch.randint(3, VOCAB, (2, 6), generator=torch.Generator().manual_seed(0))
LABELS = IDS.masked_fill(torch.arange(6) < torch.tensor([[2], [4]]), -100)
ROUTED = EXPERTS | {"output_router_logits": True, "router_aux_loss_coef": 0.5}
CLOSE = {"atol": 2e-5, "rtol": 1e-4}


def step(model, *args, **inputs):
    torch.manual_seed(0)
    return loss_and_gradients(model, model(*args, **inputs)[0])


@pytest.mark.parametrize("family", ["gemma2", "gpt2", "mamba", "qwen3_moe", "bart", "bert", "gemma3"])
def test_a_sample_of_the_sweep(family):
    sampled = "on logits" if family == "bart" else "fused"  # its config forces an EOS
    assert outcomes(family) == {"fuse_loss": ("fused", ""), "generate": (sampled, "")}


@pytest.mark.parametrize(
    "inputs",
    [
        {"labels": LABELS},
        {"labels": LABELS, "return_dict": False},
        {"labels": LABELS, "num_items_in_batch": 11},
        {"labels": IDS, "shift_labels": LABELS},
        {"labels": IDS, "shift_labels": LABELS.flatten()},
        {"labels": LABELS.clamp(min=0), "ignore_index": 0},
        {"labels": IDS, "shift_labels": LABELS[:, -3:].contiguous(), "logits_to_keep": 3},
    ],
)
def test_the_loss_is_the_models_own_with_its_routers(inputs):
    model = tiny_model("mixtral", **ROUTED).train()
    expected = step(model, IDS, **inputs)
    fuse_loss(model)
    assert_close(step(model, IDS, **inputs), expected, **CLOSE)


def test_the_outputs_are_the_models_own_and_reading_the_logits_makes_them():
    model = tiny_model("mixtral", **ROUTED).train()
    own, tokens = model(IDS, labels=LABELS), model.generate(IDS, max_new_tokens=3, output_router_logits=False)
    with fuse_loss(model):
        outputs = model(IDS, labels=LABELS)
        assert (type(outputs), list(outputs), outputs.logits.step.values) == (type(own), list(own), None)
        assert torch.equal(outputs.logits.argmax(-1), own.logits.argmax(-1))
        assert_close(outputs.aux_loss, own.aux_loss)
        assert torch.equal(model.generate(IDS, max_new_tokens=3, output_router_logits=False), tokens)
        assert torch.equal(model.eval()(IDS, labels=LABELS).logits, own.logits)
        with pytest.raises(HeadError, match="already fused"):
            fuse_head(model)
    assert torch.equal(model.train()(IDS, labels=LABELS).logits, own.logits)


def test_no_tensor_holds_all_the_logits():
    class Largest(TorchDispatchMode):
        numel = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            has_numbers = isinstance(result, torch.Tensor) and not (result.is_meta or isinstance(result, Deferred))
            self.numel = max(self.numel, result.numel() if has_numbers else 0)
            return result

    model, ids = tiny_model("llama", vocab_size=20_000).train(), IDS.repeat(4, 10)
    for fused in (False, True):
        if fused:
            fuse_loss(model)
        with Largest() as largest:
            outputs = model(ids, labels=ids)
            outputs.loss.backward()
        assert (largest.numel < ids.numel() * 20_000 / 2) == fused
    assert outputs.logits.step.values is None


def test_a_batch_with_no_label_gives_zeros():
    fuse_loss(model := tiny_model("llama").train())
    found = step(model, IDS, labels=torch.full_like(IDS, -100))
    assert len(found) == 1 + len(list(model.parameters()))
    assert not any(each.any() for each in found.values())


CHANGES = {
    "lora": lambda model: get_peft_model(model, LoraConfig(target_modules=["lm_head"], init_lora_weights=False)),
    "saved": lambda model: get_peft_model(model, LoraConfig(target_modules=["v_proj"], modules_to_save=["lm_head"])),
    "trainable tokens": lambda model: get_peft_model(
        model, LoraConfig(target_modules=["v_proj"], trainable_token_indices={"lm_head": [3, 5]})
    ),
    "prompt": lambda model: get_peft_model(model, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)),
    "resized": lambda model: model.resize_token_embeddings(VOCAB + 8, mean_resizing=False) and model,
    "replaced": lambda model: model.set_output_embeddings(nn.Linear(32, VOCAB, bias=False)) or model,
    "rescaled": lambda model: setattr(model.config, "logits_scaling", 0.5) or model,
    "copied": lambda model: (copy.deepcopy(model), nn.init.zeros_(model.lm_head.weight))[0],
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_model_may_change_after_it_is_fused(change):
    results = []
    for fuse in (lambda model: None, fuse_loss):
        fuse(model := tiny_model("granite", logits_scaling=4.0).train())
        results.append(step(CHANGES[change](model), IDS, labels=LABELS))
    assert_close(*results, **CLOSE)


def test_a_compiled_model_keeps_its_loss():
    model = tiny_model("llama", num_hidden_layers=1).train()
    expected = step(model, IDS, labels=LABELS)
    fuse_loss(model)
    graphs, counts = [], []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    for _ in range(3):
        assert_close(loss_and_gradients(model, compiled(IDS, labels=LABELS).loss), expected, **CLOSE)
        counts.append(len(graphs))
    assert any("silu" in graph.code for graph in graphs)  # the backbone is still compiled
    assert counts[1] == counts[2]


def with_loss(function):
    model = tiny_model("llama")
    model.loss_function = lambda logits, labels, **_: function(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
    return model


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.Linear(2, 2), "needs a Transformers model"),
        (lambda: tiny_model("llama").model, "with a language-model head"),
        (lambda: tiny_model("llama", is_encoder_decoder=True), "is an encoder-decoder model"),
    ],
)
def test_another_kind_of_model_is_refused_and_nothing_is_changed(build, message):
    model = build()
    with pytest.raises(HeadError, match=message):
        fuse_loss(model)
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss(torch.linspace(1, 2, VOCAB)),
        nn.CrossEntropyLoss(label_smoothing=0.1),
        lambda z, y: nn.functional.cross_entropy(2 * z, y.flip(0), reduction="none").square().sum(),
        lambda z, y: nn.functional.cross_entropy(z, y) + 0.1 * z.logsumexp(1).sum(),
        lambda z, y: nn.functional.nll_loss(z.log_softmax(1), y),
    ],
)
def test_any_loss_of_the_models_is_kept(loss):
    expected = step(model := with_loss(loss).train(), IDS, labels=LABELS)
    fuse_loss(model)
    assert_close(step(model, IDS, labels=LABELS), expected, **CLOSE)


def test_smoothing_reaches_real_logits_or_is_refused():
    model = with_loss(lambda z, y: nn.functional.cross_entropy(z.relu(), y)).train()
    expected = nn.functional.cross_entropy(model(IDS).logits.relu()[:, :-1].mT, IDS[:, 1:], label_smoothing=0.2)
    fuse_loss(model, label_smoothing=0.2)
    assert_close(model(IDS, labels=IDS).loss, expected)
    model.loss_function = lambda logits, **_: logits.sum()
    with pytest.raises(HeadError, match="label_smoothing cannot reach"):
        model(IDS, labels=IDS)


def test_bad_input_is_named_and_leaves_the_model_usable():
    model = tiny_model("llama").train()
    expected = step(model, IDS, labels=LABELS)
    with pytest.raises(ValueError, match="label_smoothing"):
        fuse_loss(model, label_smoothing=2)
    fuse_loss(model)
    with pytest.raises(ValueError, match="batch_size"):
        model(IDS, labels=LABELS[:, 1:])
    with pytest.raises(ValueError, match=str(VOCAB + 5)):
        model(IDS, labels=torch.full_like(IDS, VOCAB + 5))
    assert_close(step(model, IDS, labels=LABELS), expected, **CLOSE)


SAMPLES = [
    {"input_ids": ids, "labels": [-100, -100, *ids[2:]]}
    for ids in (each["prompt_ids"] + each["completion_ids"] for each in id_records((3, *range(1, 17))))
]
RUNS = {
    "accumulation": {},
    "bf16": {"bf16": True},
    "checkpointing": {"gradient_checkpointing": True},
    "reentrant": {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}},
    "packing": {"collator": DataCollatorWithFlattening()},
    "experts": {"build": lambda: tiny_model("mixtral", **ROUTED)},
    "lora": {"build": lambda: CHANGES["lora"](tiny_model("llama")), "label_names": ["labels"]},
}


def trainer_for(
    folder, fuse=None, build=lambda: tiny_model("llama", tie_word_embeddings=True), collator=None, loss=None, **settings
):
    model, gradients = build(), Gradients()
    if fuse is not None:
        fuse_loss(model, **fuse)
    were_real = watch_logits(model, lambda logits: logits.requires_grad)
    trainer = Trainer(
        model,
        TrainingArguments(folder, gradient_accumulation_steps=2, **SETTINGS | settings),
        collator or DataCollatorForSeq2Seq(tiny_tokenizer()),
        SAMPLES,
        SAMPLES[:4],
        callbacks=[gradients],
        compute_loss_func=loss,
        compute_metrics=lambda found: {"right": (found.predictions.argmax(-1) == found.label_ids).sum()},
    )
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history[:-1]]
    return trainer, (losses, gradients.steps), were_real()


@pytest.mark.parametrize("run", RUNS)
def test_trainer_gets_the_stock_losses_and_gradients(run, tmp_path):
    _, expected, stock_logits = trainer_for(tmp_path, **RUNS[run])
    _, found, logits = trainer_for(tmp_path, {}, **RUNS[run])
    assert (stock_logits, logits, len(found[1])) == (True, False, 2)
    assert_close(found, expected, **{"atol": 0.01, "rtol": 0.01} if run == "bf16" else CLOSE)


@pytest.mark.parametrize("share", [0.0, 0.2])
def test_evaluation_and_label_smoothing_equal_trainers_own(share, tmp_path):
    stock, expected, _ = trainer_for(tmp_path, label_smoothing_factor=share)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "this training call has no labels")
        fused, found, logits = trainer_for(tmp_path, {"label_smoothing": share})
        metrics = fused.evaluate()
    assert not logits
    assert_close(found, expected, **CLOSE)
    own = stock.evaluate()
    assert (metrics["eval_loss"], metrics["eval_right"]) == pytest.approx((own["eval_loss"], own["eval_right"]))
    assert_close(fused.predict(SAMPLES[:4]).predictions, stock.predict(SAMPLES[:4]).predictions, **CLOSE)


@pytest.mark.parametrize(
    ("setting", "advice"),
    [
        ({"label_smoothing_factor": 0.2}, "fuse_loss(model, label_smoothing="),
        ({"loss": lambda outputs, labels, **_: outputs.logits.square().mean()}, "fuse_head(model, loss_fn="),
    ],
)
def test_a_setting_that_withholds_the_labels_gets_one_warning(setting, advice, tmp_path, caplog):
    _, expected, _ = trainer_for(tmp_path, **setting)
    _, found, _ = trainer_for(tmp_path, {}, **setting)
    assert [advice in each for each in caplog.messages if "fuse_loss" in each] == [True]
    assert_close(found, expected, atol=0, rtol=0)


@pytest.mark.parametrize("fused_first", [False, True])
def test_trls_own_fused_head_is_left_alone(fused_first):
    from trl.trainer.utils import add_fused_lm_head

    model = tiny_model("llama").train()
    expected = step(model, IDS, labels=LABELS)
    for patch in (fuse_loss, add_fused_lm_head)[:: 1 if fused_first else -1]:
        patch(model)
    assert_close(step(model, IDS, labels=LABELS, fused_lm_head=True), expected, **CLOSE)
    assert_close(step(model, IDS, labels=LABELS), expected, **CLOSE)


def test_smoothing_that_trls_own_head_would_drop_is_refused():
    model = tiny_model("llama").train()
    with fuse_loss(model, label_smoothing=0.3), pytest.raises(HeadError, match="label_smoothing"):
        model(IDS, labels=LABELS, fused_lm_head=True)
