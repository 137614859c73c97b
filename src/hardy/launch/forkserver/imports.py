"""Which of a script's imports can be done ahead of it. This reads source and runs none of it."""

import ast
import importlib.util
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from pathlib import Path

from hardy.launch.flags import Program

_CHANGES_ENVIRONMENT = re.compile(
    r"environ\[[^\n]*\] \+?= |environ\.(setdefault|update|pop)\(|\b(putenv|load_dotenv)\("
)
_CHANGES_PATH = re.compile(r"sys\.path(\.insert\(|\[[^\n]*\] = | = )")


@dataclass
class Imports:
    """The installed modules that a script imports at its top level, directly or through the user's own
    modules. Those are never preloaded: they may do anything on import, and may be edited between starts."""

    early: dict[str, set[str]] = field(default_factory=dict)
    """Each module, with the names taken from it."""
    late: list[str] = field(default_factory=list)
    """Those that come after `setup`, and so may depend on it."""
    setup: str | None = None
    """The first line that changes the environment or the front of `sys.path`."""
    sets_environment: bool = False
    _seen: set[Path] = field(default_factory=set)

    @classmethod
    def of(cls, program: Program) -> "Imports":
        imports, path = cls(), [program.first_import_path, *sys.path]
        if program.is_module:
            imports._follow(f"{program.target}.__main__", set(), path, own=True)
        else:
            imports._read(Path(program.target), "", path)
        return imports

    def _read(self, file: Path, package: str, path: list[str]) -> None:
        if file in self._seen or not file.is_file():
            return
        self._seen.add(file)
        try:
            tree = ast.parse(file.read_bytes())
        except (OSError, SyntaxError, ValueError):
            return  # The ranks will report it, in Python's own words.
        for statement in tree.body:
            if isinstance(statement, ast.Import):
                for alias in statement.names:
                    self._follow(alias.name, set(), path)
            elif isinstance(statement, ast.ImportFrom) and (package or not statement.level):
                base = package.rsplit(".", statement.level - 1)[0] if statement.level else None
                module = ".".join(filter(None, [base, statement.module]))
                self._follow(module, {alias.name for alias in statement.names} - {"*"}, path)
            elif not isinstance(statement, ast.FunctionDef | ast.ClassDef) and not self.sets_environment:
                code = ast.unparse(statement)
                self.sets_environment = bool(_CHANGES_ENVIRONMENT.search(code))
                if self.sets_environment or (not self.setup and _CHANGES_PATH.search(code)):
                    self.setup = f"{file.name}, line {statement.lineno}"

    def _follow(self, module: str, names: set[str], path: list[str], own: bool = False) -> None:
        top = module.partition(".")[0]
        if top in sys.stdlib_module_names:
            return
        if not own and (top == "hardy" or _is_installed(top, path)):
            if self.setup:
                self.late.append(module)
            else:
                self.early.setdefault(module, set()).update(names)
            return
        for name in [module, *(f"{module}.{name}" for name in sorted(names))]:
            for file, package in _sources(name, path):
                self._read(file, package, path)


def _is_installed(top: str, path: list[str]) -> bool:
    spec = PathFinder.find_spec(top, path)
    places = [spec.origin or "", *(spec.submodule_search_locations or [])] if spec else []
    return any({"site-packages", "dist-packages"} & set(Path(place).parts) for place in places)


def _sources(module: str, path: list[str]) -> Iterator[tuple[Path, str]]:
    """Each file that importing a module runs, with the package that its relative imports start from."""
    parts = module.split(".")
    for depth, part in enumerate(parts):
        spec = PathFinder.find_spec(part, path)
        if spec is None and depth == 0 and part not in sys.modules:
            spec = importlib.util.find_spec(part)  # An editable install may have a finder of its own.
        if spec is None:
            return
        path = list(spec.submodule_search_locations or [])
        if spec.origin and spec.origin.endswith(".py"):
            yield Path(spec.origin), ".".join(parts[: depth + bool(path)])
