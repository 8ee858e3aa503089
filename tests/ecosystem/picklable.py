"""A model with every kind of hook. `tests/fixtures/hooked-v1.pt` holds one, so these names stay."""

import torch
from torch import nn

import hookkit as hk


class Triple(hk.HookableModule):
    def forward(self, x, shift=0):
        return 3 * x + shift

    def add_one(self, module, args, output):
        return output + 1


def shift(module, args, kwargs):
    return args, {"shift": 1}


def double(module, args, kwargs, output):
    return 2 * output


def times_five(module, grad_input, grad_output):
    return (5 * grad_input[0],)


def times_seven(module, path, grad):
    return 7 * grad


def build():
    model = nn.Sequential(Triple(), nn.Identity())
    model[0].register_forward_pre_hook(shift)
    model[0].handle = model[0].register_forward_hook(model[0].add_one, always_call=True)
    model[0].register_backward_hook(times_five)
    hk.register_forward_hook(model[1], double)
    model[1].handle = hk.register_grad_hook(model[1], times_seven)
    return model


def value_and_gradient(model):
    x = torch.ones((), requires_grad=True)
    y = model(x)
    return y.item(), torch.autograd.grad(y, x)[0].item()


EXPECTED = (3 + 1 + 1) * 2, 3 * 5 * 2 * 7


# `tests/fixtures/hooked-v2.pt` holds the result of `build_with_around`, so these names stay too.


class Scale(nn.Module):
    weight = 3

    def forward(self, x):
        return self.weight * x


class MixedScale(hk.HookMixin, Scale):
    pass


def add_weight(module, forward, x):
    return forward(x) + module.weight


def build_with_around():
    model = nn.Sequential(Scale(), MixedScale())
    for part in model:
        handles = [
            hk.register_around_hook(part, add_weight),
            hk.register_grad_hook(part, times_seven),
        ]
        part.handle = hk.group([*handles, part.register_forward_hook(double, with_kwargs=True)])
    return model


EXPECTED_WITH_AROUND = 2 * (3 * 2 * (3 + 3) + 3), (3 * 2 * 7) ** 2


# `tests/fixtures/hooked-v3.pt` holds the result of `build_with_short_hooks`: these names stay too.


def add_two(module, args):
    return args[0] + 2


def square(module, args, output):
    return output * output


def build_with_short_hooks():
    model = nn.Sequential(Scale(), MixedScale())
    for part in model:
        handles = [
            hk.register_forward_pre_hook(part, add_two),
            hk.register_forward_hook(part, square),
        ]
        part.handle = hk.group(handles)
    return model


EXPECTED_WITH_SHORT_HOOKS = (3 * (9**2 + 2)) ** 2, (2 * 9 * 3) * (2 * 3 * (9**2 + 2) * 3)
