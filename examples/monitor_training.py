"""Log scales, update sizes and dead units to TensorBoard while a Trainer trains a small GPT-2.

The run stops half way, resumes from its checkpoint, and is then drawn from the event files.

python examples/monitor_training.py
"""

from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from matplotlib.figure import Figure
from tensorboard.backend.event_processing.event_accumulator import (  # type: ignore[import-untyped]
    EventAccumulator,
)
from torch.utils.tensorboard import SummaryWriter

import hookkit as hk

LOGS, BLOCKS, STEPS = "runs/monitor_training", 3, 60


class LogStatistics(transformers.TrainerCallback):
    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.writer: Any = SummaryWriter(LOGS, purge_step=state.global_step + 1)
        model, optimizer = kwargs["model"], kwargs["optimizer"]
        self.scales = hk.monitor(
            model, "transformer.h.*", "**.c_fc", grads=True, optimizer=optimizer
        )
        self.activity = hk.monitor(model, "**.mlp.act", keep=lambda units: units > 0, by=-1)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step % args.logging_steps == 0:
            scalars = self.scales.read().scalars()
            for row in self.activity.read():  # for each unit, the share of tokens that it fires on
                share: Any = row.mean
                scalars[f"{row.module}/dead"] = int((share == 0).sum())
                scalars[f"{row.module}/quietest"] = float(share.min())
            for tag, value in scalars.items():
                self.writer.add_scalar(tag, value, state.global_step)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.scales.remove()
        self.activity.remove()
        self.writer.close()


def new_model() -> Any:
    torch.manual_seed(0)
    sizes = {"n_layer": BLOCKS, "n_embd": 32, "n_head": 2, "vocab_size": 50}
    dropouts = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    config = transformers.AutoConfig.for_model(
        "gpt2", activation_function="relu", bos_token_id=0, eos_token_id=0, **sizes, **dropouts
    )
    build: Any = transformers.AutoModelForCausalLM.from_config
    return build(config)


def train(folder: str, steps: int, *, resume: bool) -> None:
    counting = [torch.arange(start, start + 16) for start in range(32)]
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        per_device_train_batch_size=len(counting),
        learning_rate=3e-3,
        lr_scheduler_type="constant",
        logging_steps=5,
        save_steps=STEPS // 2,
        dataloader_pin_memory=False,
    )
    data: Any = [{"input_ids": ids, "labels": ids} for ids in counting]
    trainer = transformers.Trainer(
        new_model(), arguments, train_dataset=data, callbacks=[LogStatistics()]
    )
    trainer.train(resume_from_checkpoint=resume)


def plot() -> None:
    events = EventAccumulator(LOGS).Reload()
    figure = Figure(figsize=(9, 6), layout="constrained")
    titles = {
        "/output/forward/rms": "Activation scale (RMS)",
        "/output/backward/rms": "Gradient scale (RMS)",
        ".mlp.c_fc/params.weight/update/rms": "Update of the MLP's first weight (RMS)",
        ".mlp.act/quietest": "How often the quietest unit fires (0 is dead)",
    }
    for axes, (tag, title) in zip(figure.subplots(2, 2).flat, titles.items(), strict=True):
        for block in range(BLOCKS):
            points = events.Scalars(f"transformer.h.{block}{tag}")
            axes.plot([p.step for p in points], [p.value for p in points], label=f"block {block}")
        axes.axvline(STEPS // 2, color="gray", linestyle=":", label="resumed")
        axes.set(title=title, xlabel="step", yscale="log" if "RMS" in title else "linear")
    axes.legend(frameon=False)
    figure.savefig("monitor_training.png", dpi=100)


def main() -> None:
    with TemporaryDirectory() as folder:
        train(folder, STEPS // 2, resume=False)
        train(folder, STEPS, resume=True)
    plot()
    print(f"Wrote monitor_training.png. For every statistic: tensorboard --logdir {LOGS}")


if __name__ == "__main__":
    main()
