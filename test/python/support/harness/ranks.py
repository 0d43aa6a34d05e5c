"""Starts a process for each rank, on cards of their own where the machine has enough."""

import contextlib
import ctypes
import os
import subprocess

# Ranks talk over the loopback interface alone.
LOCAL_NCCL = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"}
TIMEOUT_SECONDS = 240


def count_gpus():
    driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    assert driver.cuInit(0) == 0
    assert driver.cuDeviceGetCount(ctypes.byref(count)) == 0
    return count.value


def sharing_cards(command, ranks):
    """NCCL lets ranks share a card only if it takes them to be on different machines."""
    command = list(map(str, command))
    if count_gpus() >= ranks:
        return command
    return ["sh", "-c", 'NCCL_HOSTID=rank-$RANK$OMPI_COMM_WORLD_RANK exec "$@"', "sh", *command]


@contextlib.contextmanager
def started(commands, on_gpu=True, **variables):
    """Runs one command as each rank, with the variables that torchrun would set."""
    ranks, processes = len(commands), []
    try:
        for rank, command in enumerate(commands):
            place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)}
            processes.append(
                subprocess.Popen(
                    sharing_cards(command, ranks) if on_gpu else command,
                    env=os.environ | LOCAL_NCCL | place | variables,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    text=True,
                )
            )
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()
            process.stdout.close()


def finish(processes, status=0):
    """What each process printed. All must end with `status`."""
    printed = [process.communicate(timeout=TIMEOUT_SECONDS)[0] for process in processes]
    statuses = [process.returncode for process in processes]
    assert statuses == [status] * len(processes), f"{statuses}\n" + "\n".join(printed)
    return printed
