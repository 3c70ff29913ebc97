#!/usr/bin/env bash
# Installs Chromium for tests/test_viewer_browser.py.
set -euo pipefail

if command -v chromium >/dev/null; then exit 0; fi
command -v apt-get >/dev/null || { echo "Install Chromium, and put it on PATH as chromium." >&2; exit 1; }
sudo=$([ "$(id -u)" = 0 ] || echo sudo)
$sudo apt-get update -qq
$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq chromium >/dev/null
