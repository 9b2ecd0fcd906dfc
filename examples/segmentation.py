"""Trains a small net to find discs and squares in noise: `python examples/segmentation.py`."""

import torch
from torch import Tensor, nn

import foldnorm

SIZE = 32
VOID = 255  # the label of pixels whose class is unknown
GOAL = 0.1


def make_batch(samples: int, device: str) -> tuple[Tensor, Tensor]:
    """Noisy images, and labels: 0 for the background, 1 for a red disc, 2 for a green square."""
    grid = torch.stack(torch.meshgrid([torch.arange(SIZE, device=device)] * 2, indexing="ij"))
    disc, square = grid - SIZE * torch.rand(2, samples, 2, 1, 1, device=device)
    labels = torch.zeros(samples, SIZE, SIZE, dtype=torch.uint8, device=device)
    labels[disc.square().sum(1) < 8**2] = 1
    labels[square.abs().amax(1) < 6] = 2
    images = torch.stack([labels == 1, labels == 2, labels == 0], 1).float()
    images += 0.7 * torch.randn_like(images)
    labels[torch.rand(labels.shape, device=device) < 0.1] = VOID
    return images, labels


def train(device: str, most_steps: int = 300) -> list[float]:
    """Returns each step's loss. It stops at the goal."""
    net = nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 3, 1),
    ).to(device)
    criterion = foldnorm.nn.TanimotoLoss(activation="softmax", ignore_index=VOID, batch=True)
    optimizer = torch.optim.Adam(net.parameters(), lr=3e-3)
    losses: list[float] = []
    for step in range(most_steps):
        images, labels = make_batch(8, device)
        loss = criterion(net(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if step % 10 == 0 or losses[-1] < GOAL:
            print(f"step {step:3}: loss {losses[-1]:.3f}")
        if losses[-1] < GOAL:
            break
    return losses


if __name__ == "__main__":
    torch.manual_seed(0)
    train("cuda" if torch.cuda.is_available() else "cpu")
