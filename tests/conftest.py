import multiprocessing

import pytest
import torch

torch.set_num_threads(1)
multiprocessing.set_forkserver_preload(["helpers", "torch._dynamo"])  # so that a subprocess starts without importing


@pytest.fixture(autouse=True)
def use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
