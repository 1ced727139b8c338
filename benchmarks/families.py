"""The packed batch that `for_model` finds for each language model family of the installed transformers.

Run `python -m benchmarks.families`, with family names to try only those. It needs no network and no weights.
Without a GPU, the tests' stand-ins take the place of flash attention and of the kernels of hybrid models.
"""

import collections
import contextlib
import sys
import types
import warnings

import torch
import transformers
from transformers.models.auto import modeling_auto

from tokenfeed.stream.models.facts import ModelFacts, base_model_class
from tokenfeed.stream.models.forms import Form, FormTrial

from . import ROOT

sys.path.append(str(ROOT / "tests"))
from support.flash import flash_attention
from support.stand_ins import hybrid_kernels

_ROTARY = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
#: Settings of the text model that checkpoints have, and that the default config lacks.
_COMPLETIONS: dict[str, dict[str, object]] = {
    "deepseek_v2": {"num_experts_per_tok": 6},
    "dots1": {"n_routed_experts": 128, "n_shared_experts": 2, "num_experts_per_tok": 6},
    "esm": {"vocab_size": 33, "pad_token_id": 1},
    "glm4v_text": {"rope_parameters": _ROTARY},
    "glm4v_moe_text": {"head_dim": 128},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "qwen4_exp_text": {
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 256,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
    },
}
_FORMS = {
    Form.POSITIONS: "restarting positions",
    Form.FLASH_KEYS: "the flash keys",
    Form.SEQ_IDX: "the flash keys and seq_idx",
    Form.FLAT_ROW: "those in one flat row",
    Form.CU_SEQLENS: "that row with cu_seqlens",
    Form.MASK: "a mask of 4 dimensions",
}
_WIDTH = 4096


def verdict(family: str) -> str:
    """For two rows of `CausalLM` or `MaskedLM`, with the default attention or else with flash attention."""
    try:
        config = transformers.AutoConfig.for_model(family)
        text = config.get_text_config()
    except Exception:  # A few families have no default config, or several text models.
        return "no default config"
    vars(text).update(_COMPLETIONS.get(text.model_type, {}))
    facts, kind = ModelFacts(config=text, whole_config=config), base_model_class(text)
    causal = family not in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    base_model_class(config)
    with contextlib.nullcontext() if torch.cuda.is_available() else hybrid_kernels():
        trial = FormTrial(facts, 2, _WIDTH, causal)
        if form := trial.first():
            return _FORMS[form]
        if getattr(kind, "_supports_flash_attn", False):
            with flash_attention(types.SimpleNamespace(config=text)):
                if form := trial.first():
                    return f"{_FORMS[form]}, under flash attention only"
    return "refused" if trial.can_run or config.is_encoder_decoder else "refused, since no miniature runs"


def main() -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    heads = "CAUSAL_LM", "MASKED_LM", "IMAGE_TEXT_TO_TEXT"
    known = {name for head in heads for name in getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES")}
    found = collections.defaultdict(list)
    for family in sys.argv[1:] or sorted(known):
        found[verdict(family)].append(family)
    print(f"transformers {transformers.__version__}, {sum(map(len, found.values()))} families")
    for words, families in sorted(found.items(), key=lambda each: -len(each[1])):
        print(f"\n{len(families)}, {words}: {', '.join(families)}")


if __name__ == "__main__":
    main()
