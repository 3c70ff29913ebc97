"""The page that shows why a run did what it did."""

from plangate.viewer.page import export
from plangate.viewer.server import Viewer, serve

__all__ = ["Viewer", "export", "serve"]
