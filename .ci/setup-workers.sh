#!/usr/bin/env bash
# Installs Redis and Aegra for tests/test_workers_aegra.py. Aegra needs Python 3.12, so it gets an environment of its own.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
prefix=${XDG_CACHE_HOME:-$HOME/.cache}/plangate-ci/workers
"$root/.ci/setup-postgres.sh"
[ -x "$prefix/bin/redis-server" ] || micromamba create -q -y -p "$prefix" -c conda-forge python=3.12 pip redis-server
"$prefix/bin/python" -m pip install -q 'aegra-api==0.11.*' -e "$root[postgres]"
