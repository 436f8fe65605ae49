"""Train a small CornerNet-style detector to find the two corners of a shape's bounding box.

    python examples/cornernet.py

The shapes are diamonds, so a corner lies on the background, far from any pixel of its shape. A
convolution sees nothing there. Corner pooling brings it the shape's topmost and leftmost points.
"""

from collections.abc import Callable

import torch
import typer
from torch import nn

from opreg.torch import bottom_pool, left_pool, right_pool, top_pool

SIZE = 32
Pool = Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]


def diamonds(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Noisy images, and the top-left and bottom-right corner of each as `row * SIZE + column`."""
    radii = torch.randint(6, 12, (2, count, 1, 1))
    centres = radii + (torch.rand(2, count, 1, 1) * (SIZE - 2 * radii)).long()
    pixels = torch.stack(torch.meshgrid(torch.arange(SIZE), torch.arange(SIZE), indexing="ij"))
    is_inside = ((pixels[:, None] - centres).abs() / radii).sum(0) <= 1
    images = is_inside[:, None] + 0.1 * torch.randn(count, 1, SIZE, SIZE)
    rows, columns = torch.cat([centres - radii, centres + radii], dim=2).squeeze(3)
    return images, rows * SIZE + columns


def block(inputs: int, outputs: int) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU())


class CornerHead(nn.Module):
    """A heat map for one kind of corner, from what lies along each pixel's column and row."""

    def __init__(self, channels: int, along_columns: Pool, along_rows: Pool) -> None:
        super().__init__()
        self.along_columns, self.along_rows = along_columns, along_rows
        self.for_columns, self.for_rows = block(channels, channels), block(channels, channels)
        self.heat = nn.Sequential(block(channels, channels), nn.Conv2d(channels, 1, 1))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        columns, _ = self.along_columns(self.for_columns(features))
        rows, _ = self.along_rows(self.for_rows(features))
        return self.heat(columns + rows)


class CornerNet(nn.Module):
    """From `[N, 1, H, W]` images to `[N, H*W, 2]` logits: a class per pixel, for each corner."""

    def __init__(self, channels: int = 8) -> None:
        super().__init__()
        self.backbone = block(1, channels)
        self.top_left = CornerHead(channels, top_pool, left_pool)
        self.bottom_right = CornerHead(channels, bottom_pool, right_pool)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features = self.backbone(images)
        heat = torch.cat([self.top_left(features), self.bottom_right(features)], dim=1)
        return heat.flatten(2).transpose(1, 2)


def train(model: nn.Module, steps: int, device: str = "cpu") -> None:
    optimiser = torch.optim.Adam(model.parameters(), lr=0.02)
    for step in range(1, steps + 1):
        images, corners = (tensor.to(device) for tensor in diamonds(16))
        loss = nn.functional.cross_entropy(model(images), corners)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if step % 20 == 0:
            print(f"step {step}: loss {loss.item():.3f}")


@torch.no_grad()
def accuracy(model: nn.Module, device: str = "cpu") -> float:
    """The share of new corners that are found to the pixel."""
    images, corners = (tensor.to(device) for tensor in diamonds(128))
    return (model(images).argmax(1) == corners).float().mean().item()


def main(steps: int = 100, device: str = "cpu") -> None:
    torch.manual_seed(0)
    model = CornerNet().to(device)
    train(model, steps, device)
    compiled = torch.compile(model.eval(), backend="opreg", options={"freeze": True})
    print(f"{accuracy(compiled, device):.0%} of the corners are found to the pixel")


if __name__ == "__main__":
    typer.run(main)
