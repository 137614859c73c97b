"""A trainer whose set-up methods have other names: a decorator without `functools.wraps`, and a lambda."""

from common import Samples, config, report
from flaky import Flaky
from torch.utils.data import DataLoader


def decorate(method):
    def wrapper(self):
        return method(self)

    return wrapper


class Decorated(Flaky):
    configure_model = decorate(Flaky.configure_model)
    train_dataloader = lambda self: DataLoader(Samples(16), 4)  # noqa: E731


if __name__ == "__main__":
    trainer = Decorated(config(max_epochs=1))
    report(trainer, trainer.fit())
