"""Estimates how likely a draft token is to be accepted, from how earlier ones have fared."""

# A longer match is treated as one of this length. A draft model's tokens are also counted here.
MAX_MATCH_LENGTH = 8

_PRIOR_WEIGHT = 4  # the prior counts as this many observed drafts
# The share of its weight that an observation keeps in each step.
_SEQUENCE_DECAY = 0.97
_OVERALL_DECAY = 0.998


class AcceptanceRates:
    """The acceptance rate of draft tokens, for each length of the n-gram match behind them.

    There is one instance for all sequences, and one for each. A sequence's rates use the
    `overall` rates as their prior, and pass every observation on to them.
    """

    def __init__(self, overall: "AcceptanceRates | None" = None) -> None:
        self._overall = overall
        self._decay = _SEQUENCE_DECAY if overall else _OVERALL_DECAY
        # Both are indexed by match length.
        self._num_accepted = [0.0] * (MAX_MATCH_LENGTH + 1)
        self._num_verified = [0.0] * (MAX_MATCH_LENGTH + 1)
        self._num_undecayed_steps = 0

    def count_step(self) -> None:
        """Makes old observations count for less, so that drafts are tried again after they stop."""
        self._num_undecayed_steps += 1

    def probability(self, match_length: int) -> float:
        self._apply_decay()
        length = min(match_length, MAX_MATCH_LENGTH)
        # Before anything has been observed, a longer match is taken to be more reliable.
        prior = self._overall.probability(length) if self._overall else length / (length + 2)
        num_accepted = self._num_accepted[length] + _PRIOR_WEIGHT * prior
        return num_accepted / (self._num_verified[length] + _PRIOR_WEIGHT)

    def record(self, match_length: int, is_accepted: bool) -> None:
        self._apply_decay()
        length = min(match_length, MAX_MATCH_LENGTH)
        self._num_verified[length] += 1
        if is_accepted:
            self._num_accepted[length] += 1
        if self._overall:
            self._overall.record(length, is_accepted)

    def _apply_decay(self) -> None:
        """The decay is put off until the counts are needed, so that `count_step` is cheap."""
        if self._num_undecayed_steps:
            factor = self._decay**self._num_undecayed_steps
            self._num_accepted = [count * factor for count in self._num_accepted]
            self._num_verified = [count * factor for count in self._num_verified]
            self._num_undecayed_steps = 0
