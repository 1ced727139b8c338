"""The model check's verdict on packing for each language model family of the installed transformers.

Run `python -m benchmarks.families`, with family names to try only those. It needs no network and no weights.
"""

import collections
import sys
import warnings

import transformers
from transformers.models.auto import modeling_auto

from tokenfeed.stream.models.facts import ModelFacts
from tokenfeed.stream.models.isolation import Trial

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
}
_VERDICTS = {True: "keep documents apart", False: "are refused", None: "get no verdict"}


def verdict(family: str) -> bool | None:
    """With plain attention, on the batches of `CausalLM` or `MaskedLM`."""
    try:
        config = transformers.AutoConfig.for_model(family)
        text = config.get_text_config()
    except Exception:  # A few families have no default config, or several text models.
        return None
    vars(text).update(_COMPLETIONS.get(text.model_type, {}))
    return Trial(ModelFacts(config=text, whole_config=config), rows=2).isolates(["use_cache"], flash=False)


def main() -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    heads = "CAUSAL_LM", "MASKED_LM", "IMAGE_TEXT_TO_TEXT"
    known = {name for head in heads for name in getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES")}
    found = collections.defaultdict(list)
    for family in sys.argv[1:] or sorted(known):
        found[verdict(family)].append(family)
    print(f"transformers {transformers.__version__}, {sum(map(len, found.values()))} families")
    for result, words in _VERDICTS.items():
        print(f"\n{len(found[result])} {words}: {', '.join(found[result])}")


if __name__ == "__main__":
    main()
