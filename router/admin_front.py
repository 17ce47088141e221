"""nanoserve.v1.AdminService."""

import asyncio
from collections.abc import Iterable
from dataclasses import asdict

from nanoserve.common import checks
from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.common.profile_report import summarize, timeline
from nanoserve.common.recorder import Span
from nanoserve.protos import admin_pb2 as pb
from nanoserve.protos import scheduler_pb2
from nanoserve.protos.admin_pb2_grpc import AdminServiceServicer
from nanoserve.router.core import Core
from nanoserve.router.grpc_front import Context, errors_as_status, headers_of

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
                    address=k.address, load=k.load, is_draining=k.state == "draining"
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
            with self._recorder.recording() as recorded:
                theirs = await asyncio.gather(*(link.record(seconds) for link in links.values()))
            ours = recorded.copy() if kept is None else kept
            return await asyncio.to_thread(_report, ours, dict(zip(links, theirs, strict=True)))


def _report(
    ours: Iterable[Span], by_replica: dict[str, scheduler_pb2.RecordResponse]
) -> pb.ProfileResponse:
    spans = [*ours]
    for replica, response in by_replica.items():
        spans += [
            Span(f"{replica} {each.track}", each.stage, each.start, each.seconds, dict(each.sizes))
            for each in response.spans
        ]
    summary = summarize(spans)
    return pb.ProfileResponse(
        summary=pb.ProfileSummary(**asdict(summary)), report=str(summary), timeline=timeline(spans)
    )
