"""Where each head of DINOv2's last block looks, found without the name of any module.

python examples/dino_attention.py
"""

from typing import Any

import numpy as np
import torch
from matplotlib.cbook import get_sample_data
from matplotlib.figure import Figure
from PIL import Image
from transformers import AutoModel

import hookkit as hk

NAME = "facebook/dinov2-small"
ROWS, COLUMNS, PATCH = 28, 24, 14
MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def load_image() -> torch.Tensor:
    photo = Image.open(str(get_sample_data("grace_hopper.jpg", asfileobj=False)))
    resized = photo.resize((COLUMNS * PATCH, ROWS * PATCH), Image.Resampling.BILINEAR)
    return torch.tensor(np.asarray(resized)) / 255


@torch.no_grad()
def head_maps(model: torch.nn.Module, image: torch.Tensor) -> torch.Tensor:
    """The attention from the class token to the patches, as (head, row, column)."""
    pixels = ((image - MEAN) / STD).permute(2, 0, 1)[None]
    last = hk.anatomy(model, pixels).attentions[-1]
    # The class token comes first, and the patches follow it.
    with hk.capture(model, last, at="attention.probs", index=np.s_[0, :, 0, 1:]) as acts:
        model(pixels)
    maps: torch.Tensor = acts[last].unflatten(1, (ROWS, COLUMNS))
    return maps


def main() -> None:
    model: Any = AutoModel.from_pretrained(NAME)
    image = load_image()
    maps = head_maps(model, image)

    figure = Figure(figsize=(9, 1.75), layout="constrained")
    first, *panels = figure.subplots(1, 1 + len(maps))
    first.imshow(image.numpy())
    first.axis("off")
    for head, (panel, weights) in enumerate(zip(panels, maps, strict=True)):
        print(f"head {head}: {weights.sum():.4f} of its attention is on the patches")
        # A few patches get far more than the rest, and would leave all others black.
        panel.imshow(weights.numpy(), cmap="inferno", vmax=float(weights.quantile(0.99)))
        panel.set_title(f"head {head}", fontsize=10)
        panel.axis("off")
    figure.savefig("dino_attention.png")


if __name__ == "__main__":
    main()
