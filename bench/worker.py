"""Runs measurements in one child process, which is replaced only if one of them ruins it.

A faulting kernel leaves its CUDA context unusable, and a hanging one never returns.
"""

import importlib
import multiprocessing
import traceback
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Self

from bench.cases import Json


def _serve(module_name: str, connection: Connection) -> None:
    try:
        module = importlib.import_module(module_name)
        module.start()
        while True:
            function, arguments = connection.recv()
            try:
                connection.send((getattr(module, function)(*arguments), True))
            except Exception as error:
                traceback.print_exc()
                failure = {"error": f"{function}: {error}"}
                try:
                    module.check_device()
                except Exception:
                    connection.send((failure, False))
                    return
                connection.send((failure, True))
    except EOFError:
        return
    except Exception as error:
        connection.send(({"error": f"cannot use the GPU: {error}".splitlines()[0]}, False))


class Worker:
    """Calls the functions of a module, which also has `start` and `check_device`."""

    def __init__(self, module_name: str, timeout: float) -> None:
        self._module_name, self.timeout = module_name, timeout
        self._child: tuple[BaseProcess, Connection] | None = None

    def __enter__(self) -> Self:
        self._child = self._spawn()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._stop(grace=5)

    def _spawn(self) -> tuple[BaseProcess, Connection]:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(self._module_name, theirs))
        process.start()
        theirs.close()
        return process, ours

    def _stop(self, grace: float = 0) -> None:
        if self._child:
            process, connection = self._child
            self._child = None
            connection.close()
            process.join(grace)
            process.kill()
            process.join()

    def call(self, function: str, *arguments: object) -> Json:
        """The function's result, or {"error": why there is none}."""
        self._child = self._child or self._spawn()
        connection = self._child[1]
        result: Json = {"error": f"{function}: no answer in {self.timeout:g} s"}
        usable = False
        try:
            # A child that could not start has left its reason.
            if not connection.poll():
                connection.send((function, arguments))
            if connection.poll(self.timeout):
                result, usable = connection.recv()
        except (EOFError, OSError):
            result = {"error": f"{function}: the process died"}
        if not usable:
            self._stop()
        return result
