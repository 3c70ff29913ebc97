#!/usr/bin/env bash
# Installs llama.cpp and a small real model (SmolLM2-360M-Instruct, Apache-2.0) for tests/test_llama.py.
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/plangate-ci/llama
mkdir -p "$cache"

if ! "$cache/env/bin/llama-server" --version >/dev/null 2>&1; then
    command -v micromamba >/dev/null || { echo "llama.cpp comes from conda-forge: install micromamba first." >&2; exit 1; }
    rm -rf "$cache/env"
    micromamba create -q -y -p "$cache/env" -c conda-forge 'llama.cpp=*=cpu*'
fi

# A changed converter makes the model again.
if [ ! -f "$cache/model.gguf" ] || ! cmp -s "$here/llama/convert.py" "$cache/convert.py"; then
    work=$(mktemp -d "$cache/work.XXXXXX")
    trap 'rm -rf "$work"' EXIT
    "$here/../.venv/bin/python" -m venv "$work/venv"
    "$work/venv/bin/pip" install -q --disable-pip-version-check gguf huggingface_hub ml_dtypes safetensors
    "$work/venv/bin/hf" download HuggingFaceTB/SmolLM2-360M-Instruct \
        config.json tokenizer.json model.safetensors --local-dir "$work/source" >/dev/null
    "$work/venv/bin/python" "$here/llama/convert.py" "$work/source" "$work/model.gguf"
    mv "$work/model.gguf" "$cache/model.gguf"
    cp "$here/llama/convert.py" "$cache/convert.py"
fi
