"""Does a faster inference path give the same answers as its reference?

The public names are those of `__init__.pyi`. Each is imported on first use, so that the command line starts quickly.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
