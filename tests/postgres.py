"""A real Postgres on loopback for heavy tests: `from postgres import postgres_url  # noqa: F401`."""

import atexit
import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from functools import cache
from pathlib import Path

import psycopg
import pytest


@cache
def _server():
    initdb = shutil.which("initdb") or next(Path("/usr/lib/postgresql").glob("*/bin/initdb"), None)
    if not initdb:
        pytest.fail("Postgres is not installed: run .ci/setup-postgres.sh")
    programs, folder = Path(initdb).resolve().parent, tempfile.mkdtemp(prefix="plangate-postgres-")
    atexit.register(shutil.rmtree, folder)
    user = "nobody" if os.geteuid() == 0 else None  # Postgres refuses to run as root
    if user:
        shutil.chown(folder, user)

    def run(program, *args):
        subprocess.run(
            [programs / program, "-D", "data", *args], cwd=folder, user=user, check=True, stdout=subprocess.DEVNULL
        )

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    run("initdb", "--username=plangate", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync")
    options = f"-h 127.0.0.1 -p {port} -c unix_socket_directories='' -c fsync=off -c max_connections=300"
    run("pg_ctl", "-l", "log", "-o", options, "start")
    atexit.register(run, "pg_ctl", "-m", "immediate", "stop")
    return f"postgresql://plangate@127.0.0.1:{port}"


@pytest.fixture
def postgres_url():
    """The URL of a new, empty database. One server serves the whole test process."""
    name = f"test_{uuid.uuid4().hex}"
    with psycopg.connect(f"{_server()}/postgres", autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
    return f"{_server()}/{name}"
