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
LOSS_WEIGHT, BIAS_RATE = 0.01, 0.002
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Layer(nn.Module):
    """Its forward pass returns the output, the balance loss and the experts' loads."""

    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(HIDDEN, EXPERTS, bias=False)
        self.gate_up = nn.Parameter(torch.randn(EXPERTS, HIDDEN, 2 * WIDTH) / HIDDEN**0.5)
        self.down = nn.Parameter(torch.randn(EXPERTS, WIDTH, HIDDEN) / WIDTH**0.5)
        self.bias = nn.Buffer(torch.zeros(EXPERTS))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = self.router(x)
        ids, weights, plan, rows = moekit.route_permute(
            x, logits, TOP_K, score="sigmoid", bias=self.bias
        )
        rows = moekit.experts(rows, plan.offsets, self.gate_up, self.down, transposed=True)
        y = moekit.combine(rows, plan, weights)
        return y, moekit.balance_loss(logits, ids, score="sigmoid"), plan.counts

    def nudge_bias(self, counts: Tensor) -> None:
        moekit.balance_bias(self.bias, counts, BIAS_RATE, out=self.bias)


class Twin(Layer):
    """The same layer without moekit: every expert runs on every token."""

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        scores = self.router(x).sigmoid()
        chosen = functional.one_hot((scores + self.bias).topk(TOP_K).indices, EXPERTS).sum(1)
        gate, up = (x @ self.gate_up).chunk(2, -1)
        results = (functional.silu(gate) * up) @ self.down
        y = torch.einsum("te,eth->th", functional.normalize(scores * chosen, p=1), results)
        counts, mean_scores = chosen.sum(0), functional.normalize(scores, p=1).mean(0)
        return y, EXPERTS * (counts / counts.sum() * mean_scores).sum(), counts

    def nudge_bias(self, counts: Tensor) -> None:
        self.bias += BIAS_RATE * (counts.sum() - EXPERTS * counts).sign()


def train(
    name: str, kind: type[Layer], balance: bool, text: Tensor, steps: int
) -> tuple[Tensor, float]:
    """Returns each step's loss, and at the end the busiest expert's load over the mean load."""
    torch.manual_seed(0)
    embed = nn.Sequential(nn.Embedding(256, 16), nn.Flatten(), nn.Linear(16 * CONTEXT, HIDDEN))
    layer, head = kind(), nn.Linear(HIDDEN, 256)
    optimizer = torch.optim.Adam(nn.ModuleList([embed, layer, head]).to(DEVICE).parameters(), 3e-3)
    losses, loads = [], []
    for _ in trange(steps, desc=name, leave=False):
        windows = text[torch.randint(len(text), (BATCH,))].long().to(DEVICE)
        x = embed(windows[:, :-1])
        y, balance_loss, counts = layer(functional.rms_norm(x, [HIDDEN]))
        loss = functional.cross_entropy(head(x + y), windows[:, -1])
        optimizer.zero_grad()
        (loss + LOSS_WEIGHT * balance_loss if balance else loss).backward()
        optimizer.step()
        if balance:
            layer.nudge_bias(counts)
        losses.append(loss.item())
        loads.append(counts.cpu())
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
    losses, imbalance = train("moekit", Layer, True, text, steps)
    again, _ = train("moekit again", Layer, True, text, steps)
    twin, _ = train("PyTorch twin", Twin, True, text, steps)
    _, unbalanced = train("moekit, no balancing", Layer, False, text, steps)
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
