"""Hand-written kernels for a Llama, right or with a planted fault.

As a program, `kernels.py FIRST_SEED COUNT [WAY]...` counts how often each fault is named.
"""

import sys
from collections import Counter
from dataclasses import dataclass
from types import MethodType

import torch
from subjects import make_model
from unattended import check_function, describe

LENGTH = 37


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight, eps, fault):
        inverse = (
            x.float().square().mean(-1, keepdim=True) + (1e-4 if fault == "eps" else eps)
        ).rsqrt()
        context.save_for_backward(x, weight, inverse)
        context.fault = fault
        return (x * inverse * weight).to(x.dtype)

    @staticmethod
    def backward(context, d_out):
        x, weight, inverse = context.saved_tensors
        scaled, d_scaled = x * inverse, d_out.float() * weight
        along = (d_scaled * scaled).mean(-1, keepdim=True) * (context.fault != "no-projection")
        d_x = (d_scaled - scaled * along) * inverse
        if context.fault == "last-tile":
            rows = d_x.view(-1, d_x.shape[-1])
            rows[len(rows) // 32 * 32 :] = 0
        d_weight = (d_out * scaled).flatten(0, -2).sum(0) * (
            1.01 if context.fault == "gain-factor" else 1
        )
        return d_x.to(x.dtype), d_weight.to(weight.dtype), None, None


class SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(context, gate, up, fault):
        context.save_for_backward(gate, up)
        context.fault = fault
        out = torch.nn.functional.silu(gate.float()) * up
        if fault == "beyond-length":
            out[:, 32:] *= 1.1
        return out.to(up.dtype)

    @staticmethod
    def backward(context, d_out):
        gate, up = (each.float() for each in context.saved_tensors)
        sigmoid = gate.sigmoid()
        slope = sigmoid * (1 + gate * (1 - sigmoid) * (context.fault != "sigmoid-for-slope"))
        return (d_out * up * slope).to(d_out.dtype), (d_out * gate * sigmoid).to(d_out.dtype), None


@dataclass(frozen=True)
class Fault:
    module: str
    direction: str
    tokens: str = ""
    needs_twin: bool = False  # since its backward is the derivative of its forward


FAULTS = {
    "no-projection": Fault("model.layers.1.input_layernorm", "backward"),
    "last-tile": Fault("model.layers.1.input_layernorm", "backward", "from row 64 on"),
    "gain-factor": Fault("model.layers.1.input_layernorm", "backward"),
    "eps": Fault("model.layers.1.input_layernorm", "forward", needs_twin=True),
    "sigmoid-for-slope": Fault("model.layers.1.mlp", "backward"),
    "beyond-length": Fault("model.layers.1.mlp", "forward", "from position 32", needs_twin=True),
}


def fuse(model, fault=""):
    """Every layer gets the kernels, and layer 1 the fault."""

    def norm(self, x):
        return RmsNorm.apply(x, self.weight, self.variance_epsilon, self.fault)

    def mlp(self, x):
        return self.down_proj(SwiGlu.apply(self.gate_proj(x), self.up_proj(x), self.fault))

    for number, layer in enumerate(model.model.layers):
        for module, forward in ((layer.input_layernorm, norm), (layer.mlp, mlp)):
            module.forward, module.fault = MethodType(forward, module), fault * (number == 1)
    return model


class OwnModel(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.model, self.head = inner.model, inner.lm_head

    def forward(self, input_ids):
        return self.head(self.model(input_ids, use_cache=False).last_hidden_state)


def train(model, precision="fp32", seed=0, steps=2):
    model = model.bfloat16() if precision == "bf16" else model
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    data = torch.Generator().manual_seed(seed)
    for _ in range(steps):
        for ids in torch.randint(3, 97, (2, 2, LENGTH), generator=data):
            with torch.autocast("cpu", enabled=precision == "autocast"):
                output = model(input_ids=ids)
            logits = getattr(output, "logits", output)[:, :-1].float()
            (torch.nn.functional.cross_entropy(logits.mT, ids[:, 1:]) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()


def llama(fault="", seed=0, fused=True, own=False, **sizes):
    model = make_model(num_hidden_layers=3, **sizes)
    torch.manual_seed(seed)
    with torch.no_grad():
        for each in model.parameters():
            each += 0.02 * torch.randn_like(each)
    model = fuse(model, fault) if fused else model
    return OwnModel(model) if own else model


def check(fault, precision, own=False, seed=0):
    return check_function(lambda: train(llama(fault, seed, own=own), precision, seed), steps=1)


def place_of(result):
    found = result.get("first_divergence") or {}
    return found.get("module"), found.get("direction")


def check_large(fault, precision, seed):
    """On 17M parameters, which are sampled."""
    sizes = {"hidden_size": 512, "intermediate_size": 3200}
    return check_function(
        lambda: train(llama(fault, seed, **sizes), precision, seed), steps=1, may_sample=True
    )


def count_named(way, precision, seeds):
    tally = Counter()
    for name in ["", *(key for key, one in FAULTS.items() if way != "own" or not one.needs_twin)]:
        expected = (FAULTS[name].module, FAULTS[name].direction) if name else (None, None)
        for seed in seeds:
            if way == "sampled":
                result = check_large(name, precision, seed)
            else:
                result = check(name, precision, way == "own", seed)
            right = place_of(result) == expected and (result["verdict"] == "pass") != bool(name)
            right &= ("sampled" in result) == (way == "sampled")
            tally[name or "correct"] += right
            if not right:
                print(name, seed, describe(result))
    return dict(tally)


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:3])
    for way in sys.argv[3:] or ("transformers", "own", "sampled"):
        for precision in ("fp32", "autocast", "bf16"):
            tally = count_named(way, precision, range(first, first + count))
            print(way, precision, tally, "of", count, flush=True)
