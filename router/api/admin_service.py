"""Implements nanoserve.v1.AdminService: the cluster's status, and profiles of a running server."""

import asyncio
from collections.abc import Iterable, Mapping
from dataclasses import asdict

from nanoserve.common.api import checks
from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.common.telemetry.profile import summarize, timeline
from nanoserve.common.telemetry.spans import MAX_SPANS, Span
from nanoserve.protos import admin_pb2 as pb
from nanoserve.protos.admin_pb2_grpc import AdminServiceServicer
from nanoserve.protos.scheduler_pb2 import RecordRequest, RecordResponse
from nanoserve.router.api.grpc_service import errors_as_status, headers_of
from nanoserve.router.api.grpc_uploads import Context
from nanoserve.router.cluster.catalog import Catalog
from nanoserve.router.cluster.deployments import Deployment
from nanoserve.router.cluster.scheduler_link import SchedulerLink
from nanoserve.router.core import Core

_MAX_PROFILE_SECONDS = 600


class AdminService(AdminServiceServicer):
    """The gRPC calls for operators. Each needs the admin key."""

    def __init__(self, core: Core) -> None:
        self._access_control = core.access_control
        self._models = core.models
        self._recorder = core.recorder

    async def GetStatus(
        self, request: pb.GetStatusRequest, context: Context
    ) -> pb.GetStatusResponse:
        async with errors_as_status(context):
            self._check_key(context)
            return pb.GetStatusResponse(
                schedulers=[
                    _status_of(model, link) for model in self._models for link in model.links
                ],
                open_streams=sum(model.dispatcher.num_streams for model in self._models),
            )

    async def Profile(self, request: pb.ProfileRequest, context: Context) -> pb.ProfileResponse:
        async with errors_as_status(context):
            self._check_key(context)
            checks.number("seconds", request.seconds, 0, _MAX_PROFILE_SECONDS)
            model = Catalog(self._models).find(request.model)
            return await self._profile(model, request.seconds)

    def _check_key(self, context: Context) -> None:
        self._access_control.check_admin(headers_of(context).get("authorization", ""))

    async def _profile(self, model: Deployment, seconds: float) -> pb.ProfileResponse:
        """Records this router and the model for that long. 0 reports the spans since the start."""
        spans_since_start = None if seconds else self._recorder.kept.copy()
        links = {link.load.replica: link for link in model.links if link.load}
        if not links:
            raise NanoserveError(Reason.UNAVAILABLE, "no scheduler is ready to be profiled")
        # The router holds all the replicas' spans at once, so they share one limit.
        request = RecordRequest(seconds=seconds, max_spans=MAX_SPANS // len(links))
        with self._recorder.recording() as recorded:
            calls = [link.record_profile(request) for link in links.values()]
            results = await asyncio.gather(*calls, return_exceptions=True)

        responses = {}
        failures = []
        for replica, result in zip(links, results, strict=True):
            if isinstance(result, BaseException):
                failures.append(result)
            else:
                responses[replica] = result
        if not responses:
            raise failures[0]
        router_spans = list(recorded.copy() if spans_since_start is None else spans_since_start)
        return await asyncio.to_thread(
            _merge_profiles, router_spans, responses, request.max_spans, failures
        )


def _status_of(model: Deployment, link: SchedulerLink) -> pb.SchedulerStatus:
    return pb.SchedulerStatus(
        model=model.name,
        address=link.address,
        load=link.load,
        is_draining=link.state == "draining",
        fingerprint=link.model.fingerprint if link.model and link.is_up else "",
    )


def _merge_profiles(
    router_spans: list[Span],
    responses: Mapping[str, RecordResponse],
    max_spans_per_replica: int,
    failures: Iterable[BaseException],
) -> pb.ProfileResponse:
    """Joins the router's spans and those of each replica, by its name, into one profile."""
    # A source that reached its limit has lost its oldest spans. The others' spans from that time
    # would skew the stages' shares, so they are dropped too.
    cutoff = router_spans[0].start if len(router_spans) == MAX_SPANS else 0
    for response in responses.values():
        if len(response.spans) == max_spans_per_replica:
            cutoff = max(cutoff, response.spans[0].start)

    spans = [span for span in router_spans if span.start >= cutoff]
    for replica, response in responses.items():
        for span in response.spans:
            if span.start >= cutoff:
                track = f"{replica} {span.track}"
                attributes = dict(span.attributes) or None
                spans.append(Span(track, span.name, span.start, span.seconds, attributes))

    summary = summarize(spans)
    report_lines = [str(summary), *map(str, failures)]
    if cutoff:
        report_lines.append("Only the latest spans were kept.")
    return pb.ProfileResponse(
        summary=pb.ProfileSummary(**asdict(summary)),
        report="\n".join(report_lines),
        timeline=timeline(spans),
    )
