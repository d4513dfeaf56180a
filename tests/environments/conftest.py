import sys

import pytest

from tests.environments.stage import Stage


@pytest.fixture
def stage(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    return Stage(tmp_path)
