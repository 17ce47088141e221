"""The token bucket behind every rate limit."""

from collections.abc import Callable

from nanoserve.common.errors import NanoserveError, Reason

Clock = Callable[[], float]


class RateLimit:
    """A token bucket that holds one minute's worth. Without `per_minute`, it limits nothing.

    The balance may go negative, because an answer's length is known only at its end.
    """

    def __init__(self, name: str, per_minute: int | None, clock: Clock) -> None:
        self._name = name
        self._per_minute = per_minute
        self._clock = clock
        self._used = 0.0  # the balance is `per_minute` less this
        self._updated_at = clock()

    def set_rate(self, per_minute: int | None) -> None:
        """What has been used stays used, so reloading the keys file refills no bucket."""
        self.spend(0)
        self._per_minute = per_minute
        self._updated_at = self._clock()

    @property
    def wait_seconds(self) -> float:
        """The time until the bucket holds one unit again, or 0 if it does now."""
        if not self._per_minute:
            return 0
        self.spend(0)  # brings the balance up to date
        return max(self._used + 1 - self._per_minute, 0) * 60 / self._per_minute

    def check(self) -> None:
        """Raises if the bucket is empty."""
        wait_seconds = self.wait_seconds
        if wait_seconds:
            message = f"this key has used up its {self._name}, {self._per_minute:,}"
            raise NanoserveError(
                Reason.RATE_LIMITED, message, retry_after=wait_seconds, limit=self._per_minute
            )

    def spend(self, amount: int) -> None:
        """Refills the bucket for the time that has passed, and then takes `amount` out."""
        if not self._per_minute:
            return
        now = self._clock()
        refill = (now - self._updated_at) * self._per_minute / 60
        self._used = max(max(self._used - refill, 0) + amount, 0)
        self._updated_at = now
