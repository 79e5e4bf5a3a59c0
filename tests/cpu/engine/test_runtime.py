"""Events, and state about objects."""

import copy
import gc
import pickle
import re
import weakref
from argparse import Namespace

from safe_modules._runtime import events
from safe_modules._runtime.state import Attachment, Slot


def test_every_intervention_is_counted_and_each_topic_logged_once(caplog):
    fix = events.Reporter("toy.events")
    for number in range(2):
        fix.repaired(f"did {number}00% of it")
        fix.warn(f"saw {number}", topic="sights")
        fix.warn("look", every_time=True)
        fix.tell("cannot help here")
    expected = ["did 000% of it. No action is needed.", "saw 0", "look", "cannot help here", "look"]
    label = r"safe_modules: \[toy\.events\] rank 0, test_runtime\.py:\d+: "
    assert [re.fullmatch(f"{label}(.*)", message)[1] for message in caplog.messages] == expected
    assert (events.count("toy.events"), events.kinds_made("toy.events")) == (6, {"repairs", "warns"})


def test_a_slot_leaves_its_owner_as_it_is_and_lets_go_with_it():
    slot, owner, equal = Slot("test"), Namespace(), Namespace()
    value = weakref.ref(slot.set(owner, events.Reporter()))
    assert vars(owner) == {} and slot.get(equal) is None and slot.items() == [(owner, value())]
    del owner
    assert value() is None and slot.is_empty()


def test_an_owner_that_cannot_be_weakly_referenced_keeps_no_value():
    slot, owner = Slot("test"), (1, 2)
    assert (slot.ensure(owner, list), slot.get(owner), slot.pop(owner)) == ([], None, None)


def test_an_attachment_does_not_keep_its_owner_alive_even_if_the_value_leads_back_to_it():
    slot, owner = Attachment("test"), Namespace()
    slot.set(owner, [owner])
    reference = weakref.ref(owner)
    del owner
    gc.collect()
    assert reference() is None and slot.items() == []


def test_copies_and_pickles_get_no_value_and_need_nothing_of_ours():
    slot, owner = Slot("test"), Namespace()
    slot.set(owner, events.Reporter())
    pickled = pickle.dumps(owner)
    assert [slot.get(each) for each in (copy.copy(owner), copy.deepcopy(owner), pickle.loads(pickled))] == [None] * 3
    assert b"safe_modules." not in pickled and slot.get(owner) is not None
