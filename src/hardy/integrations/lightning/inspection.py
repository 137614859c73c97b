"""Telling the user's classes and methods from Lightning's, without importing either of its packages."""

_PACKAGES = ("lightning", "pytorch_lightning", "torch")


def is_lightning(thing: object, kind: str) -> bool:
    """Check a type by name, so that `lightning.pytorch` and `pytorch_lightning` both do."""
    return any(base.__name__ == kind and not is_users(base) for base in type(thing).__mro__)


def is_users(kind: type) -> bool:
    is_library = kind.__module__.partition(".")[0] in _PACKAGES and ".demos." not in kind.__module__
    return kind is not object and not is_library


def defines(owner: object, name: str) -> bool:
    """Whether the user wrote this method."""
    if owner is None:
        return False
    return name in vars(owner) or ((home := _home(owner, name)) is not None and is_users(home))


def implements(callback: object, name: str) -> bool:
    """Whether a callback has more for this method than the empty one of Lightning's base class."""
    return defines(callback, name) or getattr(_home(callback, name), "__name__", "Callback") != "Callback"


def users_methods(owner: object) -> list[str]:
    own = (vars(base).items() for base in type(owner).__mro__ if is_users(base))
    return [name for items in own for name, value in items if callable(value) and not name.startswith("__")]


def _home(owner: object, name: str) -> type | None:
    return next((base for base in type(owner).__mro__ if name in vars(base)), None)
