"""nanoserve.v1.AdminService."""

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
from nanoserve.router.api.grpc_service import Context, errors_as_status, headers_of
from nanoserve.router.core import Core

_MAX_PROFILE_SECONDS = 600


class AdminFront(AdminServiceServicer):
    def __init__(self, core: Core) -> None:
        self._gate, self._dispatcher, self._recorder = core.gate, core.dispatcher, core.recorder

    async def GetStatus(
        self, request: pb.GetStatusRequest, context: Context
    ) -> pb.GetStatusResponse:
        async with errors_as_status(context):
            self._gate.admit_admin(headers_of(context).get("authorization", ""))
            schedulers = [
                pb.SchedulerStatus(
                    address=k.address,
                    load=k.load,
                    is_draining=k.state == "draining",
                    fingerprint=k.model.fingerprint if k.model and k.is_up else "",
                )
                for k in self._dispatcher.links
            ]
            return pb.GetStatusResponse(
                schedulers=schedulers, open_streams=self._dispatcher.num_streams
            )

    async def Profile(self, request: pb.ProfileRequest, context: Context) -> pb.ProfileResponse:
        async with errors_as_status(context):
            self._gate.admit_admin(headers_of(context).get("authorization", ""))
            if not 0 <= (seconds := request.seconds) <= _MAX_PROFILE_SECONDS:
                checks.refuse("seconds", f"from 0 to {_MAX_PROFILE_SECONDS}", seconds)
            kept = None if seconds else self._recorder.kept.copy()
            if not (links := {k.load.replica: k for k in self._dispatcher.links if k.load}):
                raise NanoserveError(Reason.UNAVAILABLE, "no scheduler is ready to be profiled")
            # The router holds them all at once, so the replicas share one limit.
            ask = RecordRequest(seconds=seconds, max_spans=MAX_SPANS // len(links))
            with self._recorder.recording() as recorded:
                asking = (link.record(ask) for link in links.values())
                replies = await asyncio.gather(*asking, return_exceptions=True)
            if len(failures := [r for r in replies if isinstance(r, BaseException)]) == len(links):
                raise failures[0]
            theirs = {
                n: r for n, r in zip(links, replies, strict=True) if isinstance(r, RecordResponse)
            }
            ours = list(recorded.copy() if kept is None else kept)
            return await asyncio.to_thread(_report, ours, theirs, ask.max_spans, failures)


def _report(
    ours: list[Span],
    by_replica: Mapping[str, RecordResponse],
    max_spans: int,
    failures: Iterable[BaseException],
) -> pb.ProfileResponse:
    # Where one source has lost its oldest spans, the others' would skew the shares.
    cuts = [each.spans[0].start for each in by_replica.values() if len(each.spans) == max_spans]
    begin = max([*cuts, ours[0].start if len(ours) == MAX_SPANS else 0])
    spans = [span for span in ours if span.start >= begin]
    for replica, response in by_replica.items():
        spans += [
            Span(
                f"{replica} {each.track}",
                each.name,
                each.start,
                each.seconds,
                dict(each.attributes) or None,
            )
            for each in response.spans
            if each.start >= begin
        ]
    summary = summarize(spans)
    notes = [*map(str, failures), *["Only the latest spans were kept."] * bool(begin)]
    return pb.ProfileResponse(
        summary=pb.ProfileSummary(**asdict(summary)),
        report="\n".join([str(summary), *notes]),
        timeline=timeline(spans),
    )
