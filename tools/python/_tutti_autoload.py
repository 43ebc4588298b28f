"""PyTorch calls this at the end of `import torch`, so that a program can name the backend with no import of its own.

It stands outside the package, since PyTorch makes any exception here fatal, also for programs that never use Tutti.
"""

import importlib.util
import warnings
from pathlib import Path


def autoload() -> None:
    import torch

    found = importlib.util.find_spec("tutti")
    is_shadowed = not found or found.origin != str(Path(__file__).parent / "tutti/__init__.py")
    if is_shadowed or torch.__version__ < "2.10" or not torch.distributed.is_available():
        return
    try:
        from tutti import _torch_hooks
    except ImportError as error:
        warnings.warn(f"the backend 'tutti' is not available: {error}", stacklevel=1)
    else:
        _torch_hooks.install()
