"""These tests need an NVIDIA card. With TRITON_INTERPRET=1, those of the triton backends run on the host instead.

A test whose name holds "kind:name" counts for that plugin in compat_matrix/, and any other for the built-in ones.
"""

import os

import pytest
import torch


@pytest.fixture
def device():
    if os.environ.get("TRITON_INTERPRET") == "1":
        return "cpu"
    if not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA card, or TRITON_INTERPRET=1")
    return "cuda"


@pytest.fixture
def card(device):
    if device != "cuda":
        pytest.skip("needs an NVIDIA card")
