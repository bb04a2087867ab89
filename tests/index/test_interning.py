"""Interned objects keep their identity while in use, and go when a compilation ends."""

import gc
import threading
import weakref
from functools import partial

import pytest

from stridewise import index as ix
from stridewise.index import interning
from stridewise.ir import F32
from stridewise.pipeline.exclusion import exclusive
from stridewise.stages import terms


def wrapped(shift):
    return ix.mod(ix.variable("j", 0, 99) + shift, 100)


def test_what_is_in_use_keeps_its_identity():
    kept = wrapped(7)
    ix.forget_unused()
    assert wrapped(7) is kept and kept - kept is ix.ZERO


def test_a_compilation_leaves_none_of_its_arrays_behind():
    with exclusive():
        array = terms.Array((100,), F32)
        terms.walk(terms.at(terms.read(array, [wrapped(3)]), ix.position((100,))))
        array = weakref.ref(array)
        with exclusive():
            pass
        assert array()
    assert not array()


def test_the_order_of_terms_does_not_depend_on_what_was_made_before():
    def terms_of_a_sum(order):
        a, b = (partial(ix.variable, name, 0, 50) for name in "ab")
        parts = [a, b, lambda: ix.mod(a(), 7), lambda: ix.mod(b(), 7), lambda: ix.minimum(b(), a())]
        with exclusive():
            return repr(sum(parts[k]() for k in order).terms)

    assert terms_of_a_sum([0, 1, 2, 3, 4]) == terms_of_a_sum([4, 3, 2, 1, 0])


def test_a_ctrl_c_during_the_sweep_loses_no_identity(monkeypatch):
    def interrupted(_):
        raise KeyboardInterrupt

    kept = wrapped(7)
    monkeypatch.setattr(gc, "collect", interrupted)
    with pytest.raises(KeyboardInterrupt), exclusive():
        new = wrapped(11)
    assert wrapped(7) is kept and wrapped(11) is new and gc.isenabled()


def test_nothing_is_collected_if_no_new_form_is_left(monkeypatch):
    with exclusive():
        kept = wrapped(7)
    collections = []
    monkeypatch.setattr(gc, "collect", collections.append)
    with exclusive():
        assert wrapped(8) is not kept
    assert not collections


def test_a_crowded_table_is_swept_without_waiting(monkeypatch):
    ix.forget_unused()
    monkeypatch.setattr(interning, "CROWDED", 0)
    ix.forget_unused()
    most, kept = 2 * len(interning.interned) + 100, wrapped(1)
    for shift in range(2 * most):
        assert ix.floordiv(kept + 100 * shift, 100) is ix.const(shift)
    assert len(interning.interned) <= most and wrapped(1) is kept
    monkeypatch.undo()
    ix.forget_unused()


@pytest.mark.parametrize("was_on", [True, False])
def test_the_collector_is_restored_after_errors_on_any_thread(was_on):
    paused = []

    def compile_and_fail():
        with pytest.raises(KeyboardInterrupt), exclusive(), exclusive():
            paused.append(not gc.isenabled())
            raise KeyboardInterrupt

    (gc.enable if was_on else gc.disable)()
    try:
        threads = [threading.Thread(target=compile_and_fail) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert paused == [True] * 4 and gc.isenabled() == was_on
    finally:
        gc.enable()
