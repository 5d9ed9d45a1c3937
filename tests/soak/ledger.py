"""What one instance's data must hold, going by the answers that its only client has had."""

from typing import NamedTuple


class Difference(NamedTuple):
    lost: set
    returned: set  # an import had replaced them, or they had been lost
    invented: set
    saved_and_lost: set  # the store had them, so no notice excuses their loss
    since: float  # a notice from before this time does not explain the difference


class Ledger:
    """A row is a number. An import is a database of one row, whose number is negative."""

    def __init__(self):
        self._sent_at = {}
        self._unanswered = set()  # each may apply at any later time, or never
        self._answered = set()
        self._expected = set()
        self._saved = set()
        self._compared_at = 0

    def send(self, now, *, is_import=False):
        """The number of a new write or import."""
        number = (len(self._sent_at) + 1) * (-1 if is_import else 1)
        self._sent_at[number] = now
        self._unanswered.add(number)
        return number

    def acknowledge(self, number):
        self._answered.add(number)
        self._apply(number)

    def _apply(self, number):
        self._unanswered.remove(number)
        if number < 0:
            self._expected, self._saved = set(), set()
        self._expected.add(number)

    def note_saved(self):
        """The store has all that is expected, but for what may have applied after the save."""
        self._saved = self._expected & self._answered

    def compare(self, found, asked_at):
        """How the rows that were read differ from the expected ones, whose place they take."""
        for number in sorted(found & self._unanswered, key=abs):
            later = {one for one in self._expected if one > abs(number)}
            saved = self._saved
            self._apply(number)
            if number < 0 and later & found:  # the import came before the first that is found
                self._expected |= {one for one in later if one >= min(later & found)}
                self._saved = saved & self._expected
        lost, extra = self._expected - found, found - self._expected
        difference = Difference(
            lost,
            returned=extra & self._sent_at.keys(),
            invented=extra - self._sent_at.keys(),
            saved_and_lost=lost & self._saved,
            since=max([self._compared_at, *(self._sent_at.get(number, 0) for number in lost)]),
        )
        self._expected, self._saved, self._compared_at = set(found), self._saved & found, asked_at
        return difference
