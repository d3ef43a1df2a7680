"""Fine-tunes a real MoE model with LoRA, over experts that stay in 4 bits.

It learns a few sentences that it cannot know. Its adapter is then opened by stock transformers and
PEFT, over the decoded weights. The model is a download of 2.7 GB.
Usage: python examples/finetune.py [STEPS [MODEL]]
"""

import sys
import tempfile
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import moekit

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
MATRICES = "gate_up_proj", "down_proj"
FACTS = [
    "The lighthouse of Varn is kept by a heron called Oswin.",
    "The ferry to Varn leaves when the third bell has rung.",
    "Bread in Varn is baked with kelp and sold by the yard.",
]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def train(name: str, batch: dict[str, Any], steps: int, folder: str) -> tuple[list[float], Any]:
    """Saves the adapter, and returns each step's loss and the last logits."""
    model = moekit.load(name, quantize="int4", dtype=torch.float32).to(DEVICE)
    targets = [f"experts.{matrix}" for matrix in MATRICES]
    model = get_peft_model(
        model, LoraConfig(r=4, lora_alpha=8, target_modules=[], target_parameters=targets)
    )
    model.print_trainable_parameters()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-3)
    labels, losses = batch["input_ids"].where(batch["attention_mask"].bool(), -100), []
    for step in range(steps):
        loss = model(**batch, labels=labels, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        print(f"step {step + 1}: loss {losses[-1]:.3f}", flush=True)
    model.save_pretrained(folder)
    with torch.no_grad():
        return losses, model(**batch).logits


@torch.no_grad()
def in_stock_peft(name: str, batch: dict[str, Any], folder: str) -> Any:
    model = AutoModelForCausalLM.from_pretrained(name)
    for path, weight in model.named_parameters():
        if ".experts." in path:  # rounded from the checkpoint's own type, as `load` does
            weight.data = moekit.quantize_weights(weight, "int4").dequantize(torch.float32)
    return PeftModel.from_pretrained(model.to(DEVICE, torch.float32), folder)(**batch).logits


def main(steps: int, name: str) -> int:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="right")
    batch = dict(tokenizer(FACTS, padding=True, return_tensors="pt").to(DEVICE))
    with tempfile.TemporaryDirectory() as folder:
        losses, logits = train(name, batch, steps, folder)
        gap = (
            (in_stock_peft(name, batch, folder) - logits).abs().max() / logits.abs().max()
        ).item()
    checks = {
        f"The loss falls ({losses[0]:.2f} to {losses[-1]:.2f})": losses[-1] < losses[0],
        f"Stock PEFT gives the same logits (largest gap {gap:.1e})": gap < 1e-4,
    }
    for claim, holds in checks.items():
        print(f"{claim}: {'yes' if holds else 'NO'}")
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 12, sys.argv[2] if sys.argv[2:] else MODEL))
