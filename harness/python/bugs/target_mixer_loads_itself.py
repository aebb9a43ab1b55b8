"""QMIX's target mixer loads its own weights at each sync, so it never changes."""

import copy

import torch
import toy
from torch import Tensor, nn
from torch.nn import functional

BATCH, AGENTS, OBS, ACTIONS, GAMMA, SYNC_EVERY = 16, 3, 4, 5, 0.99, 2


class Mixer(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.weights = nn.Linear(AGENTS * OBS, AGENTS)
        self.value = nn.Linear(AGENTS * OBS, 1)

    def forward(self, q: Tensor, state: Tensor) -> Tensor:
        return (self.weights(state).abs() * q).sum(-1) + self.value(state).squeeze(-1)


def train(seed: int, broken: bool) -> None:
    agent, mixer = nn.Sequential(nn.Linear(OBS, 16), nn.Tanh(), nn.Linear(16, ACTIONS)), Mixer()
    model = nn.ModuleDict({"agent": agent, "mixer": mixer})
    toy.initialize(model, seed)
    target_agent, target_mixer = copy.deepcopy(agent), copy.deepcopy(mixer)
    optimizer = torch.optim.RMSprop(model.parameters(), lr=0.005)
    for step in range(toy.UPDATES):
        obs, next_obs = toy.draw(BATCH, AGENTS, OBS), toy.draw(BATCH, AGENTS, OBS)
        actions = torch.randint(ACTIONS, (BATCH, AGENTS, 1))
        rewards = 1 + obs[..., 0].mean(-1)
        with torch.no_grad():
            best = target_agent(next_obs).amax(-1)
            targets = rewards + GAMMA * target_mixer(best, next_obs.flatten(1))
        q = agent(obs).gather(-1, actions).squeeze(-1)
        functional.mse_loss(mixer(q, obs.flatten(1)), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
        if (step + 1) % SYNC_EVERY == 0:
            target_agent.load_state_dict(agent.state_dict())
            target_mixer.load_state_dict((target_mixer if broken else mixer).state_dict())


if __name__ == "__main__":
    toy.main(lambda seed: train(seed, broken=False), train)
