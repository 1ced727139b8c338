"""The columns and views that a release has stored open in this version, and choose the same documents."""

import json
import shutil

import pytest

from support.released import FIXTURES
from support.released_views import describe_views
from tokenfeed.shards import Corpus

FOLDER = FIXTURES / "release-2" / "views"


@pytest.mark.parametrize("saved", [True, False])
def test_released_columns_and_views_open_whole(tmp_path, monkeypatch, saved):
    folder = shutil.copytree(FOLDER, tmp_path / "views")
    if saved:
        monkeypatch.setattr("tokenfeed.shards.views.where.Where.passes", None)
    else:
        shutil.rmtree(folder / "columns/plans")
    for name in ("columns", "stored"):
        Corpus(folder / name).verify()
    assert describe_views(folder) == json.loads((folder / "views.json").read_text())
