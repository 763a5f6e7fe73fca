"""Connections wait in the background, and their work is done in the main thread."""

import threading
from functools import partial

import pytest

from protocols.disk.storage import StorageError
from teacher_node.site.serving import MainThread


def test_work_and_its_errors_pass_between_the_threads():
    main, outcomes = MainThread(), []
    for work in (lambda _: threading.current_thread(), lambda _: 1 / 0):
        main.start(partial(main.delegated(work), b""), then=outcomes.append)
    main.run()
    failed, done = sorted(outcomes, key=lambda each: not each.exception())
    assert done.result() is threading.current_thread()
    assert isinstance(failed.exception(), ZeroDivisionError)


def test_a_full_disk_ends_the_process_so_that_the_study_goes_on_without_it():
    def full(_):
        raise StorageError("full")

    main = MainThread()
    main.start(partial(main.delegated(full), b""), then=lambda _: None)
    with pytest.raises(StorageError):
        main.run()
