#!/usr/bin/env bash
# Installs Postgres for tests/postgres.py. From apt: as root the server runs as nobody, who can't read root's cache.
set -euo pipefail

if command -v initdb >/dev/null || compgen -G '/usr/lib/postgresql/*/bin/initdb' >/dev/null; then exit 0; fi
command -v apt-get >/dev/null || { echo "Install Postgres, and put its initdb on PATH." >&2; exit 1; }
sudo=$([ "$(id -u)" = 0 ] || echo sudo)
$sudo apt-get update -qq
$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq postgresql >/dev/null
