"""What the penalties need to know of a sequence's tokens."""

from array import array


class Tally:
    """Distinct ids, and how often each was output. Every token is read once, not once a step."""

    def __init__(self, start: int, prompt_length: int) -> None:
        self.ids, self.counts = array("i"), array("i")
        self._places: dict[int, int] = {}
        self._read = start
        self._prompt_length = prompt_length

    def advance(self, tokens: list[int], end: int) -> None:
        for position in range(self._read, end):
            place = self._places.setdefault(tokens[position], len(self.ids))
            if place == len(self.ids):
                self.ids.append(tokens[position])
                self.counts.append(0)
            self.counts[place] += position >= self._prompt_length
        self._read = max(self._read, end)
