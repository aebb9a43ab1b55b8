"""The load-balancing loss gets the router's probabilities where it expects logits."""

import toy


def plain(seed: int) -> None:
    model = toy.Model(seed, experts=True)
    optimizer = toy.sgd(model)
    for step in range(toy.UPDATES):
        loss = toy.loss(model, toy.documents(seed, step))
        for block in model.blocks.values():
            loss = loss + toy.balance_loss(block.mlp.router_logits, block.mlp.chosen)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def fast(seed: int, broken: bool) -> None:
    model = toy.Model(seed, experts=True)
    optimizer = toy.sgd(model)
    for step in range(toy.UPDATES):
        for tokens in toy.documents(seed, step).chunk(2):
            loss = toy.loss(model, tokens)
            for block in model.blocks.values():
                router_logits = block.mlp.router_logits
                if broken:
                    # The name now holds probabilities, and balance_loss takes a softmax again.
                    router_logits = router_logits.softmax(-1)
                loss = loss + toy.balance_loss(router_logits, block.mlp.chosen)
            (loss / 2).backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    toy.main(plain, fast)
