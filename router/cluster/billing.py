"""Counts a model's tokens for their tenants as they are computed, and charges the rate limits.

It follows the schedulers' updates, and not what clients read. Each position of a prompt is counted
once, however many choices share it and however often it is computed again.
"""

from collections import defaultdict

from nanoserve.common.errors import Reason
from nanoserve.router.cluster.streams import ChoiceStream, ModelCall
from nanoserve.router.keys.tenant import Tenant
from nanoserve.router.metrics import ModelMetrics


class Billing:
    """The dispatcher tells this when a call starts and ends, and how far its streams have got."""

    def __init__(self, metrics: ModelMetrics) -> None:
        self._metrics = metrics
        # The dispatcher adds each output token here. A Prometheus counter takes a lock, so it is
        # raised once for a scheduler's message, and not for each token.
        self.num_generated: defaultdict[Tenant, int] = defaultdict(int)

    def on_start(self, call: ModelCall) -> None:
        """Charges the rate limit in advance for the input, so that a burst of calls sees it."""
        call.record.tenant.token_limit.spend(call.num_unbilled_tokens)

    def on_computed(self, stream: ChoiceStream, num_computed: int, num_cached: int) -> None:
        """Counts the stream's input up to `num_computed`. The first `num_cached` were cached."""
        tenant = stream.tenant
        counters = self._metrics.tokens_of(tenant.name)
        cached = sum(span.bill_up_to(num_cached) for span in stream.inputs)
        computed = sum(span.bill_up_to(num_computed) for span in stream.inputs)
        if _continues_a_cached_stream(stream, num_cached):
            tenant.token_limit.spend(-cached)
            cached = 0
        counters.prompt.inc(cached + computed)
        counters.cached.inc(cached)

    def flush(self) -> list[Tenant]:
        """Charges the output since the last flush. Returns the tenants that must now pause."""
        must_pause = []
        for tenant, num_tokens in self.num_generated.items():
            self._metrics.tokens_of(tenant.name).output.inc(num_tokens)
            tenant.spend_output(num_tokens)
            if tenant.must_pause:
                must_pause.append(tenant)
        self.num_generated.clear()
        return must_pause

    def on_end(self, call: ModelCall) -> None:
        """Refunds the input that was never computed, if the server failed the call.

        A caller that leaves or times out gets no refund. The steps that are in flight then are
        never reported, so it could have short prompts computed for nothing.
        """
        errors = (stream.choice.error for stream in call.streams)
        if any(error and error.reason is not Reason.DEADLINE_EXCEEDED for error in errors):
            call.record.tenant.token_limit.spend(-call.num_unbilled_tokens)


def _continues_a_cached_stream(stream: ChoiceStream, num_cached: int) -> bool:
    """Whether the tenant's own prefix cache shows that a resume without a receipt is a true one.

    A stream that really ran has left all but its last block there, and was charged for it then.
    """
    assert stream.link
    assert stream.link.capabilities
    _, resumed = stream.inputs
    is_resumed = resumed.end > stream.request.num_prompt_tokens
    return is_resumed and resumed.end - num_cached <= stream.link.capabilities.block_size
