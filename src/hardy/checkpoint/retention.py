"""Which checkpoints to keep, and deleting the rest."""

from collections.abc import Callable, Sequence

from hardy.checkpoint.catalog import Catalog, Listing, Name
from hardy.rundir.ownership import Ownership


def surplus(names: Sequence[Name], keep: int, run_id: str) -> list[Name]:
    """The checkpoints to delete. One that was copied in from another run is never among them."""
    own = sorted(name for name in names if name.run_id == run_id)
    last_of_step = list({name.step: name for name in own}.values())
    kept = {*last_of_step[-keep:], *[name for name in own if name.is_best][-1:]}
    kept |= set({name.step: name for name in own if name.is_milestone}.values())
    return [name for name in own if name not in kept]


class Retention:
    """Deletes old and unfinished checkpoints, on rank 0. Whatever goes wrong here is only a warning."""

    def __init__(
        self, catalog: Catalog, ownership: Ownership, keep: int, warn: Callable[[str], None]
    ) -> None:
        self._catalog, self._ownership, self._keep, self._warn = catalog, ownership, keep, warn

    def sweep(self, serial: int) -> None:
        """Remove what was cut short before this attempt's save of that number. A rescue may have begun since."""
        if listing := self._list(None):
            self._sweep(listing, serial)

    def prune(self, good_step: int, committed: Name | None = None) -> None:
        """Apply `keep`, after a commit or a load. A checkpoint of a later step may be bad, and displaces none."""
        if listing := self._list(committed):
            self._sweep(listing, committed.serial if committed else 0)
            known = [name for name in listing.usable if name.step <= good_step]
            for name in surplus(known, self._keep, self._ownership.run_id):
                self._try(self._catalog.delete, name)

    def _sweep(self, listing: Listing, serial: int) -> None:
        for name in listing.unfinished:
            if (name.attempt, name.serial) < (self._ownership.attempt, serial):
                self._try(self._catalog.delete, name)
        for name in listing.still_marked:
            self._try(self._catalog.unmark, name)

    def _list(self, hint: Name | None) -> Listing | None:
        try:
            return self._catalog.list(str(hint) if hint else None, self._ownership.claim)
        except OSError as error:
            self._warn(f"Could not list the old checkpoints: {error}")
            return None

    def _try(self, remove: Callable[[Name], None], name: Name) -> None:
        try:
            if not self._ownership.is_replaced():
                remove(name)
        except OSError as error:
            self._warn(f"Could not remove {name}: {error}")
