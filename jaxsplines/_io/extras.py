"""Import the packages that only some features need."""

import importlib
from types import ModuleType


def require(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or raise an `ImportError` that gives the command to install it.

    Args:
        module: Its dotted name.
        extra: The extra of jaxsplines that brings it.
        purpose: What needs it, as the subject of a sentence.
    """
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        # A package that is installed but broken should speak for itself.
        if (error.name or "").partition(".")[0] != package:
            raise
        raise ModuleNotFoundError(
            f"{purpose} needs {package}, which is not installed. "
            f'Install it with: pip install "jaxsplines[{extra}]"',
            name=package,
        ) from None
