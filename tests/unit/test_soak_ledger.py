"""The soak can only be trusted if its ledger sees a loss."""

from tests.soak.ledger import Ledger


def acknowledged(ledger, now, **options):
    ledger.acknowledge(number := ledger.send(now, **options))
    return number


def test_a_lost_write_shows_once_and_needs_a_notice_from_after_it():
    ledger = Ledger()
    first, second = acknowledged(ledger, 10), acknowledged(ledger, 20)
    assert ledger.compare({first}, 30) == ({second}, set(), set(), set(), 20)
    assert ledger.compare({first}, 40).lost == set()


def test_a_lost_import_shows_with_the_rows_that_it_had_replaced():
    ledger = Ledger()
    old, imported = acknowledged(ledger, 10), acknowledged(ledger, 20, is_import=True)
    assert ledger.compare({old}, 30)[:2] == ({imported}, {old})


def test_what_had_no_answer_may_apply_late_and_must_then_stay():
    ledger = Ledger()
    old, imported = acknowledged(ledger, 10), ledger.send(20, is_import=True)
    assert not any(ledger.compare({old}, 30)[:4])
    assert not any(ledger.compare({imported}, 40)[:4])
    assert ledger.compare({old}, 50).lost == {imported}


def test_an_import_with_no_answer_may_come_between_later_writes():
    def compared(*kept):
        ledger = Ledger()
        imported = ledger.send(10, is_import=True)
        writes = [acknowledged(ledger, 20) for _ in range(3)]
        difference = ledger.compare({imported, *(writes[at] for at in kept)}, 30)
        return [writes.index(one) for one in difference.lost | difference.returned]

    assert compared(0, 1, 2) == compared(1, 2) == compared() == []
    assert (compared(0, 2), compared(0, 1)) == ([1], [2])


def test_saved_and_invented_rows_are_told_apart():
    ledger = Ledger()
    saved = acknowledged(ledger, 10)
    ledger.note_saved()
    acknowledged(ledger, 20)
    difference = ledger.compare({99}, 30)
    assert (difference.saved_and_lost, difference.invented) == ({saved}, {99})
