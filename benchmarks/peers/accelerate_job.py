"""The workload in Accelerate: `save_state`, `load_state`, a seedable sampler and `skip_first_batches`."""

# ruff: noqa: E402
import shutil

from lean import hide_optional_libraries

hide_optional_libraries()

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import set_seed
from torch.utils.data import DataLoader
from workload import Workload


def train(workload: Workload) -> None:
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(use_seedable_sampler=True))
    set_seed(0)
    model = workload.model()
    # With a generator of its own, starting the loader does not draw from the restored global one.
    loader = DataLoader(
        workload.dataset(), workload.batch_size, shuffle=True, generator=torch.Generator().manual_seed(0)
    )
    model, optimizer, loader = accelerator.prepare(model, workload.optimizer(model), loader)
    run, step = workload.folder / "run", 0
    if saved := sorted(run.glob("step-*")):
        accelerator.load_state(str(saved[-1]))
        step = int(saved[-1].name.removeprefix("step-"))

    def save() -> None:
        # save_state is not atomic, so a checkpoint gets its name only once it is whole.
        accelerator.save_state(str(run / f"partial-{step}"))
        accelerator.wait_for_everyone()
        if accelerator.is_main_process:
            (run / f"partial-{step}").rename(run / f"step-{step:09}")
            for old in sorted(run.glob("step-*"))[:-2]:
                shutil.rmtree(old)

    while step < workload.steps:
        epoch, done = divmod(step, len(loader))
        batches = accelerator.skip_first_batches(loader, done) if done else loader
        batches.set_epoch(epoch)
        for batch in batches:
            accelerator.backward(workload.loss(model, batch))
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            workload.finished(step, model)
            if step % workload.checkpoint_every == 0:
                save()
            if step == workload.steps:
                break
    accelerator.end_training()


if __name__ == "__main__":
    train(Workload.from_command_line())
