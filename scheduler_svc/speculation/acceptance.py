"""Estimates how likely a draft token is to be accepted, from how earlier ones have fared."""

# Drafts are counted by their kind. The kind of an n-gram's draft is the length of the match behind
# it, up to this. A draft model's tokens count as the longest matches.
MAX_MATCH_LENGTH = 8
GRAMMAR_LAYOUT = 9  # the grammar allows other text too
GRAMMAR_FORCED = 10

# By kind. Before anything has been observed, a longer match is taken to be more reliable.
_PRIORS = [*(length / (length + 2) for length in range(MAX_MATCH_LENGTH + 1)), 0.8, 0.9]
_PRIOR_WEIGHT = 4  # the prior counts as this many observed drafts
# The share of its weight that an observation keeps in each step.
_SEQUENCE_DECAY = 0.97
_OVERALL_DECAY = 0.998


class AcceptanceRates:
    """The acceptance rate of draft tokens, for each kind.

    There is one instance for all sequences, and one for each. A sequence's rates use the
    `overall` rates as their prior, and pass every observation on to them.
    """

    def __init__(self, overall: "AcceptanceRates | None" = None) -> None:
        self._overall = overall
        self._decay = _SEQUENCE_DECAY if overall else _OVERALL_DECAY
        # Both are indexed by kind.
        self._num_accepted = [0.0] * len(_PRIORS)
        self._num_verified = [0.0] * len(_PRIORS)
        self._num_undecayed_steps = 0

    def count_step(self) -> None:
        """Makes old observations count for less, so that drafts are tried again after they stop."""
        self._num_undecayed_steps += 1

    def probability(self, kind: int) -> float:
        self._apply_decay()
        prior = self._overall.probability(kind) if self._overall else _PRIORS[kind]
        num_accepted = self._num_accepted[kind] + _PRIOR_WEIGHT * prior
        return num_accepted / (self._num_verified[kind] + _PRIOR_WEIGHT)

    def record(self, kind: int, is_accepted: bool) -> None:
        self._apply_decay()
        self._num_verified[kind] += 1
        if is_accepted:
            self._num_accepted[kind] += 1
        if self._overall:
            self._overall.record(kind, is_accepted)

    def _apply_decay(self) -> None:
        """The decay is put off until the counts are needed, so that `count_step` is cheap."""
        if self._num_undecayed_steps:
            factor = self._decay**self._num_undecayed_steps
            self._num_accepted = [count * factor for count in self._num_accepted]
            self._num_verified = [count * factor for count in self._num_verified]
            self._num_undecayed_steps = 0
