import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from deadline import HUNG

CASES = Path(__file__).with_name("ep_cases.py")
ENVIRONMENT = os.environ | {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",  # or a lost rank ends the others before they can say so
    "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,tcp",
    "OMPI_MCA_btl_tcp_if_include": "lo",
}


def start(*command, **variables):
    return subprocess.Popen(
        list(map(str, command)),
        env=ENVIRONMENT | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def output_of(*processes):
    try:
        return "".join(process.communicate(timeout=HUNG)[0] for process in processes)
    finally:
        for process in processes:
            process.terminate()


def run_ranks(backend, device, ranks, store):
    # NCCL lets ranks share a GPU only if it takes them for different machines.
    shared = device == "cuda" and torch.cuda.device_count() < ranks
    output = output_of(
        *(
            start(
                sys.executable,
                CASES,
                backend,
                device,
                rank,
                ranks,
                store,
                **{"NCCL_HOSTID": f"machine{rank}"} if shared else {},
            )
            for rank in range(ranks)
        )
    )
    assert output.splitlines().count("passed") == ranks, output


def test_gloo(tmp_path):
    run_ranks("gloo", "cpu", 3, tmp_path / "store")


@pytest.mark.parametrize("backend", ["gloo", "nccl"], ids=["symmetric-memory", "nccl"])
def test_processes_on_gpus(gpu, backend, tmp_path):
    run_ranks(backend, gpu, 2, tmp_path / "store")


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
def test_mpi4py():
    output = output_of(
        start(
            "mpirun", "-n", 3, "--oversubscribe", "--enable-recovery", sys.executable, CASES, "mpi"
        )
    )
    assert output.count("passed") == 3, output


def test_torchrun_trains_a_sharded_layer():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    example = CASES.parents[2] / "examples" / "train_sharded.py"
    process = start(
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
        "--nproc-per-node=2",
        example,
    )
    output = output_of(process)
    losses = [
        float(line.partition("loss ")[2].partition(";")[0])
        for line in output.splitlines()
        if "; slots" in line
    ]
    assert process.returncode == 0 and len(losses) == 6 and losses[-1] < 0.9 * losses[0], output
