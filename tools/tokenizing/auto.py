"""What `AutoTokenizer` knows about a tokenizer, as plain JSON values.

This file also runs as a script, so it imports nothing from tokenfeed. Half of `AutoTokenizer`'s start-up is
the import of torch, which a tokenizer does not need. Hiding torch would break the caller's own later use of
transformers, so it is hidden in a child process.
"""

import json
import os
import subprocess
import sys
from typing import Any


def describe(tokenizer: Any) -> dict[str, Any]:
    """The fields of `Description` for a loaded transformers tokenizer, or an "error"."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        return {"error": f"{type(tokenizer).__name__} has no `tokenizers` back end"}
    config = _local_file(tokenizer.name_or_path, "config.json")
    return {
        "json": backend.to_str(),
        "named": {role: str(token) for role, token in tokenizer.special_tokens_map.items()},
        "chat_template": tokenizer.chat_template,
        "token_types": "token_type_ids" in tokenizer.model_input_names,
        "model_type": _model_type(config),
        "target": _around_target(tokenizer),
        "snapshot_file": _local_file(tokenizer.name_or_path, "tokenizer_config.json") or config,
    }


def _around_target(tokenizer: Any) -> list[list[int]] | None:
    """The ids before and after a `text_target`, for the tokenizers that name a language in each text."""
    if not getattr(tokenizer, "tgt_lang", None):
        return None
    probe = tokenizer(text_target="a", return_special_tokens_mask=True)
    ids, special = probe["input_ids"], probe["special_tokens_mask"]
    return [ids[: special.index(0)], ids[len(ids) - special[::-1].index(0) :]]


def _local_file(source: str, name: str) -> str | None:
    """The path of a file beside the tokenizer, which loading the tokenizer has already fetched."""
    from transformers.utils.hub import cached_file

    try:
        return cached_file(source, name, local_files_only=True) if source else None
    except (OSError, ValueError):
        return None


def _model_type(config: str | None) -> str | None:
    try:
        with open(config or "", "rb") as file:
            model_type: str | None = json.load(file).get("model_type")
    except (OSError, ValueError):
        return None
    return model_type


def load(source: str, options: dict[str, Any]) -> dict[str, Any]:
    """`describe` the tokenizer of a hub name or folder."""
    if "transformers" not in sys.modules and sys.executable:
        child = subprocess.run(
            [sys.executable, "-P", __file__, source, json.dumps(options)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            check=False,
        )
        if child.returncode == 0:
            described: dict[str, Any] = json.loads(child.stdout.rpartition(b"\n")[2])
            return described
    try:
        return _load_here(source, options)
    except ImportError as error:
        return {"error": str(error)}


def _load_here(source: str, options: dict[str, Any]) -> dict[str, Any]:
    from transformers import AutoTokenizer

    try:
        return describe(AutoTokenizer.from_pretrained(source, trust_remote_code=False, **options))
    except ImportError:
        # In the child this may be for want of torch, and the parent then tries with it.
        raise
    except Exception as error:  # Hub, file and Rust errors have no narrower common base.
        return {"error": str(error) or type(error).__name__}


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]
    sys.stdout.write("\n" + json.dumps(_load_here(sys.argv[1], json.loads(sys.argv[2]))))
    sys.stdout.flush()
    os._exit(0)  # Tearing down the interpreter takes a noticeable time and has nothing to save.
