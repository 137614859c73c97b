import hardy
from hardy.callbacks import TRAINER_HOOKS, Callbacks, Hook


def test_listeners_are_called_in_order_and_only_for_their_own_hooks():
    calls = []
    callbacks = Callbacks(
        {Hook.VALIDATION_END: lambda metrics: calls.append(("first", metrics))},
        {Hook.EPOCH_END: lambda: calls.append("other hook")},
        {Hook.VALIDATION_END: lambda metrics: calls.append(("last", metrics))},
    )
    callbacks.call(Hook.VALIDATION_END, {"val/loss": 1})
    callbacks.call(Hook.FIT_END)
    assert calls == [("first", {"val/loss": 1}), ("last", {"val/loss": 1})]
    assert (callbacks.has(Hook.EPOCH_END), callbacks.has(Hook.FIT_END)) == (True, False)


def test_every_hook_of_the_trainer_is_dispatched():
    for kind in (hardy.Trainer, hardy.Callback):
        assert {name for name in vars(kind) if name.startswith("on_")} == {*TRAINER_HOOKS, "on_test_end"}
