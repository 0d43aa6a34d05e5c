"""Trains, saves and resumes under Accelerate and Lightning, as their users would.

Run it as `python -m te_mlir client_cases.py FOLDER DEVICE`. It names te_mlir nowhere.
"""

import sys
from pathlib import Path

import accelerate
import lightning
import torch
import transformer_engine.pytorch as te
from torch import nn

FOLDER, DEVICE = Path(sys.argv[1]), sys.argv[2]
STEPS = 4


def build(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(32, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 16))


def draw_batch():
    return torch.randn(16, 32, generator=torch.Generator().manual_seed(0))


def compute_loss(model, x):
    return (model(x).float() - x[:, :16]).square().mean()


def check(whole, resumed, model):
    """The run learns in FP8, and one that resumes it half way gives the same losses."""
    assert whole[-1] < 0.7 * whole[0], whole
    assert resumed == whole[STEPS // 2 :], (whole, resumed)
    assert isinstance(model[0], te.Linear)
    assert (model[0].fp8_scale[:3] != 1).all()


def run_accelerate():
    def train(seed, resumes):
        options = accelerate.utils.TERecipeKwargs(amax_history_len=8, margin=1, interval=1)
        accelerator = accelerate.Accelerator(
            mixed_precision="fp8", kwargs_handlers=[options], cpu=DEVICE == "cpu"
        )
        model, losses = build(seed), []
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        model, optimizer = accelerator.prepare(model, optimizer)
        if resumes:
            accelerator.load_state(FOLDER / "accelerate")
        for index in range(STEPS // 2 if resumes else 0, STEPS):
            if index == STEPS // 2 and not resumes:
                accelerator.save_state(FOLDER / "accelerate")
            loss = compute_loss(model, draw_batch().to(accelerator.device))
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return losses, model

    check(train(0, resumes=False)[0], *train(1, resumes=True))


class Task(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model, self.losses = model, []

    def training_step(self, batch):
        loss = compute_loss(self.model, batch)
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


class ResumableTask(Task):
    def configure_model(self):
        """By itself, the trainer converts the layers only after it has loaded a checkpoint."""
        self.trainer.precision_plugin.convert_module(self)


def run_lightning():
    def train(task, epochs, checkpoint=None):
        trainer = lightning.Trainer(
            precision="transformer-engine",
            accelerator=DEVICE,
            devices=1,
            max_epochs=epochs,
            barebones=True,
            default_root_dir=FOLDER,
        )
        batches = torch.utils.data.DataLoader([draw_batch()], batch_size=None)
        trainer.fit(task, batches, ckpt_path=checkpoint)
        return trainer

    whole, resumed = Task(build(0)), ResumableTask(build(1))
    train(whole, STEPS)
    train(Task(build(0)), STEPS // 2).save_checkpoint(FOLDER / "lightning.ckpt")
    train(resumed, STEPS, FOLDER / "lightning.ckpt")
    check(whole.losses, resumed.losses, resumed.model)

    # Lightning converts nothing in a model whose author has chosen its quantized layers.
    mixed = Task(nn.Sequential(te.Linear(32, 32), nn.Linear(32, 16)))
    train(mixed, 1)
    assert type(mixed.model[1]) is nn.Linear


if __name__ == "__main__":
    run_accelerate()
    run_lightning()
