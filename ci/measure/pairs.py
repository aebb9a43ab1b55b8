"""Usage: python3 ci/measure/pairs.py

Rewrites scenarios/regression/pairs: a few small scenarios in which every two settings meet. Many
faults need two at once, such as padded rows and a mean over documents. All pairs meet in fp32,
where the judge is sharpest, and then each setting meets bf16 and fp16.
"""

import json
import random
from itertools import combinations
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).resolve().parents[2] / "scenarios" / "regression" / "pairs"
VOCABULARY = 61
TRIES = 1500  # changes of one setting, for each row

Keys = dict[str, Any]
Row = dict[str, int]  # for each factor, the index of its setting
Pair = tuple[tuple[str, int], ...]


def within(table: str, **keys: Any) -> Keys:
    return {f"{table}.{key}": value for key, value in keys.items()}


def each_of(key: str, *values: Any) -> list[Keys]:
    return [{key: value} for value in values]


DECODER = within(
    "model",
    intermediate_size=45,
    num_key_value_heads=2,
    head_dim=12,
    pad_token_id=3,
    rms_norm_eps=0.01,
)
LLAMA3 = within(
    "model.rope_scaling",
    rope_type="llama3",
    factor=8,
    low_freq_factor=1,
    high_freq_factor=4,
    original_max_position_embeddings=64,
)
# With so small a theta, the blend's end lies beyond the last pair.
YARN = within(
    "model.rope_scaling", rope_type="yarn", factor=4, original_max_position_embeddings=400
)
FACTORS: dict[str, list[Keys]] = {
    "family": [
        within("model", model_type="gpt2", n_inner=45, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0),
        within("model", model_type="llama", attention_bias=True, mlp_bias=True) | DECODER | LLAMA3,
        within("model", model_type="phi3", sliding_window=17, partial_rotary_factor=0.5) | DECODER,
        within(
            "model",
            model_type="gemma3_text",
            sliding_window=9,
            sliding_window_pattern=2,
            query_pre_attn_scalar=7,
            rope_theta=20,
            rope_local_base_freq=20,
        )
        | DECODER
        | YARN,
    ],
    "width": [
        within("model", hidden_size=36, initializer_range=0.15),
        within("model", hidden_size=258, initializer_range=0.05),
    ],
    "layers": each_of("model.num_hidden_layers", 1, 2),
    "tied": each_of("model.tie_word_embeddings", False, True),
    "data": [
        {"batch.documents": 5} | within("data", limit=8, max_length=70),
        {"batch.documents": 6, "data.path": "turns.jsonl"},
        {"batch.documents": 1}
        | within("data", limit=2, min_length=50, max_length=70, masking="none"),
        {"batch.documents": 45}
        | within("data", limit=100, min_length=1, max_length=3, masking="documents"),
    ],
    "shuffle": each_of("data.shuffle", False, True),
    "packing": each_of("batch.packing", True, False),
    "weighting": each_of("loss.weighting", "token", "sequence"),
    "smoothing": each_of("loss.label_smoothing", 0, 0.1),
    "z_loss": each_of("loss.z_loss", 0, 0.01),
    "optimizer": [
        {"optimizer.name": "adamw"},
        *each_of("optimizer.variant", "optax", "apex", "colossalai", "deepspeed"),
    ],
    "decay": [
        {},
        within("optimizer", weight_decay=0.1),
        within(
            "optimizer",
            weight_decay=0.1,
            no_decay=["*mlp*"],
        ),
    ],
    "clip": [{}, *each_of("optimizer.clip_norm", 0.1, 1000)],
    "schedule": each_of("optimizer.schedule", "constant", "linear", "cosine"),
    "warmup": each_of("optimizer.warmup_steps", 0, 1),
    "ranks": [
        {"zero.ranks": ranks, "threads": threads}
        for ranks, threads in ((1, 1), (1, 2), (2, 1), (3, 1))
    ],
    "stage": each_of("zero.stage", 0, 1, 2, 3),
    "offload": [{}, within("zero", offload=True), within("zero", offload=True, late_copies=True)],
    "recompute": each_of("recompute", False, True),
    "kernels": each_of("fused_kernels", True, False),
    "step_kernels": each_of("fused_optimizer", True, False),
    "matmul": each_of("matmul", "auto", "highway", "libtorch"),
    "restart": each_of("restart", False, True),
    "precision": each_of("precision", "fp32", "bf16", "fp16"),
}
COMMON = (
    {"timed": False, "steps": 3, "batch.micro_batch_tokens": 75}
    | within("model", vocab_size=VOCABULARY, num_attention_heads=6, max_position_embeddings=75)
    | within("loss", initial_scale=16, growth_interval=2)
    | within("optimizer", lr=0.02, betas=[0.8, 0.95], eps=1e-4)
)


def pairs_in(row: Row) -> set[Pair]:
    pairs: set[Pair] = set(combinations(row.items(), 2))
    return pairs if row["precision"] == 0 else {each for each in pairs if each[1][0] == "precision"}


def covering_rows(rng: random.Random) -> list[Row]:
    """Each row starts at random, and takes every change that brings it more new pairs."""
    settings = [(name, index) for name in FACTORS for index in range(len(FACTORS[name]))]
    missing: set[Pair] = {(a, b) for a, b in combinations(settings, 2) if a[0] != b[0]}
    rows = []
    while missing:
        row = {name: rng.randrange(len(FACTORS[name])) for name in FACTORS} | {"precision": 0}
        row |= dict(min(missing))
        for _ in range(TRIES):
            name, index = rng.choice(settings)
            other = row | {name: index}
            if len(pairs_in(other) & missing) >= len(pairs_in(row) & missing):
                row = other
        rows.append(row)
        missing -= pairs_in(row)
    return sorted(rows, key=lambda row: row["precision"])


def toml_of(row: Row, seed: int) -> str:
    keys = COMMON | {"seed": seed}
    for name, index in row.items():
        keys |= FACTORS[name][index]
    restart = keys.pop("restart")
    lines = [f"{key} = {json.dumps(value)}" for key, value in keys.items()]
    lines.sort(key=lambda line: ("." in line.split()[0], line))
    if restart:  # on other ranks, and at another stage
        ranks, stage = keys["zero.ranks"] % 3 + 1, (keys["zero.stage"] + seed % 3 + 1) % 4
        lines.append(
            f'events = [{{ after_step = 2, do = "restart", ranks = {ranks}, stage = {stage} }}]'
        )
    return "\n".join(["# Written by ci/measure/pairs.py.", *lines, ""])


def conversation(rng: random.Random) -> str:
    """Turns that are masked or not by chance, so that targets come in several runs, or in none."""
    ids: list[int] = []
    labels: list[int] = []
    for _ in range(rng.randint(1, 7)):
        turn = [rng.randrange(VOCABULARY) for _ in range(rng.randint(1, 10))]
        ids += turn
        labels += rng.choice([turn, turn, [-100] * len(turn), [-100] * len(turn), turn[::-1]])
    return json.dumps({"input_ids": ids, "labels": labels}, separators=(",", ":")) + "\n"


def main() -> None:
    rng = random.Random(1)
    FOLDER.mkdir(exist_ok=True)
    for file in FOLDER.glob("pairs-*.toml"):
        file.unlink()
    (FOLDER / "turns.jsonl").write_text("".join(conversation(rng) for _ in range(14)))
    for number, row in enumerate(covering_rows(rng), 1):
        (FOLDER / f"pairs-{number:02}.toml").write_text(toml_of(row, number))


if __name__ == "__main__":
    main()
