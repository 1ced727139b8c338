"""The facts about a model that decide which batches it can take. The model is never run or changed."""

import copy
import importlib
import inspect
import os
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import nn

from ...shards import UsageError

#: Libraries whose wrappers around a model pass a batch on as it is.
_WRAPPING_LIBRARIES = ("torch", "peft", "accelerate", "deepspeed")
_PACKING_KEYS = frozenset({"use_cache", "cu_seq_lens_q", "seq_idx", "attention_mask"})
_LENGTH_SETTINGS = ("max_position_embeddings", "max_seq_len")


@dataclass(frozen=True, kw_only=True)
class ModelFacts:
    """None stands for what the model does not show."""

    #: The transformers config of the text model, and that of the whole model, which may also see or hear.
    config: Any = None
    whole_config: Any = None
    #: The transformers model inside any wrappers. A name or a config has none.
    model: Any = None
    #: The class of transformers that the model is, or is derived from.
    kind: Any = None
    #: Where the model's parameters lie, and their type.
    device: torch.device | None = None
    dtype: torch.dtype = torch.float32
    #: Those of `_PACKING_KEYS` that the model and its wrappers take.
    keys: frozenset[str] = _PACKING_KEYS
    #: Whether the batches are known to reach the model unchanged. A user's own module may change them.
    direct: bool = False
    #: The tokens that PEFT's prompt, prefix or p-tuning puts in front of each row.
    virtual_tokens: int = 0
    #: The number of rows in each embedding table.
    tokens: int | None = None
    positions: int | None = None
    token_types: int | None = None
    #: The position that the model gives a row's first token.
    first_position: int | None = None
    #: The pad id of a model of RoBERTa's family, which gives that id no position.
    skipped_id: int | None = None
    #: The id whose embedding gets no gradient.
    untrained_id: int | None = None
    #: The longest row that the config speaks of.
    stated_length: int | None = None
    #: The hub name or folder that it was loaded from, and whether its weights came from there too.
    origin: str = ""
    pretrained: bool | None = None

    @property
    def own_code(self) -> bool:
        """Whether the model's class is not one of transformers', so that a miniature may behave otherwise."""
        return self.model is not None and not type(self.model).__module__.startswith("transformers.")

    @property
    def attention(self) -> str:
        """The name of the attention implementation. It is "" for a config that has not chosen one."""
        return getattr(self.config, "_attn_implementation", None) or ""


def inspect_model(given: Any) -> ModelFacts:
    """`given` is a module, a transformers config, a hub name or a folder."""
    if isinstance(given, str | os.PathLike):
        given = _load_config(os.fspath(given))
    if isinstance(given, nn.Module):
        return _from_module(given)
    if not isinstance(given, transformers.PretrainedConfig):
        raise UsageError(
            f"A check needs a model, its config, its hub name or its folder, not a {type(given).__name__}."
        )
    config = _text_config(given)
    stated: dict[str, Any] = {"tokens": getattr(config, "vocab_size", None)}
    stated |= {"dtype": dtype} if isinstance(dtype := getattr(given, "dtype", None), torch.dtype) else {}
    tables = read_tables(build_model(base_model_class(config), config, "meta"))
    return _facts(given, direct=True, **stated | tables)


def _load_config(name: str) -> Any:
    path = os.path.expanduser(name)
    if name.startswith(("/", ".", "~")) and not os.path.exists(path):
        raise UsageError(f"There is no model at {name!r}. Give a hub name, or a folder with a config.json.")
    try:
        return transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
    except Exception as error:  # Hub, file and validation errors have no narrower common base.
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise UsageError(
            f"The config of {name!r} cannot be loaded: {cause}. Give a hub name, or a folder with a "
            "config.json. For a model with its own code, load it and call stream.check(model)."
        ) from None


def _text_config(config: Any) -> Any:
    try:
        return config.get_text_config()
    except ValueError:
        # The model has several text models.
        return config


def _from_module(outer: nn.Module) -> ModelFacts:
    for path, model in outer.named_modules():
        if isinstance(model, transformers.PreTrainedModel):
            steps = path.split(".") if path else []
            wrappers = [outer.get_submodule(".".join(steps[:depth])) for depth in range(len(steps))]
            direct = all(type(each).__module__.partition(".")[0] in _WRAPPING_LIBRARIES for each in wrappers)
            config = _text_config(model.config)
            tables = read_tables(model)
            if tables and getattr(model, "tp_size", None):
                # Each rank may hold only some rows of the embedding.
                tables["tokens"] = max(tables["tokens"], getattr(config, "vocab_size", 0))
            tunings = (getattr(each, "active_peft_config", None) for each in wrappers)
            virtual = (getattr(each, "num_virtual_tokens", 0) or 0 for each in tunings)
            tables["virtual_tokens"] = max(virtual, default=0)
            tables["kind"] = next(
                each for each in type(model).__mro__ if each.__module__.startswith("transformers.")
            )
            tables["keys"] = frozenset(
                key for key in _PACKING_KEYS if takes(outer, key) and takes(model, key)
            )
            tables |= {"device": model.device, "dtype": model.dtype}
            return _facts(
                model.config, model=model, direct=direct, pretrained=_is_pretrained(model), **tables
            )
    # The largest embedding is nearly always that of the tokens.
    sizes = [each.num_embeddings for each in outer.modules() if isinstance(each, nn.Embedding)]
    return ModelFacts(tokens=max(sizes, default=None))


def _is_pretrained(model: Any) -> bool | None:
    """Only `from_pretrained` leaves these marks, from transformers 5 on. FSDP replaces the parameters."""
    if transformers.__version__.startswith("4."):
        return None
    marked = (getattr(each, "_is_hf_initialized", False) for each in model.parameters())
    return hasattr(model, "_weight_conversions") or any(marked)


def _facts(whole: Any, **facts: Any) -> ModelFacts:
    config, origin = _text_config(whole), str(whole.name_or_path or "")
    lengths = (getattr(config, name, None) for name in _LENGTH_SETTINGS)
    stated = next((length for length in lengths if isinstance(length, int) and length > 0), None)
    return ModelFacts(config=config, whole_config=whole, stated_length=stated, origin=origin, **facts)


def base_model_class(config: Any) -> Any:
    """The transformers class of a model of `config` without a head, or None."""
    try:
        if kind := transformers.MODEL_MAPPING.get(type(config), None):
            return kind[0] if isinstance(kind, tuple) else kind
        # The text half of a vision-language model is often not registered.
        module = importlib.import_module(type(config).__module__.replace(".configuration_", ".modeling_"))
    except ImportError:
        return None
    return getattr(module, type(config).__name__.removesuffix("Config") + "Model", None)


def build_model(kind: Any, config: Any, device: str) -> Any:
    """A new model of the class `kind` that needs no GPU kernel, or None if it cannot be made."""
    try:
        # The caller's random state decides its dropout, so a check must leave it alone.
        with torch.random.fork_rng(devices=[]), torch.device(device):
            config = copy.deepcopy(config)
            config._attn_implementation = config._experts_implementation = "eager"
            return kind(config).eval()
    except Exception:  # Hundreds of constructors, each with its own ways to fail.
        return None


def takes(model: Any, key: str) -> bool:
    """Whether a module's `forward` accepts this keyword."""
    arguments = inspect.signature(model.forward).parameters.values()
    return any(each.name == key or each.kind is each.VAR_KEYWORD for each in arguments)


def read_tables(model: Any) -> dict[str, Any]:
    """Those fields of `ModelFacts` that the embeddings tell."""
    try:
        tokens = model.get_input_embeddings()
    except (AttributeError, RuntimeError):
        return {}
    if not _rows(tokens):
        return {}
    facts = {"tokens": _rows(tokens), "untrained_id": getattr(tokens, "padding_idx", None)}
    # Only the tables in the same module as the token embedding count, since a vision tower has positions too.
    owner = next((each for each in model.modules() if tokens in each.children()), None)
    for name, table in owner.named_children() if owner else ():
        if name == "token_type_embeddings":
            facts["token_types"] = _rows(table)
        elif name in ("position_embeddings", "position_embedding", "embed_positions", "wpe") and _rows(table):
            skipped = getattr(table, "padding_idx", None)
            if skipped is not None and skipped == getattr(owner, "padding_idx", None):
                facts |= {"skipped_id": skipped, "first_position": skipped + 1}
            else:
                # A few models store a row's position numbers in a buffer, and start them at 2.
                facts["first_position"] = 2 if _starts_at_two(owner, table) else 0
            # OPT and BioGPT add an offset to each position themselves.
            facts["positions"] = _rows(table) - getattr(table, "offset", 0)
    return facts


def _starts_at_two(owner: Any, table: Any) -> bool:
    numbers = getattr(owner, "position_ids", None)
    return torch.is_tensor(numbers) and numbers.shape[-1] == _rows(table) - 2


def _rows(table: Any) -> int:
    """An embedding's size, also inside an adapter. The weight's shape would not do: sharding flattens it."""
    modules = table.modules() if isinstance(table, nn.Module) else ()
    return max((each.num_embeddings for each in modules if isinstance(each, nn.Embedding)), default=0)
