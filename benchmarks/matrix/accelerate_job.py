"""Accelerate with `save_state`, `skip_first_batches`, `gather_for_metrics`, timeouts and a save on SIGTERM."""

import signal
import sys
from datetime import timedelta

import torch
from accelerate import Accelerator, DataLoaderConfiguration, InitProcessGroupKwargs
from accelerate.utils import set_seed
from matrix.workload import CHECKPOINT_EVERY, EPOCHS, Workload
from torch.utils.data import DataLoader


def train(workload: Workload) -> None:
    accelerator = Accelerator(
        cpu=True,
        dataloader_config=DataLoaderConfiguration(use_seedable_sampler=True),
        kwargs_handlers=[InitProcessGroupKwargs("gloo", timeout=timedelta(seconds=workload.timeout))],
    )
    set_seed(0)
    model = workload.model()
    loader = DataLoader(
        workload,
        workload.batch_size,
        shuffle=True,
        num_workers=1,
        timeout=workload.timeout,
        # Or starting it would draw from the restored random state.
        generator=torch.Generator().manual_seed(0),
    )
    model, optimizer, loader, val_loader = accelerator.prepare(
        model, workload.optimizer(model), loader, DataLoader(workload.validation_set, workload.batch_size)
    )
    step = _resume(accelerator, workload)
    signal.signal(signal.SIGTERM, lambda *_: accelerator.set_trigger())
    first_epoch, done = divmod(step, len(loader))
    for epoch in range(first_epoch, EPOCHS):
        loader.set_epoch(epoch)
        model.train()
        for batch in accelerator.skip_first_batches(loader, done) if epoch == first_epoch else loader:
            accelerator.backward(workload.loss(model, batch, step))
            optimizer.step()
            optimizer.zero_grad()
            workload.updated(model)
            step += 1
            must_stop = accelerator.check_trigger()
            if must_stop or step % CHECKPOINT_EVERY == 0:
                _save(accelerator, workload, step)
            if must_stop:
                sys.exit(128 + signal.SIGTERM)
        model.eval()
        with torch.no_grad():
            losses = [
                accelerator.gather_for_metrics(workload.validation_losses(model, b)) for b in val_loader
            ]
    workload.finished(accelerator.unwrap_model(model), torch.cat(losses).mean().item())
    accelerator.end_training()


def _resume(accelerator: Accelerator, workload: Workload) -> int:
    if not (saved := sorted(workload.run_dir.glob("step-*"))):
        return 0
    accelerator.load_state(str(saved[-1]))
    return int(saved[-1].name.removeprefix("step-"))


def _save(accelerator: Accelerator, workload: Workload, step: int) -> None:
    """`save_state` is not atomic, so a checkpoint gets its name only once it is whole."""
    partial = workload.run_dir / f"partial-{step}"
    accelerator.save_state(str(partial))
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        partial.rename(workload.run_dir / f"step-{step:09}")
    accelerator.wait_for_everyone()
