"""Hooks, tools, callers, pauses and checkpoints in random stories, against plain torch.

`HOOKKIT_STORIES` sets how many, and a fiftieth as many are compiled. `HOOKKIT_SEED` picks others.
"""

import os

import pytest
from torch.testing import assert_close

import hookkit as hk
from tests.context.oracle import Oracle
from tests.context.players import Play, WithHookkit
from tests.context.stories import story_for

COUNT = int(os.environ.get("HOOKKIT_STORIES", "300"))
FIRST = COUNT * int(os.environ.get("HOOKKIT_SEED", "0"))

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(never ran|served no call)",
    "ignore:None of the inputs have requires_grad",
    "ignore:The .grad attribute of a Tensor",
)


def check(story):
    expected, side = Play(story, Oracle(story)).seen, WithHookkit(story)
    try:
        seen = Play(story, side).seen
    finally:
        side.close()
    assert_close(seen, expected, rtol=1e-5, atol=1e-6, msg=lambda text: f"{text}\n{story}")
    assert not hk.list_hooks(side.model)
    assert not any("forward" in vars(module) for module in side.model.modules())


@pytest.mark.slow
@pytest.mark.parametrize("first", range(FIRST, FIRST + COUNT, 50))
def test_generated_stories(first):
    for seed in range(first, first + 50):
        check(story_for(seed))


@pytest.mark.parametrize("seed", [76, 191, 351, 1082])
def test_stories_with_checkpoints_inside_checkpoints_or_views_in_selective_ones(seed):
    check(story_for(seed))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT // 50))
def test_generated_stories_of_compiled_models(seed):
    check(story_for(seed, compiled=True))
