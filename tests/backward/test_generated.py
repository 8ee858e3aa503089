"""Generated programs against autograd in float64. HOOKKIT_EXAMPLES sets how many."""

import os
import warnings

import torch
from hypothesis import HealthCheck, event, given, seed, settings

import hookkit as hk
from tests.backward.oracle import Oracle
from tests.backward.programs import Machine, programs

EXAMPLES = int(os.environ.get("HOOKKIT_EXAMPLES", 400))
QUIET = {
    "deadline": None,
    "database": None,
    "report_multiple_bugs": False,
    "suppress_health_check": list(HealthCheck),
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


@seed(int(os.environ.get("HOOKKIT_SEED", 0)))
@settings(max_examples=EXAMPLES, **QUIET)
@given(programs())
def test_hooks_agree_with_autograd(program):
    plain, hooked, oracle = Machine(program, False), Machine(program, True), Oracle(program)
    values, expected = plain.run(), oracle.run()
    edits = any(body.factor and body.hooks for body in program)
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always", hk.HookWarning)
        try:
            hooked_values = hooked.run()
        except hk.HookError:
            if not (oracle.wrote and edits):
                raise
            event("an edit was refused")
            return

    assert all(map(torch.equal, hooked_values, values))
    if not edits:
        for ours, model, theirs in zip(hooked.leaves, oracle.leaves, plain.leaves, strict=True):
            assert agree(model.grad, theirs.grad), "the oracle is wrong"
            assert agree(ours.grad, theirs.grad)
    assert oracle.wrote or not told
    if told or (edits and oracle.undefined):
        event("warned" if told else "edits an alias whose gradient has no single meaning")
        return

    event(f"hooks compared, {'with' if oracle.wrote else 'no'} writes")
    for ours, theirs in zip(hooked.leaves, oracle.leaves, strict=True):
        assert agree(ours.grad, theirs.grad)
    for number, kind in {*hooked.seen, *expected}:
        if number not in oracle.undefined:
            seen, right = hooked.seen.get((number, kind), []), expected.get((number, kind), [])
            body = program[number]
            if kind == "backward" and body.factor and "grad" in body.hooks:
                # `grad_output` then shows the grad hook's edit, which test_several_hooks checks.
                seen, right = without_outputs(seen, body), without_outputs(right, body)
            assert_same_records(seen, right, oracle.wrote)
