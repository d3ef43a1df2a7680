"""Trains a small MoE language model with moekit, beside a twin in plain PyTorch.

The model guesses the next byte of Python's own reference manual, which comes with Python.
Usage: python examples/train.py [STEPS]
"""

import os
import sys
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional
from tqdm import trange

import moekit

CONTEXT, HIDDEN, WIDTH, EXPERTS, TOP_K, BATCH = 8, 64, 64, 8, 2, 512
BALANCING = {"balance_loss": 0.01, "bias_rate": 0.002}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Twin(moekit.nn.MoE):
    """The same block without moekit's operations: every expert runs on every token."""

    def forward(self, x: Tensor) -> Tensor:
        scores = (x @ self.router.T).sigmoid()
        chosen = functional.one_hot((scores + self.bias).topk(TOP_K).indices, EXPERTS).sum(1)
        gate, up = (x @ self.experts.gate_up.mT).chunk(2, -1)
        results = (functional.silu(gate) * up) @ self.experts.down.mT
        self.counts, mean_scores = chosen.sum(0), functional.normalize(scores, p=1).mean(0)
        shares = self.counts / self.counts.sum()
        self.aux_loss = self.balance_loss * EXPERTS * (shares * mean_scores).sum()
        return torch.einsum("te,eth->th", functional.normalize(scores * chosen, p=1), results)

    def update_bias(self) -> Tensor:
        self.bias += self.bias_rate * (self.counts.sum() - EXPERTS * self.counts).sign()
        return self.counts


def train(
    name: str, kind: type[moekit.nn.MoE], balancing: dict[str, float], text: Tensor, steps: int
) -> tuple[Tensor, float]:
    """Returns each step's loss, and at the end the busiest expert's load over the mean load."""
    torch.manual_seed(0)
    embed = nn.Sequential(nn.Embedding(256, 16), nn.Flatten(), nn.Linear(16 * CONTEXT, HIDDEN))
    layer = kind(HIDDEN, WIDTH, EXPERTS, TOP_K, score="sigmoid", **balancing)
    head = nn.Linear(HIDDEN, 256)
    optimizer = torch.optim.Adam(nn.ModuleList([embed, layer, head]).to(DEVICE).parameters(), 3e-3)
    losses, loads = [], []
    for _ in trange(steps, desc=name, leave=False):
        windows = text[torch.randint(len(text), (BATCH,))].long().to(DEVICE)
        x = embed(windows[:, :-1])
        y = layer(functional.rms_norm(x, [HIDDEN]))
        loss = functional.cross_entropy(head(x + y), windows[:, -1])
        optimizer.zero_grad()
        (loss + layer.aux_loss).backward()
        optimizer.step()
        losses.append(loss.item())
        loads.append(layer.update_bias().cpu())
    load = torch.stack(loads[-20:]).float().mean(0)
    curve = "  ".join(f"{part.mean():.3f}" for part in torch.tensor(losses).chunk(5))
    print(f"{name:22} loss {curve}   load {load.round().int().tolist()}")
    return torch.tensor(losses), (load.max() / load.mean()).item()


def main(steps: int) -> int:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)  # for PyTorch's own steps; moekit always repeats
    manual = bytearray(" ".join("".join(topics.values()).split()).encode())
    text = torch.frombuffer(manual, dtype=torch.uint8).unfold(0, CONTEXT + 1, 1)
    print(f"{len(manual):,} bytes of text, {steps} steps, on {DEVICE}")
    losses, imbalance = train("moekit", moekit.nn.MoE, BALANCING, text, steps)
    again, _ = train("moekit again", moekit.nn.MoE, BALANCING, text, steps)
    twin, _ = train("PyTorch twin", Twin, BALANCING, text, steps)
    _, unbalanced = train("moekit, no balancing", moekit.nn.MoE, {}, text, steps)
    gap = ((losses - twin).abs() / twin).max().item()
    busiest = f"busiest expert {imbalance:.2f}x the mean, not {unbalanced:.2f}x"
    checks = {
        "The second run repeats every loss bit for bit": torch.equal(losses, again),
        f"The twin's loss stays within 2% (largest gap {gap:.3%})": gap < 0.02,
        f"Balancing evens the load ({busiest})": imbalance < unbalanced,
    }
    for claim, holds in checks.items():
        print(f"{claim}: {'yes' if holds else 'NO'}")
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 400))
