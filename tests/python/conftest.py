import os

import pytest
import torch

# Else JAX takes most of the GPU's memory for itself.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

# REQUIRE=cuda makes a missing GPU a failure. The C tests take other names in the list too.
REQUIRED = os.environ.get("REQUIRE", "").replace(",", " ").split()


def lacks_gpu(reason):
    (pytest.fail if "cuda" in REQUIRED else pytest.skip)(reason)


def present(device):
    if device == "cuda" and not torch.cuda.is_available():
        lacks_gpu("needs a CUDA GPU")
    return device


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return present(request.param)


@pytest.fixture(params=["cuda"])
def gpu(request):
    return present(request.param)


@pytest.fixture
def jax_device(device):
    jax = pytest.importorskip("jax")
    if device == "cuda" and jax.default_backend() != "gpu":
        lacks_gpu("this JAX has no GPU support")
    with jax.default_device(jax.devices(device)[0]):
        yield jax.devices(device)[0]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch._dynamo.reset()


@pytest.fixture(params=[True, False], ids=["own-products", "torch-products"])
def own_products(request, monkeypatch):
    monkeypatch.setattr("moekit._transformers.experts.own_products_win", lambda *_: request.param)
    return request.param
