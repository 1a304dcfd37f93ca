"""The garbage collector during training."""

import gc
import weakref

from shardbench.training.trainers.frozen_heap import FrozenHeap


class Cycle:
    def __init__(self):
        self.itself = self


def test_old_objects_are_spared_until_the_end_and_garbage_is_not():
    heap, old, garbage = FrozenHeap(), Cycle(), weakref.ref(Cycle())
    heap.freeze()
    try:
        assert garbage() is None
        assert not any(own is old for own in gc.get_objects())
        old, new = weakref.ref(old), weakref.ref(Cycle())
        gc.collect()
        assert (old() is None, new() is None) == (False, True)
    finally:
        heap.close()
    gc.collect()
    assert old() is None


def test_what_the_program_has_frozen_stays_so():
    gc.freeze()
    try:
        heap, frozen = FrozenHeap(), gc.get_freeze_count()
        heap.freeze()
        heap.close()
        assert gc.get_freeze_count() > frozen / 2
    finally:
        gc.unfreeze()
