"""The seeded loops' rarer updates: PyTorch's other optimizers, own classes, and updates by hand."""

from functools import partial

import torch


class Lion(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for each in (one for one in group["params"] if one.grad is not None):
                mean = self.state[each].setdefault("mean", torch.zeros_like(each))
                each.sub_(mean.lerp(each.grad, 0.1).sign(), alpha=group["lr"])
                mean.lerp_(each.grad, 0.01)


class Lars(torch.optim.Optimizer):
    def __init__(self, parameters, lr, momentum=0.9, weight_decay=0.01, trust=0.1):
        settings = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "trust": trust}
        super().__init__(parameters, settings)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in (each for each in group["params"] if each.grad is not None):
                update = weight.grad
                if weight.dim() > 1:
                    update = update.add(weight, alpha=group["weight_decay"])
                    size, length = weight.norm(), update.norm()
                    ratio = group["trust"] * size / length
                    update = update * torch.where((size > 0) & (length > 0), ratio, 1.0)
                velocity = self.state[weight].setdefault("velocity", torch.zeros_like(weight))
                weight.sub_(velocity.mul_(group["momentum"]).add_(update), alpha=group["lr"])


class OwnAdamW(torch.optim.Optimizer):
    fault = ""

    def __init__(self, parameters, lr, betas=(0.8, 0.95), eps=1e-8, weight_decay=0.1):
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(parameters, settings)

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            first, second = (0.9, 0.999) if self.fault == "ignored-betas" else group["betas"]
            for weight in (each for each in group["params"] if each.grad is not None):
                state, grad = self.state[weight], weight.grad
                if not state:
                    state.update(step=0, m=torch.zeros_like(weight), v=torch.zeros_like(weight))
                state["step"] += 1
                count = state["step"] + (self.fault == "step-count")
                state["m"].mul_(first).add_(grad, alpha=1 - first)
                state["v"].mul_(second).addcmul_(grad, grad, value=1 - second)
                if self.fault != "ignored-decay":
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                scale = (state["v"] / (1 - second**count)).sqrt_().add_(group["eps"])
                weight.addcdiv_(state["m"], scale, value=-group["lr"] / (1 - first**count))
        return loss


class ByHand:
    """No Optimizer: the few lines that a script has after `backward`."""

    def __init__(self, weights, lr, momentum=0.0):
        self.weights, self.lr, self.momentum = weights, lr, momentum
        self.velocities = [torch.zeros_like(each) for each in weights] if momentum else None

    def descend(self, lr):
        for index, weight in enumerate(self.weights):
            if weight.grad is None:
                continue
            if self.momentum:
                velocity = self.velocities[index].mul_(self.momentum).add_(weight.grad)
                weight.data.add_(velocity, alpha=-lr)
            else:
                with torch.no_grad():
                    weight -= lr * weight.grad


class MasterWeights:
    """The fp32 copies that a script keeps of its bf16 weights, for its optimizer to update."""

    def __init__(self, weights):
        self.weights = weights
        self.masters = [each.detach().float().clone().requires_grad_() for each in weights]

    def take_gradients(self):
        for master, weight in zip(self.masters, self.weights, strict=True):
            master.grad = None if weight.grad is None else weight.grad.to(master.dtype, copy=True)

    @torch.no_grad()
    def copy_back(self):
        for master, weight in zip(self.masters, self.weights, strict=True):
            weight.copy_(master)


# Each takes the weights and a learning rate that would suit Adam.
UPDATES = {
    "plain-rmsprop": torch.optim.RMSprop,
    "centered-rmsprop": partial(torch.optim.RMSprop, momentum=0.5, centered=True, eps=1e-6),
    "adadelta": lambda weights, lr: torch.optim.Adadelta(weights, 100 * lr),
    "adagrad": partial(torch.optim.Adagrad, lr_decay=0.01),
    "adamax": partial(torch.optim.Adamax, weight_decay=0.01),
    "nadam": torch.optim.NAdam,
    "radam": partial(torch.optim.RAdam, weight_decay=0.1, decoupled_weight_decay=True),
    "asgd": lambda weights, lr: torch.optim.ASGD(weights, 5 * lr, t0=1),
    "rprop": partial(torch.optim.Rprop, step_sizes=(1e-6, 0.02)),
    "amsgrad": partial(torch.optim.Adam, betas=(0.9, 0.9), amsgrad=True),
    "own-lion": Lion,
    "own-lars": Lars,
    "own-adamw": OwnAdamW,
    "hand-sgd": lambda weights, lr: ByHand(weights, 10 * lr),
    "hand-momentum": lambda weights, lr: ByHand(weights, 2 * lr, 0.9),
}
BY_HAND = {"hand-sgd", "hand-momentum"}
WITHOUT_CLOSURE = {"own-lion", "own-lars", *BY_HAND}
BY_SIGN = {"rprop", "lion", "own-lion"}  # a factor on the gradient changes nothing
# A step of these grows with the gradient, so a larger loss needs a smaller learning rate.
PROPORTIONAL = {"sgd", "nesterov", "asgd", "radam", "own-lars", *BY_HAND}
ADAMW_FAULTS = ("step-count", "ignored-betas", "ignored-decay")
