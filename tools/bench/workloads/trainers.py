"""A whole step of TRL's trainers, with and without our op behind them."""

import random
import tempfile
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import torch

from tools.bench.workload import OURS, add
from tools.bench.workloads.scoring import MODEL

WORDS = ["the", "of", "and", "to", "in", "is", "that", "it", "was", "for"]  # one token each


def text(tokens, seed):
    return "".join(f" {word}" for word in random.Random(seed).choices(WORDS, k=tokens))


def dpo(setting, **settings):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    prompt, completion = setting.size(32, 2), setting.size(96, 2)
    pair = {"prompt": text(prompt, 0), "chosen": text(completion, 1), "rejected": text(completion, 2)}
    config = DPOConfig(per_device_train_batch_size=1, **settings)
    return DPOTrainer(MODEL, args=config, train_dataset=Dataset.from_list([pair]))


def grpo(setting, **settings):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    def reward(completion_ids, **_):
        return [float(sum(ids) % 7) for ids in completion_ids]

    sizes = {"num_generations": 8, "per_device_train_batch_size": 8, "max_completion_length": setting.size(24, 2)}
    prompts = Dataset.from_list([{"prompt": text(setting.size(8, 2), 0)}])
    return GRPOTrainer(MODEL, reward, GRPOConfig(beta=0.04, **sizes, **settings), prompts)


def step(trainer, batch, ours):
    from ragged_ops.integrations.trl import install

    torch.manual_seed(0)  # GRPO samples the same completions in every call
    with install() if ours else nullcontext():
        trainer.training_step(trainer.model, batch, None)
    gradient = trainer.model.model.norm.weight.grad.clone()
    trainer.optimizer.step()
    trainer.model.zero_grad()
    return {"gradient": gradient}


def prepare(setting, make_trainer):
    with tempfile.TemporaryDirectory() as folder, patch("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True):
        trainer = make_trainer(
            setting,
            output_dir=folder,
            report_to="none",
            use_cpu=setting.device.type == "cpu",
            bf16=False,
            activation_checkpointing=False,
            learning_rate=0.0,  # the optimizer does all its work, and every call meets the same weights
        )
    trainer.create_optimizer()
    trainer.current_gradient_accumulation_steps = 1  # which `train` would set
    batch = next(iter(trainer.get_train_dataloader()))
    return {OURS: partial(step, trainer, batch, ours=True), "TRL": partial(step, trainer, batch, ours=False)}


add(
    "trl-dpo",
    "A DPOTrainer step, SmolLM2-135M, a prompt of 32 tokens x 2 completions of 96",
    partial(prepare, make_trainer=dpo),
)
add(
    "trl-grpo",
    "A GRPOTrainer step with sampling, SmolLM2-135M, a prompt of 8 tokens x 8 completions of 24",
    partial(prepare, make_trainer=grpo),
)
