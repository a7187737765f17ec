"""Clean an open-world detector's unknown boxes, within a budget of lost novel objects.

The public names are listed in `__init__.pyi`, for editors and type checkers.
They are imported on first use, so that `load_filter` starts neither FiftyOne nor its database.
"""

import lazy_loader

__version__ = "0.2.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
