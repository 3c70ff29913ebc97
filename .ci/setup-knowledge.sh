#!/usr/bin/env bash
# Installs the `embeddings` extra and its default model (Apache-2.0) for the heavy tests in tests/test_knowledge.py.
# The model goes to Hugging Face's own cache, where the product looks for it.
set -euo pipefail
cd "$(dirname "$0")/.."

export ORT_DISABLE_TELEMETRY=1
if ! .venv/bin/python -c 'import huggingface_hub, onnxruntime, tokenizers' 2>/dev/null; then
    if command -v uv >/dev/null; then
        uv pip install -q -p .venv -e '.[embeddings]'
    else
        .venv/bin/python -m pip install -q -e '.[embeddings]'
    fi
fi
.venv/bin/python -c 'import asyncio, plangate.knowledge as k; asyncio.run(k.local_embedder().embed(["ready"]))'
