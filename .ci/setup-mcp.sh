#!/usr/bin/env bash
# Installs the reference git MCP server for tests/test_mcp.py. It lives apart, since it needs a newer SDK than our
# client, and a newer git than Debian's.
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/plangate-ci/mcp

if ! "$cache/git/bin/git" --version >/dev/null 2>&1 || ! "$cache/bin/mcp-server-git" --help >/dev/null 2>&1; then
    command -v micromamba >/dev/null || { echo "git comes from conda-forge: install micromamba first." >&2; exit 1; }
    "$here/../.venv/bin/python" -m venv --clear "$cache"
    "$cache/bin/pip" install -q --disable-pip-version-check mcp-server-git==2026.10.19
    micromamba create -q -y -p "$cache/git" -c conda-forge 'git>=2.52'
fi
