"""Runs benchmarks/cpp_driver.cc."""

from __future__ import annotations

import subprocess

from tools.daemon import ROOT


class CppDriver:
    def __init__(self, address: str, redis_port: int) -> None:
        self._process = subprocess.Popen(
            [ROOT / "out/bazel-bin/benchmarks/cpp_driver", address, str(redis_port)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def time(
        self, store: str, order: str, rows: int, op: str, batch: int, calls: int, threads: int = 1
    ) -> list[float]:
        """The microseconds of each call of each thread."""
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        print(store, op, batch, calls, order, rows, threads, file=self._process.stdin, flush=True)
        times = [float(word) for word in self._process.stdout.readline().split()]
        if len(times) != calls * threads:
            raise RuntimeError("the C++ driver failed")
        return times

    def close(self) -> None:
        self._process.communicate()
