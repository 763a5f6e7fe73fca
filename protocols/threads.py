"""Using every core, for work that NumPy and Arrow do outside Python's lock."""

import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cache
from itertools import islice
from typing import TypeVar

from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Value = TypeVar("Value")


def _blas() -> ThreadpoolController:
    return _loaded_blas("scipy.linalg" in sys.modules, "scipy.special" in sys.modules)


@cache
def _loaded_blas(*_: bool) -> ThreadpoolController:
    """SciPy brings a BLAS of its own, which is found only once it has been imported."""
    return ThreadpoolController().select(user_api="blas")


def one_blas_thread() -> AbstractContextManager[object]:
    """NumPy and SciPy each have threads that spin after a call, and so slow the other's."""
    limited: AbstractContextManager[object] = _blas().limit(limits=1)
    return limited


def blas_threads() -> int:
    return int(max((each.num_threads for each in _blas().lib_controllers), default=1))


def threaded_map(function: Callable[[Item], Value], items: Iterable[Item]) -> list[Value]:
    """Return `function` of each item, on as many threads as BLAS would have used."""
    items = list(items)
    if len(items) <= 1 or (threads := min(len(items), blas_threads())) <= 1:
        return list(map(function, items))
    with one_blas_thread(), ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, items))


def prefetched(items: Iterator[Item]) -> Iterator[Item]:
    """Yield the `items`, while another thread is already making the next."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(list, islice(items, 1))
        while ready := coming.result():
            coming = pool.submit(list, islice(items, 1))
            yield ready.pop()
