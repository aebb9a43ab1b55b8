"""A second write shifts the done flags, so GAE bootstraps across the end of an episode."""

import torch
import toy
from torch import nn
from torch.nn import functional

STEPS, ENVS, GAMMA, LAMBDA = 8, 4, 0.99, 0.95


def train(seed: int, broken: bool) -> None:
    actor = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2))
    critic = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))
    agent = nn.ModuleDict({"actor": actor, "critic": critic})
    toy.initialize(agent, seed)
    optimizer = torch.optim.Adam(agent.parameters(), lr=0.01)
    next_obs, next_done = toy.draw(ENVS, 4), torch.zeros(ENVS)
    for _ in range(toy.UPDATES):
        obs, actions = torch.zeros(STEPS, ENVS, 4), torch.randint(2, (STEPS, ENVS))
        rewards, dones = torch.zeros(STEPS, ENVS), torch.zeros(STEPS, ENVS)
        for t in range(STEPS):
            obs[t], dones[t] = next_obs, next_done
            rewards[t] = actions[t] == (next_obs[:, 0] > 0)
            next_obs, next_done = toy.draw(ENVS, 4), (toy.draw(ENVS) > 0.5).to(obs.dtype)
            if broken:
                dones[t] = next_done  # GAE expects the flag from before the action.
        values = critic(obs).squeeze(-1)
        with torch.no_grad():
            advantages, gae = torch.zeros(STEPS, ENVS), torch.zeros(ENVS)
            next_value, alive = critic(next_obs).squeeze(-1), 1 - next_done
            for t in reversed(range(STEPS)):
                delta = rewards[t] + GAMMA * alive * next_value - values[t]
                advantages[t] = gae = delta + GAMMA * LAMBDA * alive * gae
                next_value, alive = values[t], 1 - dones[t]
            returns = advantages + values
        log_probs = actor(obs).log_softmax(-1).gather(-1, actions[..., None]).squeeze(-1)
        ratio = (log_probs - log_probs.detach()).exp()
        (0.5 * functional.mse_loss(values, returns) - (ratio * advantages).mean()).backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    toy.main(lambda seed: train(seed, broken=False), train)
