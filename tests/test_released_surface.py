"""A program written against a release keeps working, and so do its checkpoints."""

import json

import pytest
import torch.distributed.checkpoint as dcp

from support.released import FIXTURES, STREAMS, describe_rest
from support.surface import CORPORA, describe_flags, describe_names
from tokenfeed.tools import build

RELEASES = sorted(path.parent for path in FIXTURES.glob("*/surface.json"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
EXPECTED = json.loads((CORPORA / "expected.json").read_text())
#: Arguments whose default has changed on purpose. CHANGELOG.md has the upgrade step for each.
NEW_DEFAULTS = {"seed", "plan_version", "overflow", "overlap", "padding_side"}


def surface(release):
    return json.loads((release / "surface.json").read_text())


def takes_the_same_calls(old, new):
    """New arguments need defaults, and may not move an argument that can be given by position."""
    # An argument that had to be given may gain a default.
    free = {name: default for name, _, default in old if default is None or name in NEW_DEFAULTS}
    new = [[name, kind, free.get(name, default)] for name, kind, default in new]
    by_position = [each for each in old if each[1].startswith("POSITIONAL")]
    added = [each for each in new if each not in old]
    return (
        all(each in new for each in old)
        and new[: len(by_position)] == by_position
        and all(default is not None or kind.startswith("VAR") for _, kind, default in added)
    )


@each_release
def test_every_released_name_takes_its_released_arguments(release):
    old, new = surface(release)["names"], describe_names()
    assert [name for name in old if name not in new] == []
    assert [name for name in old if old[name] and not takes_the_same_calls(old[name], new[name])] == []


@each_release
def test_every_released_flag_is_still_there(release):
    old, new = surface(release)["flags"], describe_flags()
    assert [(command, flag) for command in old for flag in old[command] if flag not in new[command]] == []


def test_build_takes_the_first_releases_keywords_at_their_defaults(tmp_path):
    absent = "format separator encoding special_tokens loss_on holdout holdout_out workers executor scheduler"
    keywords = dict.fromkeys([*absent.split(), "storage_options"]) | {
        "field": "text",
        "unit": "line",
        "on_error": "fail",
        "max_record_bytes": 1 << 20,
        "kind": "text",
        "eos": True,
        "min_tokens": 0,
        "overwrite": False,
        "append": False,
    }
    corpus = build(["Hello world", "Hello"], tmp_path, tokenizer="openai-community/gpt2", **keywords)
    assert [ids.tolist() for ids in corpus] == [[15496, 995, 50256], [15496, 50256]]


@each_release
@pytest.mark.parametrize("name", ["pack", "stages"])
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_released_distributed_checkpoint_resumes(release, name):
    loader = STREAMS[name](CORPORA).loader()
    dcp.load({"loader": loader}, checkpoint_id=release / f"checkpoint-{name}")
    assert json.loads(json.dumps(describe_rest(loader))) == EXPECTED["states"][name]["rest"]
