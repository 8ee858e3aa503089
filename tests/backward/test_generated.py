"""Generated programs against autograd in float64.

HOOKKIT_EXAMPLES sets how many, and HOOKKIT_SEED the first one's seed. Run with -s for the counts.
"""

import os
import warnings
from collections import Counter
from itertools import combinations
from pprint import pformat

import pytest
import torch

import hookkit as hk
from tests.backward.oracle import Oracle
from tests.backward.programs import UNMODELLED, WRITES, Machine, generate, smaller

EXAMPLES = int(os.environ.get("HOOKKIT_EXAMPLES", 1000))
FIRST_SEED = int(os.environ.get("HOOKKIT_SEED", 0))

# The refusals that the manual gives, and the situation in which each may come.
WRITTEN, ARGUMENT, TWO = (
    "a watched tensor is written",
    "a hooked call's argument is written",
    "two of its arguments are",
)
REFUSALS = {
    "shares memory with a tensor that has other uses": WRITTEN,
    "shares memory with an argument of an enclosing module": ARGUMENT,
    "an enclosing module with gradient hooks has written": ARGUMENT,
    "comes only through an in-place write": ARGUMENT,
    "arrived after the hooks had run": ARGUMENT,
    "shares memory with another argument": TWO,
    "reshaped in place": "any write",
    "capture started a graph": "a frozen part",
}


def agree(a, b, *, none_is_zero=False):
    if a is None or b is None:
        return a is b or (none_is_zero and not (b if a is None else a).any())
    return a.shape == b.shape and torch.allclose(a, b, rtol=1e-9, atol=1e-9)


def assert_same_records(seen, expected, wrote):
    """Compare without regard to order. After a write, autograd gives zeros where we have None."""
    if wrote:
        seen, expected = (
            [row for row in rows if any(grad is not None and grad.any() for grad in row)]
            for rows in (seen, expected)
        )
    assert len(seen) == len(expected), (seen, expected)
    left = list(expected)
    for row in seen:
        matches = [
            n
            for n, other in enumerate(left)
            if all(agree(a, b, none_is_zero=wrote) for a, b in zip(row, other, strict=True))
        ]
        assert matches, (row, left)
        del left[matches[0]]


def without_outputs(rows, body):
    return [row[: -len(body.results)] for row in rows]


def assert_in_order(order, *, may_run_at_a_write):
    """A call's backward hook comes after its grad hooks, and after all hooks of calls inside it.

    The exception is a call that writes into an argument on which its output does not depend.
    """
    for (first, kind), (second, later_kind) in combinations(order, 2):
        is_exempt = may_run_at_a_write and later_kind == "grad"
        if (
            kind == "backward"
            and not is_exempt
            and second[: None if may_run_at_a_write else len(first)] == first
        ):
            assert (second, later_kind) == (first, "inputs"), order


def situations_in(program, plain, oracle):
    wrote = bool(plain.done & {*WRITES, *UNMODELLED})
    found = oracle.situations if oracle else {WRITTEN, ARGUMENT, TWO} if wrote else set()
    return found | {
        "any write" if wrote else "",
        "a frozen part" if program.kind == "frozen" else "",
    }


def check(program):
    """Raises if hookkit breaks a promise. Otherwise says how much could be compared."""
    plain, hooked = Machine(program, False), Machine(program, True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            values = plain.run()
        except RuntimeError:
            return "not valid without hooks"
        oracle = Oracle(program) if program.kind == "first order" else None
        expected = oracle and oracle.run()
        edits = any(body.factor for body in program.bodies)
        try:
            hooked_values = hooked.run()
            hooked.remove_hooks()
        except hk.HookError as error:
            situations = situations_in(program, plain, oracle)
            when = next((when for text, when in REFUSALS.items() if text in str(error)), None)
            assert when in situations or (edits and "had to move on" in str(error)), error
            return f"refused: {when}"
        except RuntimeError as error:
            assert "capture started a graph" in "".join(getattr(error, "__notes__", ())), error
            return "raised with a graph that capture started, and said so"

    told = [str(each.message) for each in caught if each.category is hk.HookWarning]
    assert all("never ran" in each for each in told), told
    assert all(map(torch.equal, hooked_values, values))
    for ours, theirs in () if edits else zip(hooked.leaves, plain.leaves, strict=True):
        assert agree(ours.grad, theirs.grad, none_is_zero=program.has_functions)
    if oracle is None:
        return f"{program.kind}: the same results"
    return compare_hooks(program, plain, hooked, oracle, expected)


def compare_hooks(program, plain, hooked, oracle, expected):
    edits = any(body.factor for body in program.bodies)
    for model, theirs in () if edits else zip(oracle.leaves, plain.leaves, strict=True):
        assert agree(model.grad, theirs.grad, none_is_zero=True), "the oracle is wrong"
    if edits and oracle.undefined:
        return "edits an alias whose gradient has no single meaning"
    # A write or a reentrant checkpoint gives zeros for None.
    is_loose = oracle.wrote or "reentrant" in plain.done
    for ours, theirs in zip(hooked.leaves, oracle.leaves, strict=True):
        assert agree(ours.grad, theirs.grad, none_is_zero=is_loose)
    for number, kind in {*hooked.seen, *expected}:
        if number not in oracle.undefined:
            seen, right = hooked.seen.get((number, kind), []), expected.get((number, kind), [])
            body = program.bodies[number]
            if kind == "backward" and body.factor and "grad" in body.hooks:
                # `grad_output` then shows the grad hook's edit, which test_several_hooks checks.
                seen, right = without_outputs(seen, body), without_outputs(right, body)
            assert_same_records(seen, right, is_loose)
    if not program.shares_modules and not oracle.undefined:
        assert_in_order(hooked.order, may_run_at_a_write=ARGUMENT in oracle.situations)
    return f"hooks compared, {'with' if oracle.wrote else 'no'} writes"


def fails(program):
    try:
        check(program)
    except Exception:
        return True
    return False


def shrunk(program):
    while (simpler := next(filter(fails, smaller(program)), None)) is not None:
        program = simpler
    return program


@pytest.mark.parametrize(
    "seed",
    [
        688,
        1717,
        200531,
        402972,
        409256,
        499261,
        903841,
        1007072,
        2064564,
        2069622,
        3026560,
        3093550,
        3204897,
        20024652,
        21037131,
        21064789,
        23021605,
        23050678,
        25010664,
        25072280,
        25096000,
        26019214,
        26045637,
        27043395,
        28000294,
        28004216,
        28005492,
        28011366,
        29030350,
        30002740,
        31064987,
        35000156,
        37022011,
    ],
)
def test_rare_programs_that_long_runs_have_found(seed):
    assert check(generate(seed)) != "not valid without hooks"


def test_hooks_agree_with_autograd():
    counts = Counter()
    for seed in range(FIRST_SEED, FIRST_SEED + EXAMPLES):
        try:
            counts[check(generate(seed))] += 1
        except Exception as error:
            smallest = pformat(shrunk(generate(seed)))
            pytest.fail(f"Seed {seed}: {error!r}\nThe smallest like it is\n{smallest}")
    print(pformat(counts))
    assert counts["hooks compared, with writes"] > EXAMPLES / 3
