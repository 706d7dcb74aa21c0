"""Hashes of the user's code and Python objects, the same in every process and on every machine."""

import ast
import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from functools import cache, lru_cache
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

# What Python adds to a class, some of it only once the class is used or pickled.
_CLASS_INTERNALS = frozenset(
    [
        "__dict__",
        "__weakref__",
        "__doc__",
        "__annotations__",
        "__slotnames__",
        "__firstlineno__",
        "_abc_impl",
        "__dataclass_fields__",
        "__dataclass_params__",
        "__annotate_func__",
        "__annotations_cache__",
    ]
)
_CONSTANTS = (str, int, float, tuple, type, FunctionType)
# The source of each of the user's modules, as this process last loaded it.
_loaded: dict[Path, bytes] = {}


def module_digest(name: str) -> str:
    """Covers a module and the user's other modules that it imports, or an installed version."""
    parts = (f"{module}:{_content(module, file)}" for module, file in _imported(name, set()))
    return _hash("\n".join(sorted(parts)).encode())


def reload_edited(name: str) -> None:
    """Reload a module whose source, or that of one it imports, has changed since it was loaded.

    Otherwise a notebook would store the old code's result under the new code's digest.
    """
    stale = False
    for module, file in list(_imported(name, set())):
        if file is None or file.suffix != ".py":
            continue
        source, compiled = file.read_bytes(), Path(importlib.util.cache_from_source(str(file)))
        newer = compiled.exists() and file.stat().st_mtime_ns > compiled.stat().st_mtime_ns
        if _loaded[file] != source if file in _loaded else newer:
            stale = True
            with suppress(OSError):  # Python would trust it after an edit within the same second
                compiled.unlink()
        if stale and module in sys.modules:
            importlib.reload(sys.modules[module])
        _loaded[file] = source


def object_digest(value: object, *, exact: bool = True) -> str:
    """Covers an object's attributes, tensors and code. Unless `exact`, only shapes and names."""
    return _hash("\n".join(_Describer(exact).describe(value)).encode(errors="backslashreplace"))


def _hash(content: Any) -> str:
    return hashlib.sha256(content).hexdigest()


def _imported(name: str, seen: set[str]) -> Iterator[tuple[str, Path | None]]:
    """Modules, each after those that it imports: the user's with a file, installed ones without."""
    top = name.partition(".")[0]
    if name in seen or top in sys.stdlib_module_names or top in ("fedad", "__main__", ""):
        return
    seen.add(name)
    if name != top:
        yield from _imported(name.rpartition(".")[0], seen)
    if _is_installed(top):
        if name == top:
            yield top, None
    elif (spec := _find(name)) and spec.origin and Path(spec.origin).is_file():
        file = Path(spec.origin)
        for other in _imports(file.read_bytes(), spec.parent) if file.suffix == ".py" else ():
            yield from _imported(other, seen)
        yield name, file


def _find(name: str) -> ModuleSpec | None:
    """Where a module is, without importing it or its parents."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    if "." not in name:
        return importlib.util.find_spec(name)
    parent = _find(name.rpartition(".")[0])
    folders = list(parent.submodule_search_locations or ()) if parent else []
    # By its last part: a namespace package's spec would look for its parent in sys.modules.
    found = PathFinder.find_spec(name.rpartition(".")[2], folders)
    if found:
        found.name = name
    return found


def _is_installed(top: str) -> bool:
    spec = _find(top)
    place = spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), None))
    return bool(place and {"site-packages", "dist-packages"} & set(Path(place).parts))


@lru_cache(maxsize=4096)
def _imports(source: bytes, package: str | None) -> list[str]:
    names: list[str] = []
    with suppress(SyntaxError):  # importing the module reports it
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and (package or not node.level):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names += [f"{base}.{alias.name}" for alias in node.names]
    return names


def _content(module: str, file: Path | None) -> str:
    return _hash(file.read_bytes().replace(b"\r\n", b"\n")) if file else _release(module)


@cache
def _release(top: str) -> str:
    """An installed package's version. One that came from a folder counts by its files too."""
    try:
        found = [metadata.distribution(top)]
    except metadata.PackageNotFoundError:
        found = list(map(metadata.distribution, metadata.packages_distributions().get(top, ())))
    parts = [package.version.partition("+")[0] for package in found]
    for package in found:
        if package.read_text("direct_url.json"):
            parts += [f.hash.value for f in package.files or () if f.hash and f.suffix == ".py"]
    return " ".join(sorted(parts))


class _Describer:
    """Lines that describe an object as pickling would see it, with the user's code spelt out."""

    def __init__(self, exact: bool) -> None:
        self._exact = exact
        self._open: list[int] = []
        self._named: dict[int, object] = {}

    def describe(self, value: Any) -> Iterator[str]:
        if value is None or isinstance(value, str | int | float | complex):
            yield repr(value)
        elif isinstance(value, bytes | bytearray):
            yield _hash(value)
        elif id(value) in self._open:
            yield f"cycle {self._open.index(id(value))}"
        else:
            self._open.append(id(value))
            yield f"{type(value).__qualname__}("
            for part in self._parts(value):
                yield from self.describe(part)
            yield ")"
            self._open.pop()

    def _parts(self, value: Any) -> list[Any]:
        torch = sys.modules.get("torch")
        if type(value) in (list, tuple):
            return list(value)
        if type(value) is dict:
            return list(value.items())
        if isinstance(value, Set):
            return sorted(object_digest(item, exact=self._exact) for item in value)
        if torch and isinstance(value, torch.Tensor):
            if torch.nn.parameter.is_lazy(value):
                return []
            flat = value.detach().to_dense().cpu().contiguous().reshape(-1)
            content = _hash(flat.view(torch.uint8).numpy()) if self._exact else None
            return [tuple(value.shape), str(value.dtype), value.requires_grad, content]
        if isinstance(value, CodeType):
            return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
        if isinstance(value, ModuleType):
            return [value.__name__, module_digest(value.__name__)]
        if isinstance(value, type | FunctionType):
            return self._code(value)
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        if isinstance(value, property):
            return [value.fget]
        try:
            reduced = value.__reduce_ex__(4)
        except Exception:  # a lock or an open file, whose state is no setting
            return [getattr(value, "func", None)]
        if isinstance(reduced, str):
            return [reduced, getattr(value, "__wrapped__", None)]
        state = [list(part) if isinstance(part, Iterator) else part for part in reduced]
        return [type(value), *state]

    def _code(self, value: Any) -> list[Any]:
        module = str(value.__module__)
        name = [module, value.__qualname__]
        if not self._exact or id(value) in self._named:
            return name
        self._named[id(value)] = value
        top = module.partition(".")[0]
        library = top in sys.stdlib_module_names or top == "fedad" or _is_installed(top)
        code: list[Any] = [*name, module_digest(module)]
        if isinstance(value, type):
            members = sorted(
                item for item in vars(value).items() if item[0] not in _CLASS_INTERNALS
            )
            return code if library else [*code, value.__bases__, members]
        cells = []
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # a variable that is not assigned yet
                cells.append(cell.cell_contents)
        if library:  # a decorator's wrapper may hold the user's function
            return [*code, cells]
        used = _globals(value.__code__, value.__globals__)
        if module != "__main__":  # a module's lists and tensors come from its source, or are caches
            used = {key: item for key, item in used.items() if isinstance(item, _CONSTANTS)}
        return [*code, cells, value.__code__, value.__defaults__, value.__kwdefaults__, used]


def _globals(code: CodeType, namespace: Mapping[str, Any]) -> dict[str, Any]:
    used = {name: namespace[name] for name in code.co_names if name in namespace}
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            used |= _globals(inner, namespace)
    return used
