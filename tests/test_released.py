"""What a release has written opens in this version, and gives the same tokens and batches."""

import json

import pytest

from support.released import CORPORA, FIXTURES, STREAMS, describe_corpus, describe_rest
from support.released_history import describe_run
from tokenfeed import Corpus, TokenStream
from tokenfeed.shards.format.manifest import FORMAT_VERSION
from tokenfeed.stream.planning.plan import PLAN_VERSION

FOLDERS = sorted(path.parent for path in FIXTURES.glob("*/expected.json"))
each_folder = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


def expected(folder):
    return json.loads((folder / "expected.json").read_text())


def test_every_version_has_its_fixtures():
    formats = {json.loads((at / "chat/manifest.json").read_text())["format_version"] for at in FOLDERS}
    plans = {expected(at)["states"]["pack"]["state"]["version"] for at in FOLDERS}
    assert (formats, plans) == (set(range(1, FORMAT_VERSION + 1)), set(range(1, PLAN_VERSION + 1)))


@each_folder
@pytest.mark.parametrize("name", CORPORA)
def test_a_released_corpus_opens_whole(folder, name):
    corpus = Corpus(folder / name)
    corpus.verify()
    assert describe_corpus(corpus) == expected(folder)[name]


@each_folder
@pytest.mark.parametrize("name", STREAMS)
def test_a_released_state_resumes_with_the_same_batches(folder, name):
    saved, loader = expected(folder)["states"][name], STREAMS[name](folder).loader()
    loader.load_state_dict(saved["state"])
    assert json.loads(json.dumps(describe_rest(loader))) == saved["rest"]


@pytest.mark.filterwarnings("ignore")
def test_a_released_run_goes_on_from_its_state_alone():
    folder = FIXTURES / "release-3/history"
    saved = json.loads((folder / "run.json").read_text())
    stream = TokenStream.from_state(saved["state"], locations={saved["folder"]: folder})
    assert json.loads(json.dumps(describe_run(stream, saved["state"]))) == saved["run"]
