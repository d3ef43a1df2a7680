import os
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

pytest.register_assert_rewrite("vllm_layers")

HERE = Path(__file__).parent
ON_GPU = torch.cuda.is_available()
sys.path.append(str(HERE.with_name("python")))

# Without these vLLM reports its usage, and finds its own address by probing one outside.
os.environ.update(
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    NCCL_SOCKET_IFNAME="lo",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
)
os.environ["TRITON_F32_DEFAULT"] = "ieee"  # else stock's float32 products are TF32
if not ON_GPU:
    plug_in = str(HERE / "vllm_on_cpu")
    sys.path.append(plug_in)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), plug_in]))
    os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_CPU_OMP_THREADS_BIND="nobind")
    # Later versions need Triton, which vLLM keeps without a driver if the list of devices is empty.
    if find_spec("vllm") and not version("vllm").startswith("0.26."):
        os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")


@pytest.fixture
def gpu():
    if not ON_GPU:
        (pytest.fail if "cuda" in os.getenv("REQUIRE", "") else pytest.skip)("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
