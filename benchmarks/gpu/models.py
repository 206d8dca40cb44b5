"""The models of the GPU benchmark, written out so that it needs no library but torch."""

import torch
from torch import nn

from treadle.data import Normalize

WORDS, CONTEXT = 8192, 256


def mlp():
    return nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10))


def conv(inputs, outputs, size, stride=1):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)


def small_cnn():
    features = *conv(1, 32, 3), nn.ReLU(), nn.MaxPool2d(2), *conv(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)
    head = nn.Flatten(), nn.Linear(64 * 7 * 7, 128), nn.ReLU(), nn.Dropout(0.25), nn.Linear(128, 10)
    return nn.Sequential(Normalize(0.5, 0.25), *features, *head)


class Residual(nn.Module):
    def __init__(self, inputs, width, stride, is_bottleneck):
        super().__init__()
        self.outputs = 4 * width if is_bottleneck else width
        if is_bottleneck:
            parts = conv(inputs, width, 1), conv(width, width, 3, stride), conv(width, self.outputs, 1)
        else:
            parts = conv(inputs, width, 3, stride), conv(width, width, 3)
        self.body = nn.Sequential(*(layer for part in parts for layer in (*part, nn.ReLU(inplace=True))))[:-1]
        keeps_shape = stride == 1 and inputs == self.outputs
        self.shortcut = nn.Identity() if keeps_shape else nn.Sequential(*conv(inputs, self.outputs, 1, stride))

    def forward(self, x):
        return (self.body(x) + self.shortcut(x)).relu_()


def resnet(depth, classes, *, small_images=False):
    """For small images it begins with a 3x3 convolution and no pooling, as is usual on CIFAR."""
    stem = [*conv(3, 64, 3), nn.ReLU()] if small_images else [*conv(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    blocks, channels = [], 64
    for stage, count in enumerate({18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}[depth]):
        for number in range(count):
            blocks.append(Residual(channels, 64 * 2**stage, 2 if stage and not number else 1, depth == 50))
            channels = blocks[-1].outputs
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)
    return nn.Sequential(Normalize(0.5, 0.25), *stem, *blocks, *head).to(memory_format=torch.channels_last)


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.mix = heads, nn.Linear(width, width)
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width), nn.Dropout(0.1)
        )

    def forward(self, x):
        query, key, value = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    """10 million parameters."""

    def __init__(self, width=320, layers=6, heads=5):
        super().__init__()
        self.words = nn.Parameter(0.02 * torch.randn(WORDS, width))
        self.places = nn.Parameter(0.02 * torch.randn(CONTEXT, width))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)), nn.LayerNorm(width))

    def forward(self, tokens):
        states = self.blocks(nn.functional.embedding(tokens, self.words) + self.places[: tokens.shape[1]])
        return nn.functional.linear(states, self.words)


class LSTM(nn.Module):
    """With dropout between its layers, which cuDNN does."""

    def __init__(self, width=512):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, width), nn.Linear(width, WORDS)
        self.lstm = nn.LSTM(width, width, 2, batch_first=True, dropout=0.2)

    def forward(self, tokens):
        return self.head(self.lstm(self.words(tokens))[0])
