"""The beat of what a runner does now and then."""


class Multiples:
    """Whether a count has passed another multiple. With no state to save, a resumed run keeps the beat."""

    def __init__(self, every: int | None, start: int) -> None:
        self._every, self._last = every, start

    def passed(self, count: int) -> bool:
        last, self._last = self._last, count
        return bool(self._every and count // self._every > last // self._every)
