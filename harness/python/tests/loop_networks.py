"""The seeded loops' own networks, which may draw random numbers as they run."""

import random

import loop_functions
import torch
from torch import nn
from torch.nn import functional

WIDTH, LATENT = 16, 4
NETWORKS = ("mlp", "conv", "lstm", "encoder")
# These draw for each example, with the batch as the first dimension.
EXAMPLE_DRAWS = (
    *("dropout", "channel-dropout", "alpha-dropout", "gaussian-dropout"),
    *("own-dropout", "drop-path"),
)
# These draw once for a batch, or inside one of PyTorch's layers, in a layout of its choice.
BATCH_DRAWS = ("layer-drop", "python-layer-drop", "built-in-dropout")


class OwnActivation(nn.Module):
    fault = ""

    def forward(self, x):
        return loop_functions.Swish.apply(x, self.fault == "activation-backward")


class OwnDropout(nn.Module):
    fault = ""

    def forward(self, x):
        if not self.training:
            return x
        return loop_functions.Dropout.apply(x, 0.2, self.fault == "dropout-backward")


class GaussianDropout(nn.Module):
    def forward(self, x):
        return x * (1 + 0.2 * torch.randn_like(x)) if self.training else x


class ChannelDropout(nn.Dropout1d):
    def forward(self, x):
        return super().forward(x.mT).mT


class DropPath(nn.Module):
    def forward(self, x):
        if not self.training:
            return x
        return x * x.new_empty(len(x), 1, 1).bernoulli_(0.8).div_(0.8)


_DRAWING_LAYERS = {
    "dropout": lambda: nn.Dropout(0.1),
    "channel-dropout": lambda: ChannelDropout(0.1),
    "alpha-dropout": lambda: nn.AlphaDropout(0.1),
    "gaussian-dropout": GaussianDropout,
    "own-dropout": OwnDropout,
    "drop-path": DropPath,
}


class Residual(nn.Module):
    def __init__(self, kind, draws, own_activation):
        super().__init__()
        rate = 0.1 * ("built-in-dropout" in draws)
        self.kind, self.norm = kind, nn.LayerNorm(WIDTH)
        self.mix = {
            "mlp": lambda: nn.Linear(WIDTH, WIDTH),
            "conv": lambda: nn.Conv1d(WIDTH, WIDTH, 3, padding=1),
            "lstm": lambda: nn.LSTM(WIDTH, WIDTH, 1 + (rate > 0), batch_first=True, dropout=rate),
            "encoder": lambda: nn.TransformerEncoderLayer(
                WIDTH, 2, WIDTH, rate, "gelu", batch_first=True
            ),
        }[kind]()
        self.activation = OwnActivation() if own_activation else nn.SiLU()
        self.out = nn.Linear(WIDTH, WIDTH)
        self.drop = nn.Sequential(
            *(make() for name, make in _DRAWING_LAYERS.items() if name in draws)
        )

    def forward(self, x):
        mixed = self.norm(x)
        if self.kind == "conv":
            mixed = self.mix(mixed.mT).mT
        elif self.kind == "lstm":
            with torch.autocast("cpu", enabled=False):  # few CPUs have oneDNN's narrow LSTM
                mixed = self.mix(mixed.to(self.out.weight.dtype))[0]
        else:
            mixed = self.mix(mixed)
        return x + self.drop(self.out(self.activation(mixed)))


class Network(nn.Module):
    """From (B, T, inputs), or from (B, T) tokens, to (B, T, outputs)."""

    def __init__(self, kind, inputs, outputs, draws=(), own_activation=False, tokens=False):
        super().__init__()
        self.draws = draws
        self.stem = (nn.Embedding if tokens else nn.Linear)(inputs, WIDTH)
        self.blocks = nn.ModuleList(Residual(kind, draws, own_activation) for _ in range(2))
        self.head = nn.Linear(WIDTH, outputs)

    def forward(self, x):
        x = self.blocks[0](self.stem(x))
        if not (self.training and self.drops_a_layer()):
            x = self.blocks[1](x)
        return self.head(x)

    def drops_a_layer(self):
        if "layer-drop" in self.draws:
            return torch.rand([]) < 0.3
        return "python-layer-drop" in self.draws and random.random() < 0.3


class Autoencoder(nn.Module):
    def __init__(self, encoder, decoder):
        super().__init__()
        self.encoder, self.decoder = encoder, decoder

    def forward(self, x):
        mean, log_variance = self.encoder(x).chunk(2, -1)
        sample = mean + torch.randn_like(mean) * (0.5 * log_variance).exp()
        return self.decoder(sample), mean, log_variance


class Towers(nn.Module):
    """Gives the (B, B) logits of each first view with each second one."""

    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = first, second
        self.log_scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, first, second):
        first = functional.normalize(self.first(first).mean(1), dim=-1)
        second = functional.normalize(self.second(second).mean(1), dim=-1)
        return self.log_scale.exp() * first @ second.T
