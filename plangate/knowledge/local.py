"""Embeddings from a small ONNX model on this machine."""

import asyncio
import json
import os
import threading
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from anyio import to_thread

from plangate.knowledge.base import Embedder
from plangate.spec.errors import InputError

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
WEIGHTS = ("onnx/model.onnx", "model.onnx")
POOLING = "1_Pooling/config.json"
MAX_TOKENS = 256
_loading = threading.Lock()


def local_embedder(model: str | None = None) -> Embedder:
    """`model` is a Hugging Face repository or a folder, with `tokenizer.json` and `onnx/model.onnx` or `model.onnx`."""
    name = model or DEFAULT_MODEL

    def load() -> Callable[[str], list[float]]:
        with _loading:
            return _load(name)

    async def embed(texts: list[str]) -> list[list[float]]:
        run = await to_thread.run_sync(load, abandon_on_cancel=True)
        # One at a time needs no padding, and a cancel waits for one text at most.
        return [await asyncio.to_thread(run, text) for text in texts]

    return Embedder(f"local:{name}", embed)


@lru_cache(maxsize=2)
def _load(name: str) -> Callable[[str], list[float]]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime would report its use to its maker
    try:
        import numpy as np
        import onnxruntime  # type: ignore[import-untyped]
        from huggingface_hub import snapshot_download, try_to_load_from_cache
        from tokenizers import Tokenizer, Truncation
    except ImportError as error:
        raise InputError(
            f"Local embeddings need {error.name}. Install plangate's `embeddings` extra: pip install '.[embeddings]'"
        ) from error
    try:
        folder = Path(name).expanduser()
        if not folder.is_dir():
            # Once the model is here the hub is not asked again, so it can't change under the stored vectors.
            files = ["tokenizer.json", *WEIGHTS, POOLING]
            here = [isinstance(try_to_load_from_cache(name, file), str) for file in files]
            folder = Path(snapshot_download(name, allow_patterns=files, local_files_only=here[0] and any(here[1:3])))
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
        weights = next((folder / each for each in WEIGHTS if (folder / each).exists()), folder / WEIGHTS[0])
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS") or 0)
        session = onnxruntime.InferenceSession(weights, options, providers=["CPUExecutionProvider"])
        pooling = json.loads((folder / POOLING).read_bytes()) if (folder / POOLING).exists() else {}
    except Exception as error:  # these libraries share no narrower base
        raise InputError(f"The embedding model {name} can't be loaded: {error}") from error

    def run(text: str) -> list[float]:
        tokens = tokenizer.encode(text, padding=None, truncation=Truncation(MAX_TOKENS))
        given = {"input_ids": tokens.ids, "attention_mask": tokens.attention_mask, "token_type_ids": tokens.type_ids}
        states = session.run(None, {i.name: np.array([given[i.name]], np.int64) for i in session.get_inputs()})[0]
        states = np.atleast_2d(states[0])
        return list(map(float, states[0] if pooling.get("pooling_mode_cls_token") else states.mean(axis=0)))

    return run
