"""The ops inside Transformers models: in training, in generation, and as configs worked out from a model."""

import lazy_loader

# The names in __init__.pyi load on first use: `fuse_head` on a model of another kind does not need Transformers.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
