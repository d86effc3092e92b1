"""Capture a language model's residual stream once, analyze it anywhere, and inject stored vectors back."""

import lazy_loader

__version__ = "0.4.0"

# __init__.pyi lists the public names. Lazy imports keep heavy libraries out of `import basinscope` and `--help`.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
