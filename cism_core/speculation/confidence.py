"""Turns a draft model's probability for its token into the chance that the served model agrees."""

LEVELS = 10
PRIOR_WEIGHT = 12  # outcomes that the first guess counts as
MEMORY = 200  # outcomes


class Confidence:
    """How often draft tokens have been right, for each tenth of the range of probabilities."""

    def __init__(self) -> None:
        # It starts by believing the model.
        self._chances = [(level + 0.5) / LEVELS for level in range(LEVELS)]
        self._counts = [PRIOR_WEIGHT] * LEVELS

    def chance(self, probability: float) -> float:
        """The chance that a token with that probability is right."""
        return self._chances[_level(probability)]

    def learn(self, probability: float, right: bool) -> None:
        """Takes the outcome for a token with that probability."""
        level = _level(probability)
        self._counts[level] = min(self._counts[level] + 1, MEMORY)
        self._chances[level] += (right - self._chances[level]) / self._counts[level]


def _level(probability: float) -> int:
    return min(int(probability * LEVELS), LEVELS - 1)
