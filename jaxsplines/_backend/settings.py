"""Keep the JAX settings with which callers check their own code from applying to ours.

The library mixes counts with floats on purpose. An eager call also sends small constants to the
device, and reads the flags back.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import jax

Public = TypeVar("Public", bound=Callable)

_SPECIAL_METHODS = ("__init__", "__call__", "__getitem__")


def own_settings(public: Public) -> Public:
    """Decorate a public function, or a class for the sake of its public methods and properties."""
    if isinstance(public, type):
        for name, member in list(vars(public).items()):
            if name in _SPECIAL_METHODS or not name.startswith("_"):
                setattr(public, name, _member_with_own_settings(member))
        return public

    @functools.wraps(public)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with (
            jax.numpy_dtype_promotion("standard"),
            jax.transfer_guard_host_to_device("allow"),
            jax.transfer_guard_device_to_device("allow"),
            jax.transfer_guard_device_to_host("allow"),
        ):
            return public(*args, **kwargs)

    return wrapped  # type: ignore[return-value]


def _member_with_own_settings(member: Any) -> Any:
    if isinstance(member, property):
        return property(own_settings(member.fget))  # type: ignore[type-var]
    if isinstance(member, classmethod):
        return classmethod(own_settings(member.__func__))
    return own_settings(member) if inspect.isfunction(member) else member
