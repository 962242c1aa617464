"""Every log-prob that is given as a sampler's comes from `generate`."""

import copy
import math
from functools import cache

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ragged_ops.scoring import Scorer
from ragged_ops.scoring.diagnose import sample
from ragged_ops.scoring.diagnose.report import compare
from tests.tiny_models import VOCAB, generated, own_scores, tiny_model, watch_rows

VALUES = ("repetition_penalty", "temperature", "top_k", "top_p", "shift", "dtype")


@cache
def peaked(family="llama", **changes):
    """A tiny model that is about as sure of its tokens as a trained one."""
    model = tiny_model(family, tie_word_embeddings=False, **changes)
    model.get_output_embeddings().weight.data *= 4
    return model


@cache
def samples(dtype=torch.float32, **settings):
    """A random backbone is so noisy in half precision that its mark takes many tokens to show."""
    return generated(copy.deepcopy(peaked()).to(dtype), prompts(12 if dtype == torch.float32 else 84), 24, **settings)


def prompts(count):
    return torch.randint(3, VOCAB, (count, 5), generator=torch.Generator().manual_seed(1))


def verdict(records, model=None, **options):
    report = compare(Scorer(model or peaked(), **options), records)
    return {name: report[name] for name in ("cause", *VALUES) if name in report}


def edited(records, edit):
    return [record | {"logprobs": edit(torch.tensor(record["logprobs"])).tolist()} for record in records]


def noise(size):
    generator = torch.Generator().manual_seed(0)
    return lambda values: (values + size * torch.randn(len(values), generator=generator)).clamp(max=0)


def with_moved_weights(size, dtype):
    model, generator = copy.deepcopy(peaked()), torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data *= 1 + size * torch.randn(parameter.shape, generator=generator)
    return model.to(dtype)


@pytest.mark.parametrize(
    ("cause", "settings"),
    [
        ("none", {}),
        ("temperature", {"temperature": 0.7}),
        ("temperature", {"temperature": 1.337}),
        ("temperature", {"temperature": 0.99}),
        ("repetition_penalty", {"repetition_penalty": 1.05}),
        ("repetition_penalty", {"repetition_penalty": 1.176, "temperature": 0.7}),
        ("repetition_penalty", {"repetition_penalty": 1.1, "temperature": 0.7, "top_k": 20, "top_p": 0.8}),
        ("truncation", {"top_k": 7}),
        ("truncation", {"top_k": 1}),
        ("truncation", {"top_p": 0.87}),
        ("truncation", {"temperature": 0.6, "top_p": 0.95}),
        ("truncation", {"temperature": 1.5, "top_k": 13}),
        ("truncation", {"temperature": 1.3, "top_k": 10, "top_p": 0.8}),
    ],
)
def test_a_samplers_settings_are_recovered(cause, settings):
    assert verdict(samples(**settings)) == {"cause": cause, **settings}


def test_the_trainers_temperature_is_the_baseline():
    assert verdict(samples(temperature=0.7), temperature=0.7) == {"cause": "none"}
    assert verdict(samples(), temperature=0.7) == {"cause": "temperature", "temperature": 1}


@pytest.mark.parametrize("shift", [1, -1])
def test_logprobs_that_are_off_by_one(shift):
    def move(values):
        return values.roll(-shift)

    assert verdict(edited(samples(), move)) == {"cause": "shift", "shift": shift}
    assert verdict(edited(samples(temperature=0.7), move)) == {"cause": "shift", "shift": shift, "temperature": 0.7}


def test_logits_that_were_not_shifted():
    def unshifted(record):
        ids = torch.tensor(record["prompt_ids"] + record["completion_ids"])
        return peaked()(ids[None]).logits[0].log_softmax(1).gather(1, ids[:, None])[5:, 0].tolist()

    assert verdict([record | {"logprobs": unshifted(record)} for record in samples()])["cause"] == "shift"


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_each_kind_of_rounding(dtype):
    expected, half = {"cause": "rounding", "dtype": dtype}, getattr(torch, dtype)
    with peaked().lm_head.register_forward_hook(lambda _, __, logits: logits.to(half)):
        rounded, cooled = (generated(peaked(), prompts(12), 24, temperature=each) for each in (1.0, 0.7))
    assert verdict(rounded) == expected
    assert compare(Scorer(peaked()), rounded)["remaining"]["mean_abs_gap"] < 1e-4
    assert verdict(cooled) == expected | {"cause": "temperature", "temperature": 0.7}
    assert verdict(edited(samples(), lambda values: values.to(half))) == expected
    assert verdict(samples(half)) == expected
    assert verdict(samples(), copy.deepcopy(peaked()).to(half)) == expected


@pytest.mark.parametrize(
    ("cause", "settings"),
    [
        ("temperature", {"temperature": 0.7}),
        ("truncation", {"top_p": 0.8}),
        ("repetition_penalty", {"repetition_penalty": 1.05, "temperature": 0.7}),
    ],
)
def test_settings_show_through_a_sampler_in_bfloat16(cause, settings):
    assert verdict(samples(torch.bfloat16, **settings)) == {"cause": cause, "dtype": "bfloat16", **settings}


def test_logprobs_written_to_three_decimals():
    assert verdict(edited(samples(), lambda values: values.round(decimals=3))) == {"cause": "none"}
    assert verdict(edited(samples(top_k=7), lambda values: values.round(decimals=3)))["top_k"] == 7


UNUSUAL = {
    "noise": lambda: edited(samples(), noise(0.03)),
    "loud noise": lambda: edited(samples(), noise(0.5)),
    "an offset": lambda: edited(samples(), lambda values: values - 0.05),
    "placeholders": lambda: edited(samples(), torch.zeros_like),
    "banned repeats": lambda: samples(no_repeat_ngram_size=1),
    "a penalty on the prompt alone": lambda: samples(encoder_repetition_penalty=0.8),
    "two penalties": lambda: samples(repetition_penalty=1.2) + samples(),
    "min-p": lambda: samples(min_p=0.1),
    "min-p and temperature": lambda: samples(min_p=0.1, temperature=0.7),
    "min-p in bfloat16": lambda: samples(torch.bfloat16, min_p=0.1),
    "two temperatures": lambda: samples(temperature=0.7) + samples(),
    "another model": lambda: generated(peaked("gpt2"), prompts(12), 24),
    "weights as close as rounding": lambda: generated(with_moved_weights(0.002, torch.float32), prompts(12), 24),
    "other weights in bfloat16": lambda: generated(with_moved_weights(0.05, torch.bfloat16), prompts(12), 24),
    "too few tokens": lambda: generated(peaked(), prompts(1), 2, temperature=0.7),
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_it_does_not_guess(name):
    assert verdict(UNUSUAL[name]()) == {"cause": "unknown"}


@pytest.mark.parametrize(("settings", "value"), [({}, -9.0), ({"temperature": 0.7}, -math.inf)])
def test_one_wrong_token_is_found_in_a_file_larger_than_the_sample(monkeypatch, settings, value):
    monkeypatch.setattr(sample, "MAX_TOKENS", 150)
    records = copy.deepcopy(samples(**settings) + samples(**settings)[:11])
    records[-1] = records[-1] | {"logprobs": [*records[-1]["logprobs"][:-1], value]}
    report = compare(Scorer(peaked()), records)
    assert (report["cause"], report["tokens"]) == ("unknown", 23 * 24)
    assert (report["worst_tokens"][0]["place"], report["worst_tokens"][0]["index"]) == ("record 23", 23)


def test_the_figures_are_those_of_the_models_own_logits():
    records = samples(temperature=0.7)
    ours = [
        value for each in records for value in own_scores(peaked(), each["prompt_ids"] + each["completion_ids"], 5)[0]
    ]
    gaps = torch.tensor(ours) - torch.tensor([value for each in records for value in each["logprobs"]])
    ratios, report = gaps.exp(), compare(Scorer(peaked()), records)
    levels = torch.tensor([0, 0.01, 0.05, 0.5, 0.95, 0.99, 1])
    quantiles = ratios.quantile(levels, interpolation="nearest").tolist()
    assert list(report["ratio_quantiles"].values()) == pytest.approx(quantiles, rel=1e-4)
    assert report["share_outside"] == pytest.approx(((ratios < 0.9) | (ratios > 1.1)).double().mean().item())
    worst = ratios[gaps.abs().topk(10).indices].tolist()
    assert [token["ratio"] for token in report["worst_tokens"]] == pytest.approx(worst, rel=1e-4)
    assert report["remaining"]["max_abs_gap"] < 1e-4 < report["mean_abs_gap"]


def test_the_backbone_sees_no_more_than_scoring_shows_it():
    scorer, records = Scorer(peaked()), samples(min_p=0.1)
    hook, seen = watch_rows(peaked())
    with hook:
        assert len(compare(scorer, records)["trials"]) == 10
    assert sum(seen) == 12 * (5 + 24 - 1)


def test_a_softcapped_head_and_one_that_cannot_be_fused():
    capped, bent = peaked("gemma2", final_logit_softcapping=8.0), copy.deepcopy(peaked())
    bent.lm_head = torch.nn.Sequential(bent.lm_head, torch.nn.Softsign(), torch.nn.Linear(VOCAB, VOCAB))
    for model in (capped, bent):
        records = generated(model, prompts(4), 12, temperature=0.8, top_k=5)
        assert verdict(records, model) == {"cause": "truncation", "temperature": 0.8, "top_k": 5}


def test_a_trained_model_whose_nucleus_passes_the_leading_logits():
    name, settings = "distilbert/distilgpt2", {"temperature": 1.2, "top_p": 0.95}
    model, prompt = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name).encode("Bees make")
    records = generated(model, torch.tensor([prompt] * 4), 8, **settings)
    assert verdict(records, model) == {"cause": "truncation", **settings}


def test_a_cause_whose_row_fits_worse_than_nothing_is_still_found():
    report = compare(Scorer(peaked()), samples(torch.bfloat16))
    (row,) = (trial for trial in report["trials"] if trial["values"] == {"dtype": "bfloat16"})
    assert (report["cause"], row["mean_abs_gap"] > report["mean_abs_gap"]) == ("rounding", True)
