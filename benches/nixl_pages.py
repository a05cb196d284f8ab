"""NIXL's transfers a second, for the load of `services bulk`: a random half of a cache, to a random half of another process's.

Usage: nixl_pages.py READ|WRITE PAGES PAGE_BYTES SECONDS

As in vLLM, each cache is registered and described once, and a transfer gives only page numbers. The whole cache stays open to the peer.
"""

import multiprocessing
import os
import sys
import time
from multiprocessing.connection import Connection

os.environ.setdefault("NIXL_LOG_LEVEL", "ERROR")

import numpy as np
from nixl_cu12._api import nixl_agent, nixl_agent_config
from numpy.typing import NDArray

CHOICES = 8


def open_cache(name: str, count: int, page_bytes: int, fill: int) -> tuple[nixl_agent, NDArray[np.uint8]]:
    agent = nixl_agent(name, nixl_agent_config(backends=["UCX"]))
    cache = np.full((2 * count, page_bytes), fill, dtype=np.uint8)
    agent.register_memory([(cache.ctypes.data, cache.nbytes, 0, "")], "DRAM")
    return agent, cache


def describe(address: int, count: int, page_bytes: int) -> list[tuple[int, int, int]]:
    return [(address + number * page_bytes, page_bytes, 0) for number in range(2 * count)]


def target(pipe: Connection, count: int, page_bytes: int) -> None:
    """Lends its cache. The agent's own thread does the work."""
    agent, cache = open_cache("target", count, page_bytes, 2)
    pipe.send((agent.get_agent_metadata(), cache.ctypes.data))
    pipe.recv()
    pipe.send(bool((cache == 1).any()))
    pipe.recv()


def main(operation: str, count: int, page_bytes: int, seconds: float) -> None:
    pipe, far_pipe = multiprocessing.Pipe()
    process = multiprocessing.Process(target=target, args=(far_pipe, count, page_bytes), daemon=True)
    process.start()
    agent, cache = open_cache("initiator", count, page_bytes, 1)
    metadata, address = pipe.recv()
    agent.add_remote_agent(metadata)
    ours = agent.prep_xfer_dlist("NIXL_INIT_AGENT", describe(cache.ctypes.data, count, page_bytes), "DRAM")
    theirs = agent.prep_xfer_dlist("target", describe(address, count, page_bytes), "DRAM")
    choices = [np.random.permutation(2 * count)[:count].astype(np.int32) for _ in range(CHOICES + 1)]

    # The first pass only warms up.
    for length in [seconds / 2, seconds]:
        started, rounds = time.perf_counter(), 0
        while rounds == 0 or time.perf_counter() < started + length:
            turn = rounds % CHOICES
            transfer = agent.make_prepped_xfer(operation, ours, choices[turn], theirs, choices[turn + 1])
            state = agent.transfer(transfer)
            while state == "PROC":
                state = agent.check_xfer_state(transfer)
            if state != "DONE":
                sys.exit("a transfer has failed")
            transfer.release()
            rounds += 1
        rate = rounds / (time.perf_counter() - started)

    pipe.send(None)
    if not (pipe.recv() or (cache[choices[0]] == 2).all()):
        sys.exit("nothing has arrived")
    print(rate, flush=True)
    process.kill()
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4]))
