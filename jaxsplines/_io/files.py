"""Save results as .npz files: their arrays, and a JSON description of how these fit together."""

import contextlib
import json
import os
import secrets
import shutil
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import jax
import jax.numpy as jnp
import numpy as np

from jaxsplines._backend.settings import own_settings
from jaxsplines._data.arrays import is_traced
from jaxsplines._data.times import is_zoned, zoned
from jaxsplines._io.file_format import VERSION, Record, check, map_children
from jaxsplines._io.migration import migrate
from jaxsplines._io.precision import narrowed
from jaxsplines._io.records import from_records, to_records

_MANIFEST = "jaxsplines"
# What zipfile, NumPy and the readers here raise on bytes that are not what `save` wrote.
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, OSError, RuntimeError),
    *(AttributeError, LookupError, TypeError, ValueError),
)


@own_settings
def save(path: str | os.PathLike[str], result: Any, *, compact: bool = True) -> None:
    """Write a result to a file that this and every later release can `load`.

    The file holds no code. It appears whole or not at all, and replaces any file at `path`,
    whose permissions it keeps.

    Args:
        path: Used as given; `.npz` is the fitting suffix.
        result: A spline, basis, layer, selection or fit of any kind; or dicts, lists and
            tuples of these, arrays, numbers and strings.
        compact: Whether fits drop their data, as `Fit.compact` does.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"The path comes first: save(path, result). Got {type(path).__name__}.")
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save {path}: there is no directory {target.parent}.")
    arrays: dict[str, np.ndarray] = {}
    records = to_records(result, compact)
    manifest = {"version": VERSION, "result": _encode(records, "result", arrays)}
    _checked(records)
    arrays[_MANIFEST] = np.array(json.dumps(manifest).encode())

    draft = target.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            np.savez(file, **arrays)  # type: ignore[arg-type]
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


@own_settings
def load(path: str | os.PathLike[str]) -> Any:
    """Read what `save` wrote, bit for bit; with x64 off, float64 results become float32.

    Raises:
        ValueError: If the file is damaged, is not from `save` or needs a newer release; or if
            x64 is off and it holds JAX integers that need 64 bits.
    """
    with open(path, "rb") as file:
        if not b"PK".startswith(file.read(2)):
            raise ValueError(f"{path} was not written by jaxsplines.save: it is not an .npz file.")
        with _reporting_damage(path):
            arrays = _read_archive(file)
    if _MANIFEST not in arrays:
        raise ValueError(f"{path} was not written by jaxsplines.save: it is some other archive.")
    with _reporting_damage(path):
        manifest = json.loads(arrays[_MANIFEST].item())
        is_newer = manifest["version"] > VERSION
    if is_newer:
        raise ValueError(
            f"{path} has format version {manifest['version']}, but this release reads versions "
            f"up to {VERSION}. Upgrade jaxsplines to open it."
        )
    with _reporting_damage(path), jax.enable_x64(True):
        records = _checked(_decode(migrate(manifest, arrays)["result"], arrays))
    records = narrowed(records)
    with _reporting_damage(path):
        return from_records(records)


@contextlib.contextmanager
def _reporting_damage(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise ValueError(f"{path} is truncated or damaged ({error}).") from error


def _read_archive(file: BinaryIO) -> dict[str, np.ndarray]:
    """The arrays of a file from `save`, or none if it is some other archive."""
    # NumPy reads only as far as an array's header says, and so may never reach the checksum.
    with zipfile.ZipFile(file) as archive:
        if (entry := archive.testzip()) is not None:
            raise ValueError(f"entry {entry} fails its checksum")
    with np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
        return dict(arrays) if _MANIFEST in arrays else {}


def _checked(node: Any) -> Any:
    """Return `node`, or raise a `ValueError` if the parts of some record do not fit together."""
    if not isinstance(node, Record):
        return map_children(_checked, node)
    check(node, {})
    return node


def _encode(node: Any, where: str, arrays: dict[str, np.ndarray]) -> Any:
    """Describe `node` for JSON, and add its arrays to `arrays`."""

    def child(value: Any, step: str) -> Any:
        return _encode(value, where + step, arrays)

    if isinstance(node, jax.Array | np.ndarray | np.generic):
        return _encode_array(node, where, arrays)
    if node is None or isinstance(node, bool | int | str):
        return node
    if isinstance(node, float):
        return {"float": node.hex()}
    if isinstance(node, Record):
        fields = {name: child(value, f".{name}") for name, value in node.fields.items()}
        return {"record": node.type, "fields": fields}
    if type(node) in (list, tuple):
        return {type(node).__name__: [child(item, f"[{i}]") for i, item in enumerate(node)]}
    if type(node) is dict:
        return {"dict": [[child(k, " (a key)"), child(v, f"[{k!r}]")] for k, v in node.items()]}
    raise TypeError(
        f"Cannot save {where}, which is a {type(node).__name__}. A file can hold splines, "
        "bases, layers, selections, fits, NumPy and JAX arrays, numbers and strings, and dicts, "
        "lists and tuples of these. Convert a column or an index with .to_numpy()."
    )


def _encode_array(array: Any, where: str, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    if is_traced(array):
        raise TypeError("A traced result cannot be saved. Call save outside jit, vmap or grad.")
    kind = "jax" if isinstance(array, jax.Array) else "numpy"
    kind = "scalar" if isinstance(array, np.generic) else kind
    kind = "zoned" if is_zoned(array) else kind
    values = np.asarray(array)
    if values.dtype == object and all(isinstance(item, str) for item in values.flat):
        values = values.astype(str)
    if values.dtype == jnp.bfloat16:
        kind, values = "bfloat16", values.view(np.uint16)
    if values.dtype.kind not in "biufcmMSU" or isinstance(array, np.ma.MaskedArray):
        raise TypeError(f"Cannot save {where}: it is not a plain array of numbers, dates or text.")
    name = str(len(arrays))
    arrays[name] = values
    return {"array": name, "kind": kind}


def _decode(node: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    match node:
        case None | bool() | int() | str():
            return node
        case {"float": str(digits)}:
            return float.fromhex(digits)
        case {"array": name, "kind": "numpy"}:
            return arrays[name]
        case {"array": name, "kind": "zoned"}:
            return zoned(arrays[name])
        case {"array": name, "kind": "scalar"}:
            return arrays[name][()]
        case {"array": name, "kind": "jax"}:
            return jax.device_put(arrays[name])
        case {"array": name, "kind": "bfloat16"}:
            return jax.device_put(arrays[name].view(jnp.bfloat16))
        case {"list": items}:
            return [_decode(item, arrays) for item in items]
        case {"tuple": items}:
            return tuple(_decode(item, arrays) for item in items)
        case {"dict": pairs}:
            return {_decode(key, arrays): _decode(value, arrays) for key, value in pairs}
        case {"record": str(name), "fields": dict(fields)}:
            return Record(name, {key: _decode(value, arrays) for key, value in fields.items()})
    raise ValueError(f"unknown entry {node!r:.60}")
