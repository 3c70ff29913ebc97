import os

import pytest


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """Each test runs in a folder of its own, and sees none of the developer's settings or keys."""
    for name in list(os.environ):
        if name.startswith(("PLANGATE_", "LANGSMITH_", "LANGCHAIN_")) or name.endswith(("_API_KEY", "_ACCESS_KEY")):
            monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
