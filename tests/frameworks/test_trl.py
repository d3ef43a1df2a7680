"""TRL's trainers on a packed model with adapters on its experts."""

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from small_models import COMMON, small_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

import moekit

WORDS = [f"w{number}" for number in range(COMMON["vocab_size"])]
TEXTS = [" ".join(WORDS[first : first + 9]) for first in range(3, 11)]


@pytest.fixture
def given(tmp_path):
    torch.manual_seed(0)
    small_model("qwen3_moe", moe_intermediate_size=32).save_pretrained(tmp_path / "floats")
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return {
        "model": moekit.load(tmp_path / "floats", quantize="int4"),
        "processing_class": PreTrainedTokenizerFast(
            tokenizer_object=words, pad_token="w0", eos_token="w2"
        ),
        "peft_config": LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM"),
    }


def options(tmp_path):
    quiet = dict(use_cpu=True, report_to="none", disable_tqdm=True, logging_steps=1)
    return dict(output_dir=tmp_path / "run", learning_rate=1e-2, max_steps=4, save_steps=2, **quiet)


def assert_experts_learn(trainer):
    trainer.train()
    second = [
        p
        for name, p in trainer.model.named_parameters()
        if "experts" in name and "lora_B.default" in name
    ]
    assert len(second) == 4 and all(p.any() and p.isfinite().all() for p in second)
    assert any(name.endswith(".codes") for name in trainer.model.state_dict())


def test_sft(given, tmp_path):
    data = Dataset.from_dict({"text": TEXTS})
    trainer = SFTTrainer(**given, args=SFTConfig(**options(tmp_path)), train_dataset=data)
    assert_experts_learn(trainer)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < losses[0]


def test_grpo(given, tmp_path):
    def reward(completions, **_):
        return [float(text.count("1")) for text in completions]

    settings = GRPOConfig(**options(tmp_path), num_generations=4, max_completion_length=6, beta=0.1)
    data = Dataset.from_dict({"prompt": TEXTS})
    assert_experts_learn(
        GRPOTrainer(**given, reward_funcs=reward, args=settings, train_dataset=data)
    )
