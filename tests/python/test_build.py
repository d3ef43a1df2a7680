"""What the build makes of a machine's toolkit and cards, both of which are mocks."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CMAKE = shutil.which("cmake", path=f"{Path(sys.executable).parent}{os.pathsep}{os.getenv('PATH')}")
pytestmark = pytest.mark.skipif(not CMAKE, reason="needs CMake")
NVCC = """#!/bin/sh
case $1 in
--version) echo "Cuda compilation tools, release {0}, V{0}.76" ;;
--list-gpu-code) printf 'sm_%s\\n' 70 75 80 86 89 90 ;;
*) exit 1 ;;
esac
"""
DECISION = f"""cmake_minimum_required(VERSION 3.24)
project(decision C)
include({ROOT}/cmake/find_cuda.cmake)
message(NOTICE "${{moekit_without_cuda}}${{CMAKE_CUDA_ARCHITECTURES}}")
"""


class Machine:
    """One build folder serves all cases, as finding the C compiler takes most of the time."""

    def __init__(self, folder, source):
        self.toolkit, self.build, self.source = folder / "cuda", folder / "build", source
        for name in "include/cuda_runtime.h", "include/nvtx3/nvToolsExt.h", "lib64/libcudart.so":
            self.write(name, "")

    def write(self, name, text):
        (path := self.toolkit / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)

    def configure(self, version, cards, asked, *options):
        self.write("bin/nvcc", NVCC.format(version))
        self.write("bin/nvidia-smi", f"#!/bin/sh\nprintf '%s\\n' {cards}\n[ -n '{cards}' ]\n")
        variables = {"PATH": f"{self.toolkit}/bin:{os.environ['PATH']}", "CUDAARCHS": asked}
        command = [CMAKE, "-S", self.source, "-B", self.build, "--log-level=NOTICE", *options]
        command += [f"-DCUDAToolkit_ROOT={self.toolkit}"]
        return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decision")
    (folder / "CMakeLists.txt").write_text(DECISION)
    return Machine(folder, folder)


@pytest.mark.parametrize(
    ("version", "cards", "asked", "decision"),
    [
        ("12.0", "9.0", "native", "the toolkit is CUDA 12.0, and the kernels need 12.1 or later"),
        ("11.8", "", "", "the toolkit is CUDA 11.8, and the kernels need 12.1 or later"),
        ("12.1", "7.5", "native", "the GPU is sm_75, and the kernels need sm_80 or later"),
        ("12.1", "", "70;75-real", "the GPU is sm_70, and the kernels need sm_80 or later"),
        ("12.1", "", "native", "nvidia-smi shows no GPU to build for"),
        ("12.1", "9.0 9.0", "native", "90-real"),
        ("12.1", "7.5 8.6", "native", "86-real"),
        ("12.1", "8.7 12.0", "native", "80-real;90"),
        ("12.8", "", "50-real;75-real;80-real;100;120a", "80-real;100;120a"),
        ("12.1", "7.5", "", "80-real;90"),
        ("12.8", "", "all-major", "80-real;90;100-real;120-real"),
    ],
)
def test_the_cards_to_build_for(machine, version, cards, asked, decision):
    works = f"-DCMAKE_CUDA_COMPILER={machine.toolkit}/bin/nvcc"  # so it is not tried
    run = machine.configure(version, cards, asked, "-DMOEKIT_CUDA=AUTO", works)
    assert (run.returncode, run.stderr) == (0, decision + "\n")


def test_one_line_says_why_unless_cuda_was_demanded(tmp_path):
    machine, small = Machine(tmp_path, ROOT), ["-DMOEKIT_TESTS=OFF", "-DMOEKIT_ENGINES=OFF"]
    for version, card, reason in (
        ("12.4", "7.5", "the GPU is sm_75, and the kernels need sm_80 or later"),
        ("12.4", "8.0", "nvcc cannot compile for 80-real with the C++ compiler that it finds"),
        ("12.0", "8.0", "the toolkit is CUDA 12.0, and the kernels need 12.1 or later"),
    ):
        run = machine.configure(version, card, "native", *small)
        line = f"moekit: building for the CPU alone, as {reason}\n"
        assert (run.returncode, run.stderr) == (0, line)
        commands = (machine.build / "compile_commands.json").read_text()
        assert reason in commands and '.cu"' not in commands
    run = machine.configure("12.0", "8.0", "native", "-DMOEKIT_CUDA=ON")
    assert run.returncode and reason in " ".join(run.stderr.split())
