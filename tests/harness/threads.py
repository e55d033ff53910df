"""Several PyTorch workers as threads of the test's process, which saves importing torch again."""

import threading

from harness.process import DEADLINE_S


def run_workers(world_size, work, *, per_node=1, ranks=None, errors=False):
    """Calls work(rank) on a thread per rank, and returns the results in a list.

    A DistributedOptimizer or hook that is made there has that rank. A worker's exception is raised
    here, or with `errors` takes the place of its result. The threads share torch's random numbers,
    so build models beforehand.
    """
    from thinwire import _client, _job

    results = {}

    def run(rank):
        _job.explicit_place.set(_client.Place(rank, world_size, rank % per_node, per_node))
        try:
            results[rank] = work(rank)
        except BaseException as error:
            results[rank] = error

    ranks = range(world_size) if ranks is None else ranks
    threads = [threading.Thread(target=run, args=(rank,), daemon=True) for rank in ranks]
    for thread in threads:
        thread.start()
    for _ in range(DEADLINE_S * 20):
        failures = [r for r in list(results.values()) if isinstance(r, BaseException)]
        if failures and not errors:
            raise failures[0]
        if len(results) == len(threads):
            return [results[rank] for rank in ranks]
        next((thread for thread in threads if thread.is_alive()), threads[0]).join(0.05)
    raise AssertionError(f"only ranks {sorted(results)} of {world_size} returned")
