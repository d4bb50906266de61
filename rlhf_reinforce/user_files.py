"""Makes a user's Python file a module that hides no other, and that a child process can import by its name.

A `spawn` pool sends a function to its workers as a module's name and its own. So the file's path is spelled out in the
module's name, under this one, and importing this one installs the finder that reads it.
"""

import sys
from functools import cache
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import quote, unquote

__path__: list[str] = []  # Python looks for modules only under a package


def import_file(path: Path) -> ModuleType:
    """Runs a file once, however many things are taken from it, and again if it has been edited. `path` is absolute."""
    return _run(path, path.read_bytes())


def add_neighbours(path: Path) -> None:
    """Lets a file import those beside it."""
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))


@cache
def _run(path: Path, source: bytes) -> ModuleType:
    spelled = quote(str(path), errors="surrogateescape").replace(".", "%2E")  # a dot would start a submodule
    spec = _Finder.find_spec(f"{__name__}.{spelled}")
    assert spec
    module = sys.modules[spec.name] = module_from_spec(spec)
    exec(compile(source, path, "exec"), vars(module))
    return module


class _Finder:
    @staticmethod
    def find_spec(name: str, *_: Any) -> ModuleSpec | None:
        if not name.startswith(prefix := f"{__name__}."):
            return None
        path = Path(unquote(name.removeprefix(prefix), errors="surrogateescape"))
        if not path.is_absolute():  # as from a relative import
            return None
        add_neighbours(path)
        return spec_from_file_location(name, path, loader=_Loader(name, str(path)))


class _Loader(SourceFileLoader):
    def get_code(self, name: str) -> Any:
        """Never from cached bytecode, which misses an edit of the same size within the same second."""
        return self.source_to_code(self.get_data(self.path), self.path)


sys.meta_path.append(_Finder)
