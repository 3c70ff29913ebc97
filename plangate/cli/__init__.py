"""The plangate command."""

from plangate.cli.app import main

__all__ = ["main"]
