"""`anatomy` on designs that are in no library, with names that mislead."""

import gc
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import hookkit as hk
from tests.helpers import state_of, tiny_gpt2

WIDTH = 8


def tokens():
    return torch.randn(2, 5, WIDTH)


def module_of(forward, **children):
    """A module of a new class."""
    module = type("Thing", (nn.Module,), {"forward": forward})()
    for name, child in children.items():
        setattr(module, name, child)
    return module


def linear(wider=1):
    return nn.Linear(WIDTH, wider * WIDTH)


class MLP(nn.Module):
    """An attention."""

    def __init__(self):
        super().__init__()
        self.up, self.down = linear(3), linear()

    def forward(self, x):
        q, k, v = self.up(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        return self.down(((q @ k.mT).softmax(-1) @ v).transpose(1, 2).flatten(2))


class Attention(nn.Module):
    """A gated MLP, with bare weights."""

    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = map(nn.Parameter, torch.randn(3, WIDTH, WIDTH) / 4)

    def forward(self, x):
        return (functional.silu(x @ self.query) * (x @ self.key.T)) @ self.value


class Norm(nn.Module):
    """A block."""

    def __init__(self, mix=MLP):
        super().__init__()
        self.mlp, self.self_attn, self.layers = mix(), Attention(), nn.LayerNorm(WIDTH)

    def forward(self, x):
        x = x + self.mlp(self.layers(x))
        return x + self.self_attn(self.layers(x))


class Parallel(Norm):
    def forward(self, x):
        h = self.layers(x)
        return self.mlp(h) + self.self_attn(h) + x


class PostNorm(Norm):
    def forward(self, x):
        x = self.layers(x + self.mlp(x))
        return self.layers(torch.add(x, self.self_attn(x), alpha=0.5))


class InPlace(Norm):
    def forward(self, x):
        x = x.clone()
        x[:, 1:] += self.mlp(self.layers(x))[:, 1:]
        x += self.self_attn(self.layers(x))
        return x


class Highway(Norm):
    def forward(self, x):
        x = torch.lerp(x, self.mlp(x), 0.3)
        return 0.9 * x - self.self_attn(x)


class Fused(Norm):
    class Add(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, y: x + y)

    def forward(self, x):
        x = self.Add.apply(x, self.mlp(x))
        return self.Add.apply(x, self.self_attn(x))


@pytest.mark.parametrize("block", [Norm, Parallel, PostNorm, InPlace, Highway, Fused])
def test_names_play_no_part(block):
    def forward(self, x):
        return self.embed(self.head(self.dropout(self.norm(self.blocks(x)))))

    ends = {"blocks": linear(), "embed": nn.Sequential(linear(), nn.ReLU(), linear())}
    found = hk.anatomy(
        module_of(forward, head=block(), norm=block(), dropout=block(), **ends), tokens()
    )
    names = ["norm", "dropout", "head"]
    assert (found.blocks, found.stacks) == (names, [names])
    assert found.attentions == [f"{name}.mlp" for name in names]
    assert found.mlps == [f"{name}.self_attn" for name in names]
    assert found.stream == dict.fromkeys(names, "output")


def test_the_stream_among_other_outputs():
    class Telling(Norm):
        def forward(self, x):
            middle = x + (update := self.mlp(x))
            return {"hidden_states": update, "x": (middle, middle + self.self_attn(middle))}

    def forward(self, x):
        for block in self.all:
            x = block(x=x)["x"][1]
        return x

    model, x = module_of(forward, all=nn.ModuleList(Telling() for _ in range(3))), tokens()
    found = hk.anatomy(model, x)
    assert found.stream == dict.fromkeys(["all.0", "all.1", "all.2"], "output.x.1")
    with hk.capture(model, at=found.stream) as acts:
        assert_close(model(x), acts["all.2"])


def test_a_stream_that_is_two_tensors_is_left_out():
    class Deferring(Norm):
        def forward(self, update, rest):
            rest = update if rest is None else update + rest
            rest = rest + self.mlp(rest)
            return self.self_attn(rest), rest

    def forward(self, x, rest=None):
        for block in self.all:
            x, rest = block(x, rest)
        return x + rest

    found = hk.anatomy(module_of(forward, all=nn.ModuleList(Deferring() for _ in "abc")), tokens())
    assert (found.blocks, found.stream) == (["all.0", "all.1", "all.2"], {})
    assert str(found).count("(not one tensor)") == 3


class AcrossTokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(5, 7), nn.GELU(), nn.Linear(7, 5))

    def forward(self, x):
        return self.net(x.mT).mT


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = linear(), linear()

    def forward(self, x):
        states = [0]
        for each in self.first(x).unbind(1):
            states.append(torch.tanh(each + states[-1]))
        return self.second(torch.stack(states[1:], 1))


class Averaging(Recurrent):
    def forward(self, x):
        return self.second(self.first(x).relu().cumsum(1))


def test_blocks_of_several_kinds_whose_mixers_look_like_mlps():
    blocks = Norm(AcrossTokens), Parallel(Recurrent), PostNorm(), Norm(Averaging)
    found = hk.anatomy(nn.Sequential(linear(), *blocks, linear()), tokens())
    assert (found.stacks, found.attentions) == ([["1", "2", "3", "4"]], ["3.mlp"])
    assert found.mlps == [f"{number}.self_attn" for number in "1234"]


class Residual(nn.Module):
    def __init__(self, branch):
        super().__init__()
        self.branch = branch

    def forward(self, x):
        return x + self.branch(x)


def in_halves():
    return nn.Sequential(Residual(MLP()), Residual(Attention()))


def test_neither_a_tower_nor_half_a_block_is_a_block():
    tower = nn.Sequential(in_halves(), in_halves(), in_halves())
    found = hk.anatomy(nn.Sequential(linear(), tower, linear()), tokens())
    assert found.blocks == ["1.0", "1.1", "1.2"]
    assert found.mlps == [f"1.{number}.1.branch" for number in range(3)]


def test_a_group_of_unlike_blocks_is_no_block():
    groups = (nn.Sequential(Norm(), Parallel(Recurrent)) for _ in range(2))
    assert hk.anatomy(nn.Sequential(*groups), tokens()).stacks == [["0.0", "0.1", "1.0", "1.1"]]


def test_a_block_that_starts_the_stream_anew_is_one_and_a_plain_layer_is_none():
    class Restarting(Norm):
        def forward(self, x):
            x = self.mlp(x)
            return x + self.self_attn(x)

    found = hk.anatomy(nn.Sequential(Restarting(), Norm(), Attention(), Norm()), tokens())
    assert found.stacks == [["0", "1", "3"]]


def test_stages_make_one_stack_and_towers_one_each():
    def tower():
        stages = (nn.Sequential(Norm(), Norm()) for _ in range(2))
        return module_of(lambda self, x: self.stages(x), stages=nn.Sequential(*stages))

    model = module_of(lambda self, x, y: self.b(y) * self.a(x), a=tower(), b=tower())
    assert hk.anatomy(model, tokens(), y=tokens()).stacks == [
        [f"{side}.stages.{stage}.{block}" for stage in "01" for block in "01"] for side in "ba"
    ]


def test_a_block_that_runs_several_times_is_named_once():
    model = module_of(lambda self, x: self.loop(self.loop(self.loop(x))), loop=Norm())
    assert hk.anatomy(model, tokens()).stacks == [["loop"]]


def test_two_mlps_or_one_in_pieces_are_left_out():
    class InPieces(Norm):
        def forward(self, x):
            return x + self.mlp.second(self.mlp.first(x).relu())

    found = hk.anatomy(nn.Sequential(Norm(Attention), InPieces(Recurrent)), tokens())
    assert (found.blocks, found.mlps) == (["0", "1"], [])
    assert str(found).splitlines()[1].split("  ")[-3:-1] == ["(none found)", "(none found)"]


def test_an_mlp_with_experts_includes_its_router():
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.choose, self.all = nn.Linear(WIDTH, 2), nn.ModuleList([Attention(), Attention()])

        def forward(self, x):
            rows = x.flatten(0, 1)
            result, (weights, chosen) = (
                torch.zeros_like(rows),
                self.choose(rows).softmax(-1).max(-1),
            )
            for number, expert in enumerate(self.all):
                own = chosen == number
                result[own] += expert(rows[own]) * weights[own, None]
            return result.view_as(x)

    model = nn.Sequential(Norm(), Norm())
    model[0].self_attn = Routed()
    assert hk.anatomy(model, tokens()).mlps == ["0.self_attn", "1.self_attn"]


def test_torchs_transformer():
    model = nn.Transformer(WIDTH, 2, 2, 2, 16, batch_first=True).eval()
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    found = hk.anatomy(model, tokens(), tokens(), src_key_padding_mask=padding)
    assert found.stacks == [[f"{side}coder.layers.{n}" for n in "01"] for side in ("en", "de")]
    assert len(found.attentions) == 6


def side_by_side(self, x):
    return sum(head(x) for head in self.heads)


@pytest.mark.parametrize(
    "model",
    [
        linear(),
        nn.Sequential(Attention(), Attention(), Attention()),
    ],
)
def test_a_model_with_no_blocks(model):
    with pytest.raises(hk.SelectionError, match="no repeated residual blocks"):
        hk.anatomy(model, tokens())


@pytest.mark.slow
def test_it_calls_once_keeps_nothing_and_leaves_nothing(no_gc):
    model, seen = nn.Sequential(Norm(), Norm(), Norm()), []

    def note(module, args, output):
        seen.append(
            (weakref.ref(output), output.requires_grad, sum(r() is not None for r, *_ in seen))
        )

    for block in model:
        block.mlp.register_forward_hook(note)
    before = [state_of(module) for module in model.modules()]
    found = hk.anatomy(model, tokens())
    assert [each[1:] for each in seen] == 3 * [(False, 0)]
    with pytest.raises(RuntimeError, match="normalized_shape"):
        hk.anatomy(model, torch.ones(3))
    assert [state_of(module) for module in model.modules()] == before
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert (reference(), len(found)) == (None, 3)


def test_hooks_that_edit_and_other_threads_change_nothing():
    model = nn.Sequential(Norm(), Norm())
    expected = hk.anatomy(model, tokens())

    def meanwhile(module, args):
        thread = threading.Thread(target=model[1], args=[tokens()])
        thread.start(), thread.join()

    model[0].mlp.register_forward_pre_hook(meanwhile)
    for module in model[0], model[0].mlp:
        module.register_forward_hook(lambda module, args, output: 2 * output)
    assert hk.anatomy(model, tokens()) == expected


@pytest.mark.cpu
def test_a_compiled_model():
    model = torch.compile(nn.Sequential(Norm(), Norm()), backend="eager", fullgraph=True)
    model(tokens())
    assert hk.anatomy(model, tokens()).blocks == ["_orig_mod.0", "_orig_mod.1"]


def test_the_parts_are_what_the_tools_take():
    model, ids = tiny_gpt2(), torch.arange(6)[None]
    found = hk.anatomy(model, ids)
    with hk.capture(model, at=found.stream) as stream:
        with hk.capture(model, found.attentions, at="attention.probs") as probs:
            states = model(ids, output_hidden_states=True).hidden_states
    assert_close(stream["transformer.h.0"], states[1])
    assert [each.shape for each in probs.values()] == 2 * [(1, 2, 6, 6)]
    assert found.mlps == ["transformer.h.0.mlp", "transformer.h.1.mlp"]


def test_names_stay_text_in_html():
    model = nn.Sequential()
    model.add_module("<b>", Norm()), model.add_module("<i>", Norm())
    html = hk.anatomy(model, tokens())._repr_html_()
    assert ("&lt;b&gt;" in html, "<b>" in html) == (True, False)


def test_a_stage_of_one_block_that_changes_the_shape():
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 16, 24], depths=[2, 1, 2])
    parts = hk.anatomy(transformers.ResNetModel(config).eval(), torch.randn(2, 3, 64, 64))
    places = (0, 0), (0, 1), (1, 0), (2, 0), (2, 1)
    assert parts.stacks == [[f"encoder.stages.{stage}.layers.{n}" for stage, n in places]]


def test_layers_side_by_side_are_no_blocks():
    found = hk.anatomy(module_of(side_by_side, heads=nn.ModuleList([Norm(), Norm()])), tokens())
    assert (found.blocks, found.attentions) == ([], ["heads.0.mlp", "heads.1.mlp"])


@pytest.mark.parametrize(("mix", "attentions"), [(MLP, ["layers.0", "layers.2"]), (Attention, [])])
def test_a_loop_that_does_the_adding(mix, attentions):
    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return x

    layers = nn.ModuleList([mix(), Attention(), mix(), Attention()])
    found = hk.anatomy(module_of(forward, layers=layers), tokens())
    assert (found.blocks, found.stream, found.attentions) == ([], {}, attentions)
    assert all(name in repr(found) for name in attentions)


class Joint(nn.Module):
    """One attention over text and image, each of which has its own stream and MLP."""

    def __init__(self, keeps_text=True):
        super().__init__()
        self.both, self.for_image = MLP(), Attention()
        self.for_text = Attention() if keeps_text else None

    def forward(self, image, text):
        mixed = self.both(torch.cat([text, image], 1))
        image = image + mixed[:, text.shape[1] :]
        image = image + self.for_image(image)
        if self.for_text is None:
            return None, image
        text = text + mixed[:, : text.shape[1]]
        return text + self.for_text(text), image


@pytest.mark.parametrize("words", [3, 5])
@pytest.mark.parametrize("last_keeps_text", [True, False])
def test_two_streams(last_keeps_text, words):
    def forward(self, image, text):
        for block in self.blocks:
            text, image = block(image, text)
        return image

    model = module_of(forward, blocks=nn.ModuleList([Joint(), Joint(last_keeps_text)]))
    inputs, both = (tokens(), tokens()[:, :words]), ["output.0", "output.1"]
    found = hk.anatomy(model, *inputs)
    assert found.stream == {"blocks.0": both, "blocks.1": both if last_keeps_text else "output.1"}
    mlps = [f"blocks.{n}.for_{kind}" for n in "01" for kind in ("image", "text")]
    assert found.mlps == mlps[: 3 + last_keeps_text]
    with hk.capture(model, at=found.stream) as streams:
        model(*inputs)
    assert_close(streams["blocks.0"]["output.0"], model.blocks[0](*inputs)[0])
    with pytest.raises(hk.UsageError, match="one path"):
        hk.patch(model, "blocks.0", 0, at=found.stream)


@pytest.mark.parametrize("words", [3, 5])
def test_two_streams_that_a_block_joins_and_splits_again(words):
    class Single(Norm):
        def forward(self, image, text):
            both = super().forward(torch.cat([text, image], 1))
            return both[:, :words], both[:, words:]

    def forward(self, image, text):
        for block in self.blocks:
            text, image = block(image, text)

    model = module_of(forward, blocks=nn.ModuleList([Joint(), Single(), Single()]))
    found = hk.anatomy(model, tokens(), tokens()[:, :words])
    assert [*found.stream.values()] == [["output.0", "output.1"]] * 3


class Resnet(nn.Module):
    def __init__(self, given, width):
        super().__init__()
        self.branch = nn.Sequential(nn.Linear(given, width), nn.SiLU(), nn.Linear(width, width))
        self.shortcut = nn.Identity() if given == width else nn.Linear(given, width)

    def forward(self, x):
        return self.shortcut(x) + self.branch(x)


class Stage(nn.Module):
    """Of a UNet: it hands out its states on the way down, and takes them in on the way up."""

    def __init__(self, given):
        super().__init__()
        self.resnets = nn.ModuleList(Resnet(given, WIDTH) for _ in range(2))
        self.mixers = nn.ModuleList(Residual(MLP()) for _ in range(2))
        self.resize = linear()

    def forward(self, x, skips=None):
        states = []
        for resnet, mixer in zip(self.resnets, self.mixers, strict=True):
            states.append(x := mixer(resnet(torch.cat([x, skips.pop()], -1) if skips else x)))
        return self.resize(x), states


def test_a_unet_has_resnets_and_transformers_for_blocks_and_no_stage():
    def forward(self, x):
        skips = []
        for stage in self.down:
            x, states = stage(x)
            skips += states
        for stage in self.up:
            x, _ = stage(x, skips)
        return x

    down, up = (nn.ModuleList([Stage(width), Stage(width)]) for width in (WIDTH, 2 * WIDTH))
    found = hk.anatomy(module_of(forward, down=down, up=up), tokens())
    stages = [f"{side}.{number}" for side in ("down", "up") for number in "01"]
    blocks = [f"{s}.{kind}.{n}" for s in stages for n in "01" for kind in ("resnets", "mixers")]
    assert (found.blocks, found.stream) == (blocks, dict.fromkeys(blocks, "output"))


def test_blocks_that_all_change_the_width_are_found_and_adapters_are_not():
    model = nn.Sequential(Resnet(WIDTH, 4), Resnet(4, 6))
    assert hk.anatomy(model, tokens()).blocks == ["0", "1"]
    for each in model:
        del each.branch[1]
    with pytest.raises(hk.SelectionError):
        hk.anatomy(model, tokens())


def test_an_mlp_behind_a_norm_of_an_images_channels():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.LayerNorm(4)
            self.mlp = nn.Sequential(nn.Conv2d(4, 8, 1), nn.GELU(), nn.Conv2d(8, 4, 1))

        def forward(self, x):
            return x + self.mlp(self.norm(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2))

    found = hk.anatomy(nn.Sequential(Block(), Block()), torch.randn(2, 4, 3, 3))
    assert found.mlps == ["0.mlp", "1.mlp"]
