"""Loops as people write them, judged as `check -- COMMAND` judges them."""

from functools import partial

import pytest
import torch
import transformers
from own_models import SmallGPT, classifier
from small_loop import adamw, check_loop, expect, outside, own_loss, shifted
from subjects import VOCABULARY, make_model
from torch import nn
from torch.nn import functional
from unattended import check_function


def each_gradient(change):
    return lambda model: [change(each.grad, each) for each in model.parameters()]


def in_two_calls(model, ids):
    logits = model.lm_head(model.model(ids).last_hidden_state)
    return functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def with_masks_by_layer(model, ids):
    causal = torch.ones(10, 10, dtype=torch.bool).tril()
    masks = {"full_attention": causal, "sliding_attention": causal.triu(-3)}
    return model(
        ids, {key: each.expand(3, 1, -1, -1) for key, each in masks.items()}, labels=ids
    ).loss


def left_padded(model, ids):
    mask = (torch.arange(10) >= torch.tensor([[0], [2], [4]])).long()
    return model(ids * mask, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100)).loss


def by_sequence(model, ids):
    counted = torch.arange(9) >= torch.tensor([[1], [3], [6]])
    losses = functional.cross_entropy(model(ids).logits[:, :-1].mT, ids[:, 1:], reduction="none")
    return ((losses * counted).sum(1) / counted.sum(1)).mean()


def library_model(kind, family, **sizes):
    return lambda: kind.from_config(
        transformers.AutoConfig.for_model(family, vocab_size=VOCABULARY, **sizes)
    ).train()


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = make_model()

    def forward(self, ids):
        return own_loss(self.inner, ids)


def compiled(model):
    return torch.compile(model, backend="aot_eager", fullgraph=True)


BERT = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
RIGHT_LOOPS = {
    "own model": ({"loss": shifted, "build": partial(SmallGPT, VOCABULARY, dropout=0.1)}, "own"),
    "own model that gives its loss alone": (
        {"loss": shifted, "build": partial(SmallGPT, VOCABULARY, gives="loss")},
        "own",
    ),
    "own model, compiled": (
        {"loss": shifted, "build": lambda: compiled(SmallGPT(VOCABULARY, dropout=0.1))},
        "own",
    ),
    "compiled, loss outside": (
        {
            "loss": outside(functional.cross_entropy),
            "build": lambda: compiled(make_model(use_cache=False)),
        },
        "reference",
    ),
    "body and head called apart": ({"loss": in_two_calls}, "pristine"),
    "wrapper": ({"loss": lambda model, ids: model(ids), "build": Wrapper}, "reference"),
    "masks by layer": (
        {
            "loss": with_masks_by_layer,
            "build": partial(
                make_model, "gemma3_text", head_dim=8, sliding_window=4, sliding_window_pattern=2
            ),
        },
        "reference",
    ),
    "left padding": ({"loss": left_padded}, "pristine"),
    "left padding, learned positions": (
        {"loss": left_padded, "build": partial(make_model, "gpt2")},
        "pristine",
    ),
    "mean over sequences": ({"loss": by_sequence}, "reference"),
    "soft targets": (
        {
            "loss": outside(
                lambda x, y: functional.cross_entropy(
                    x, 0.9 * functional.one_hot(y, VOCABULARY) + 0.1 / VOCABULARY
                )
            )
        },
        "pristine",
    ),
    "masked language model": (
        {
            "loss": lambda model, ids: (
                model(
                    ids.masked_fill(torch.arange(10) % 3 == 0, 1),
                    labels=ids.masked_fill(torch.arange(10) % 3 != 0, -100),
                ).loss
            ),
            "build": library_model(transformers.AutoModelForMaskedLM, "bert", **BERT),
        },
        "pristine",
    ),
    "encoder and decoder": (
        {
            "build": library_model(
                transformers.AutoModelForSeq2SeqLM,
                "t5",
                d_model=16,
                d_kv=8,
                d_ff=16,
                num_layers=1,
                num_heads=2,
                decoder_start_token_id=0,
            )
        },
        "pristine",
    ),
    "log-probabilities as the output": (
        {
            "loss": lambda model, ids: functional.nll_loss(
                model(torch.randn(3, 2, 8)), ids[:, 0] % 5
            ),
            "build": lambda: nn.Sequential(classifier(5), nn.LogSoftmax(-1)),
        },
        "own",
    ),
    "classifier with batch norm": (
        {
            "loss": lambda model, ids: functional.cross_entropy(
                model(torch.randn(3, 2, 8)), ids[:, 0] % 2
            ),
            "build": partial(classifier, 2),
        },
        "own",
    ),
}


@pytest.mark.mostly_long
@pytest.mark.parametrize("name", RIGHT_LOOPS)
def test_a_loop_passes_and_fails_without_its_division(name):
    loop, oracle = RIGHT_LOOPS[name]
    result = expect(check_loop(**loop), "pass")
    assert result["oracle"]["model"] == oracle
    assert result["resolution"]["gradient"] < 1e-3
    expect(check_loop(**loop, divisor=1), "fail", "2.000 times too large")


def clip_globally(model):
    norm = torch.stack([each.grad.norm() for each in model.parameters()]).norm()
    each_gradient(lambda g, _: g.mul_(min(1, 0.25 / (norm + 1e-6))))(model)


def clip_rows(gradient, weights):
    def norms(x):
        return x.norm(dim=-1, keepdim=True)

    gradient.mul_(
        (0.01 * norms(weights).clamp(min=1e-3) / norms(gradient).clamp(min=1e-6)).clamp(max=1)
    )


def with_clipping_hooks():
    model = make_model()
    for each in model.parameters():
        each.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return model


OWN_CLIPPINGS = {
    "norm": {"before": clip_globally},
    "value": {"before": each_gradient(lambda g, _: g.clamp_(-0.003, 0.003))},
    "each tensor": {"before": each_gradient(lambda g, _: g.mul_(min(1, 0.02 / g.norm())))},
    "adaptive": {"before": each_gradient(clip_rows)},
    "hooks": {"build": with_clipping_hooks, "parts": 1},
}


@pytest.mark.mostly_long
@pytest.mark.parametrize("name", OWN_CLIPPINGS)
def test_clipping_in_ones_own_code_is_recognised(name):
    result = expect(check_loop(**OWN_CLIPPINGS[name]), "pass")
    assert any("own code clips" in each for each in result["notices"])


def clip_by_half_the_norm(model):
    norm = nn.utils.get_total_norm([each.grad for each in model.parameters()])
    nn.utils.clip_grads_with_norm_(model.parameters(), 0.1, norm / 2)


@pytest.mark.mostly_long
@pytest.mark.parametrize(
    ("loop", "verdict", "words"),
    [
        ({"divisor": 1, "before": each_gradient(lambda g, _: g.div_(2))}, "pass", ""),
        ({"divisor": 1, "before": clip_globally}, "fail", "2.000 times too large"),
        (
            {"before": each_gradient(lambda g, _: g.div_(2))},
            "fail",
            "multiplies the gradient by 0.5",
        ),
        (
            {"before": lambda model: model.lm_head.weight.grad.zero_()},
            "fail",
            "lm_head.weight gets no gradient",
        ),
        ({"before": clip_by_half_the_norm}, "fail", "clipped as if its norm were"),
        ({"before": each_gradient(lambda g, _: g.sub_(g.mean()))}, "pass", ""),
        (
            {"after": lambda model: model.lm_head.weight.clamp_(-0.03, 0.03)},
            "incomplete",
            "changes lm_head.weight between",
        ),
        (
            {"loss": lambda model, ids: (model.zero_grad(), own_loss(model, ids))[1]},
            "fail",
            "2.000 times too small",
        ),
    ],
)
def test_what_a_script_does_around_its_optimizer(loop, verdict, words):
    expect(check_loop(**loop), verdict, words)


def test_a_factor_after_a_norm_is_named_until_another_step_shows_it_constant():
    def before(model):
        model.lm_head.weight.grad.norm().item()
        model.lm_head.weight.grad.mul_(1.5)

    words = "reads a norm, and then multiplies the gradient of lm_head.weight by 1.5"
    expect(check_loop(before=before, given={"steps": 1}), "incomplete", words)
    expect(check_loop(before=before), "fail", "lm_head.weight")


class PlainAdamW(torch.optim.Optimizer):
    corrects = True

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01, "betas": (0.9, 0.99), "eps": 1e-8})

    def step(self):
        for each in self.param_groups[0]["params"]:
            state = self.state[each]
            t = state["t"] = state.get("t", 0) + 1
            m = state["first"] = 0.9 * state.get("first", 0) + 0.1 * each.grad
            v = state["second"] = 0.99 * state.get("second", 0) + 0.01 * each.grad**2
            m, v = (m / (1 - 0.9**t), v / (1 - 0.99**t)) if self.corrects else (m, v)
            each -= 0.01 * m / (v.sqrt() + 1e-8)


class OtherAdam(PlainAdamW):
    corrects = False


@pytest.mark.mostly_long
@pytest.mark.parametrize(
    ("loop", "verdict", "words"),
    [
        ({"optimizer": PlainAdamW}, "pass", ""),
        ({"optimizer": OtherAdam}, "pass", ""),
        ({"optimizer": partial(torch.optim.AdamW, lr=0)}, "incomplete", "a rate of 0"),
        ({"optimizer": partial(torch.optim.AdamW, lr=1e-12)}, "incomplete", "lost in the rounding"),
        (
            {"loss": lambda model, ids: model(ids, labels=torch.full_like(ids, -100)).loss},
            "incomplete",
            "all labels are masked",
        ),
        (
            {
                "loss": lambda model, ids: (
                    model(inputs_embeds=model.model.embed_tokens(ids), labels=ids).loss
                )
            },
            "pass",
            "",
        ),
        (
            {"loss": torch.compile(own_loss, backend="aot_eager")},
            "incomplete",
            "a compiled function",
        ),
    ],
)
def test_a_stage_counts_only_if_it_could_have_failed(loop, verdict, words):
    expect(check_loop(**loop), verdict, words)


def test_a_step_of_which_no_part_is_known_is_taken_as_written():
    def loss(model, ids):
        return own_loss(model, ids) + 1e-4 * sum(each.square().sum() for each in model.parameters())

    optimizer = partial(torch.optim.AdamW, amsgrad=True)
    result = expect(check_loop(loss, optimizer=optimizer), "pass")
    assert (result["oracle"]["objective"], result["oracle"]["optimizer"]) == ("own", "own")


def test_a_target_whose_gradient_underflows_still_counts():
    def certain_of_one_token():
        model = nn.Embedding(VOCABULARY, VOCABULARY)
        model.weight.data[5, 5] = 200
        return model

    def loss(model, ids):
        ids[0, :4] = 5
        return functional.cross_entropy(model(ids)[:, :-1].mT, ids[:, 1:])

    expect(check_loop(loss, certain_of_one_token), "pass")


def test_master_copies_that_are_never_copied_back_fail():
    def train():
        model = make_model()
        masters = [each.detach().clone() for each in model.parameters()]
        optimizer = adamw(masters)
        for ids in torch.randint(VOCABULARY, (3, 2, 9)):
            own_loss(model, ids).backward()
            for master, each in zip(masters, model.parameters(), strict=True):
                master.grad, each.grad = each.grad, None
            optimizer.step()

    expect(check_function(train), "fail", "are not the master weights")


def test_two_models_that_take_turns_pass():
    def train():
        maker, critic = nn.Linear(4, 6), nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1))
        for_maker, for_critic = adamw(maker.parameters()), adamw(critic.parameters())
        for _ in range(3):
            fake = maker(torch.randn(5, 4))
            for_critic.zero_grad()
            (critic(fake.detach()).mean() - critic(torch.randn(5, 6)).tanh().mean()).backward()
            for_critic.step()
            for_maker.zero_grad()
            (-critic(fake).mean()).backward()
            for_maker.step()

    expect(check_function(train), "pass")


@pytest.mark.long
@pytest.mark.parametrize(("divisor", "verdict"), [(2, "pass"), (1, "fail")])
def test_fabric_allows_no_backward_but_its_own(divisor, verdict):
    import lightning

    def train():
        fabric = lightning.Fabric(accelerator="cpu", precision="bf16-mixed")
        model = torch.nn.Linear(6, 5)
        model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
        for step in torch.randn(3, 2, 8, 6):
            for x in step:
                fabric.backward(functional.cross_entropy(model(x), x[:, :5].argmax(1)) / divisor)
            optimizer.step()
            optimizer.zero_grad()

    expect(check_function(train), verdict)


def test_a_clipping_factor_that_repeats_by_the_rounding_of_its_norm_is_no_constant():
    def train():
        torch.manual_seed(0)
        model, x = nn.Linear(64, 64, bias=False).bfloat16(), torch.randn(8, 64).bfloat16()
        optimizer = torch.optim.Adam(model.parameters(), 1e-5)
        for _ in range(3):
            model(x).float().square().mean().backward()
            factors.append(0.01 / model.weight.grad.norm().item())
            model.weight.grad.mul_(factors[-1])
            optimizer.step()
            optimizer.zero_grad()

    factors = []
    expect(check_function(train, require=["gradient"]), "pass")
    assert len(set(factors)) < len(factors)
