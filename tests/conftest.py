import os
import sqlite3
from contextlib import closing

import pytest


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """Each test runs in a folder of its own, and sees none of the developer's settings or keys."""
    for name in list(os.environ):
        if name.startswith(("PLANGATE_", "LANGSMITH_", "LANGCHAIN_")) or name.endswith(("_API_KEY", "_ACCESS_KEY")):
            monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["memory", "sqlite"])
def saver(request):
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.checkpoint.sqlite import SqliteSaver

    if request.param == "memory":
        yield InMemorySaver()
        return
    with closing(sqlite3.connect("checkpoints.db", check_same_thread=False)) as connection:
        connection.execute("PRAGMA synchronous = OFF")
        yield SqliteSaver(connection)
