"""The plain array interface, with JAX and optax."""

import jax
import jax.numpy as jnp
import numpy
import optax
import pytest
from subjects import VOCABULARY, in_groups, make_documents

import twinstep

LAMB = {"name": "lamb", "variant": "optax", "weight_decay": 0.1}
LENGTH = 30


def first_weights():
    normal = numpy.random.default_rng(1).standard_normal
    shapes = {"embedding": (VOCABULARY, 16), "mix": (16, 16), "head": (16, VOCABULARY)}
    return {"net": {name: jnp.float32(0.3 * normal(shape)) for name, shape in shapes.items()}}


def summed_loss(weights, ids, labels):
    """Of rows [documents, LENGTH], where each token sees the mean of those before it."""
    net = weights["net"]
    x = net["embedding"][ids]
    x += jnp.tanh(x.cumsum(1) / jnp.arange(1, LENGTH + 1, dtype=x.dtype)[:, None] @ net["mix"])
    terms = optax.softmax_cross_entropy_with_integer_labels(
        (x @ net["head"])[:, :-1], labels[:, 1:].clip(0)
    )
    terms = jnp.where(labels[:, 1:] >= 0, terms, 0)
    return terms.sum(), terms


gradient_of = jax.jit(jax.value_and_grad(summed_loss, has_aux=True))


def rows(documents, key, fill):
    return numpy.array([each[key] + [fill] * (LENGTH - len(each[key])) for each in documents])


def run_plainly(weights, documents, dtype):
    with jax.enable_x64():
        weights = jax.tree.map(lambda each: each.astype(dtype), weights)
        runs = [
            gradient_of(weights, rows([each], "input_ids", 0), rows([each], "labels", -100))
            for each in documents
        ]
        count = int((rows(documents, "labels", -100)[:, 1:] >= 0).sum())
        gradient = jax.tree.map(lambda *each: sum(each) / count, *(run[1] for run in runs))
        terms = jnp.concatenate([run[0][1].ravel() for run in runs]) / count
        return twinstep.PlainRun(numpy.asarray(terms), jax.tree.map(numpy.asarray, gradient))


@pytest.mark.long
@pytest.mark.parametrize(
    ("fault", "where"), [(None, None), ("counts-padding", "loss"), ("no-decay", "update")]
)
def test_a_jax_loop_with_optax(trace, fault, where):
    writer = twinstep.TraceWriter(trace, optimizer=LAMB)
    optimizer = optax.lamb(0.01, weight_decay=0 if fault == "no-decay" else 0.1)
    weights = first_weights()
    state = optimizer.init(weights)
    for documents in in_groups(make_documents(), 8):
        labels = rows(documents, "labels", -100)
        (loss, _), gradient = gradient_of(weights, rows(documents, "input_ids", 0), labels)
        count = labels.size if fault == "counts-padding" else int((labels[:, 1:] >= 0).sum())
        gradient = optax.tree.scale(1 / count, gradient)
        change, state = optimizer.update(gradient, state, weights)
        updated = optax.apply_updates(weights, change)
        writer.add_step(
            lr=0.01,
            documents=documents,
            loss=loss / count,
            weights=weights,
            gradient=gradient,
            updated=updated,
            plain_runs=[run_plainly(weights, documents, each) for each in ("float64", "float32")],
        )
        weights = updated
    result = twinstep.check(trace)
    assert (result["first_divergence"] or {}).get("stage") == where
    assert fault or not {"loss", "gradient", "update"} & set(result["not_checked"])


def test_a_trace_that_checks_nothing_does_not_agree(trace):
    weights = first_weights()
    writer = twinstep.TraceWriter(trace)
    for _ in range(2):
        writer.add_step(lr=0.1, weights=weights, gradient=weights, updated=weights)
    with pytest.raises(AssertionError):
        twinstep.assert_agrees(trace)


def test_bad_input_is_no_verdict(trace):
    with pytest.raises(twinstep.ProgramError, match="name the folder of a trace"):
        twinstep.check(trace)
