"""Train a small convolutional network with torch's checkpoint, as many vision models do.

It needs no download, and it has a fault that nothing in its output gives away. To see it:

    safecheckpoint verify examples/convnet.py
"""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
        self.head = nn.Linear(8, 2)

    def forward(self, images):
        features = checkpoint(self.block, images, use_reentrant=False)
        return self.head(features.mean((2, 3)))


def make_batch(size=32):
    """Noisy images of stripes. The label says whether they run across or down."""
    labels = torch.randint(2, (size,))
    across = (torch.arange(12) % 2).float()[:, None].expand(12, 12)
    images = torch.stack([across, across.T])[labels, None]
    return images + torch.randn(size, 1, 12, 12), labels


model = Net()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
for step in range(1, 101):
    images, labels = make_batch()
    loss = nn.functional.cross_entropy(model(images), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 20 == 0:
        print(f"step {step}: loss {loss.item():.3f}")
