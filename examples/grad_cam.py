"""Grad-CAM on ResNet-50, also at a layer whose output the model then overwrites with `+=`.

python examples/grad_cam.py
"""

from typing import Any

import numpy as np
import torch
from matplotlib.cbook import get_sample_data
from matplotlib.figure import Figure
from PIL import Image
from transformers import AutoModelForImageClassification

import hookkit as hk

NAME = "microsoft/resnet-50"
LAYERS = "resnet.encoder.stages.3", "resnet.encoder.stages.3.layers.2.layer"
MILITARY_UNIFORM = 652
MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def main() -> None:
    model: Any = AutoModelForImageClassification.from_pretrained(NAME)
    photo = Image.open(str(get_sample_data("grace_hopper.jpg", asfileobj=False)))
    image = torch.tensor(np.asarray(photo.resize((224, 224), Image.Resampling.BILINEAR))) / 255
    pixels = ((image - MEAN) / STD).permute(2, 0, 1)[None]

    with hk.capture(model, *LAYERS, grads=True) as acts:
        model(pixels).logits[0, MILITARY_UNIFORM].backward()

    figure = Figure(figsize=(8, 4.3), layout="constrained")
    for panel, layer in zip(figure.subplots(1, 2), LAYERS, strict=True):
        weights = acts.grads[layer].mean((2, 3), keepdim=True)
        cam = (weights * acts[layer]).sum(1)[0].relu()
        print(f"{layer}: sum {cam.sum():.4f}")
        panel.imshow(image)
        panel.imshow(
            cam, cmap="inferno", alpha=0.55, extent=(0, 223, 223, 0), interpolation="bicubic"
        )
        panel.set_title(layer, fontsize=10)
        panel.axis("off")
    figure.savefig("grad_cam.png")


if __name__ == "__main__":
    main()
