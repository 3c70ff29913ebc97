"""The plangate command."""
