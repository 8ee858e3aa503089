"""Which heads write the indirect object's name? The circuit of Wang et al. (2022), with error bars.

"When John and Mary went to the store, John gave a drink to" should go on with "Mary". Each head in
turn gets, at the last token, what it gave for a prompt with three other names. All other heads are
held still, so that only its direct effect is left. Then the same for its effect through the
queries of the heads that write the name. Nothing here names a module of the model.

python examples/indirect_objects.py
"""

import random
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import hookkit as hk

NAME = "openai-community/gpt2"
HEADS, KEY, VALUE = "attention.heads", "attention.key", "attention.value"
PEOPLE = "John", "Mary", "Tom", "James", "Dan", "Sarah", "Paul", "Anna", "Mark", "Kate", "Amy"
PLACES, THINGS = ("store", "park", "school", "station"), ("drink", "book", "ring", "ball")
TEMPLATES = (
    "When {} and {} went to the {place}, {} gave a {thing} to",
    "After {} and {} had a long day at the {place}, {} gave a {thing} to",
    "Then, {} and {} were working at the {place}. {} decided to give a {thing} to",
)


def prompts(count: int) -> list[tuple[str, str, str, str]]:
    """Each has a prompt, the same with other names, the right answer and the wrong one."""
    draw, made = random.Random(0), []
    for _ in range(count):
        receiver, giver, *others = draw.sample(PEOPLE, 5)
        template = draw.choice(TEMPLATES)
        words = {"place": draw.choice(PLACES), "thing": draw.choice(THINGS)}
        clean = template.format(*draw.sample([receiver, giver], 2), giver, **words)
        made.append((clean, template.format(*others, **words), f" {receiver}", f" {giver}"))
    return made


def effects(model: nn.Module, tokenizer: Any, batch: Any, through: list[hk.CellRow]) -> hk.Sweep:
    """The effect of each head while all are held still, but for the queries of those `through`."""
    clean, corrupted, right, wrong = (
        tokenizer([*texts], padding=True, return_tensors="pt") for texts in zip(*batch, strict=True)
    )
    attentions = hk.anatomy(model, clean.input_ids[:1]).attentions
    with torch.no_grad():
        with hk.capture(model, attentions, at=HEADS) as other:
            model(**corrupted)
        with hk.capture(model, attentions, at=[HEADS, KEY, VALUE]) as held:
            model(**clean)

    def hold(heads: Tensor, place: hk.Place) -> Tensor:
        free = [row.index[0] for row in through if row.module == place.module]
        still: Tensor = held[place.module][HEADS].clone()
        still[:, free] = heads[:, free]
        return still

    def lead(output: Any) -> Tensor:
        logits: Tensor = output.logits[torch.arange(len(batch)), clean.attention_mask.sum(1) - 1]
        return logits.gather(1, right.input_ids) - logits.gather(1, wrong.input_ids)

    options: Any = {"at": HEADS, "over": 1, "index": hk.tokens[-1], "estimate": True}
    with (
        hk.patch(model, attentions, hold, at=HEADS),
        hk.patch(model, attentions, held, at=KEY),
        hk.patch(model, attentions, held, at=VALUE),
    ):
        return hk.sweep(model, attentions, other, inputs=clean, metric=lead, **options)


def show(title: str, grid: hk.Sweep, rows: Sequence[hk.CellRow]) -> None:
    print(title)
    whole = grid.baseline.mean()
    for row in rows:
        head, error = f"{grid.modules.index(row.module)}.{row.index[0]}", row.error or 0
        print(f"  head {head:5} {row.effect / whole:+4.0%} +- {error / whole:.0%}")


def main(count: int = 64) -> None:
    model: Any = AutoModelForCausalLM.from_pretrained(NAME)
    tokenizer: Any = AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")
    batches = [prompts(count)[at : at + 16] for at in range(0, count, 16)]

    direct = hk.Sweep.cat(effects(model, tokenizer, batch, []) for batch in batches)
    print(f"The right name leads by {direct.baseline.mean():.2f} logits.")
    show("Direct effects on that lead:", direct, direct.top(6))
    figure = direct.plot([f"head {head}" for head in range(direct.values.shape[1])])
    figure.suptitle("The right name's lead, with one head from a prompt with other names")
    figure.savefig("indirect_objects.png", dpi=90)

    movers = [row for row in direct.top(6) if row.effect < 0]
    queries = hk.Sweep.cat(effects(model, tokenizer, batch, movers) for batch in batches)
    queries.values -= direct.values - direct.baseline  # first-order effects add up
    earlier = direct.modules[: min(direct.modules.index(row.module) for row in movers)]
    rows = [row for row in queries.top() if row.module in earlier]
    show("Of earlier heads, through the queries of those that write the name:", queries, rows[:4])


if __name__ == "__main__":
    main()
