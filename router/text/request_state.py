"""One request's choices together. Each runs as a sequence of its own."""

from dataclasses import dataclass
from typing import Any

from nanoserve.common.api.completion import Completion, Usage
from nanoserve.router.text.choice_state import Generation


@dataclass(eq=False)
class Answer:
    request_id: str
    seed: int
    fingerprint: str
    choices: list[Generation]
    dropped_messages: int
    is_over: bool = False  # its last piece has been taken
    _has_begun: bool = False

    @property
    def unfinished(self) -> list[Generation]:
        return [each for each in self.choices if not each.finish_reason]

    @property
    def usage(self) -> Usage:
        prompt = self.choices[0].submission.num_prompt_tokens
        generated = sum(len(each.submission.token_ids) - prompt for each in self.choices)
        return Usage(prompt, generated, self.choices[0].num_cached_tokens or 0)

    def take(self) -> list[Completion]:
        """A piece for each choice that has news. One choice's failure ends them all."""
        fresh = [(index, each) for index, each in enumerate(self.choices) if each.has_news]
        if self.is_over or not fresh:
            return []
        failed = [(index, each) for index, each in fresh if each.error]
        if not (self._has_begun or failed) and self.choices[0].submission.HasField(
            "prompt_logprobs"
        ):
            return []  # the first piece must bring them
        fresh = [pair for pair in fresh if pair not in failed] + failed[:1]
        news: list[dict[str, Any]] = [each.take() | {"index": index} for index, each in fresh]
        if not self._has_begun:
            self._has_begun = True
            news[0]["prompt_logprobs"] = self.choices[0].prompt_logprobs
            news[0]["dropped_messages"] = self.dropped_messages
        if news[-1]["finish_reason"] and (failed or not self.unfinished):
            self.is_over = True
            news[-1] |= {"usage": self.usage, "error": fresh[-1][1].error}
        return [
            Completion(
                request_id=self.request_id, seed=self.seed, fingerprint=self.fingerprint, **each
            )
            for each in news
        ]
