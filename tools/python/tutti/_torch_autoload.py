"""PyTorch calls this at the end of `import torch`, so that a program can name the backend with no import of its own."""


def autoload() -> None:
    import torch

    if torch.__version__ >= "2.10" and torch.distributed.is_available():
        from tutti import _torch_hooks

        _torch_hooks.install()
