"""Decides which lines keep a result of an earlier run, and which must be run."""

from collections import defaultdict, deque
from collections.abc import Iterable
from typing import NamedTuple

from nanoserve.cli.batch.records import RecordAddress, RecordFile, reply_of
from nanoserve.cli.batch.source import BatchLine
from nanoserve.common.errors import NanoserveError, Reason, quote


class EarlierResult(NamedTuple):
    """A finished result that an earlier run wrote."""

    address: RecordAddress
    number: int  # of its line in that file
    digest: str  # empty in the first release's files
    model: str
    fingerprint: str  # empty in the first release's files


class KeptResult(NamedTuple):
    """An earlier result, and the identity that its line has now."""

    earlier: EarlierResult
    id: str
    digest: str


class ResumePlan:
    """Matches the input's lines with earlier results. It reads the files, and changes none."""

    def __init__(
        self, lines: Iterable[BatchLine], output: RecordFile | None, journal: RecordFile | None
    ) -> None:
        self.num_lines = 0
        self.kept: dict[int, KeptResult] = {}  # by the position of the line
        self._unclaimed: dict[str, EarlierResult] = {}  # by id
        self._known_hashes: set[str] = set()  # the ids and digests of all records, failed ones too
        output_ids = self._index(output) if output else []
        if journal:
            self._index(journal)
        self._match(lines, output or journal)

        # The output can simply be continued if it holds the results of the first lines, in order.
        self.num_in_output = len(output_ids)
        self.can_append = all(
            position in self.kept and self.kept[position].id == record_id
            for position, record_id in enumerate(output_ids, 1)
        )

    @property
    def outdated(self) -> list[RecordAddress]:
        """The finished results of lines that have since been edited or removed."""
        return [result.address for result in self._unclaimed.values()]

    def first_result_of_each_model(self) -> list[EarlierResult]:
        first: dict[tuple[str, str], EarlierResult] = {}
        for kept in self.kept.values():
            first.setdefault((kept.earlier.model, kept.earlier.fingerprint), kept.earlier)
        return list(first.values())

    def _index(self, file: RecordFile) -> list[str | None]:
        """Returns the id of each of the file's records, or None for a line that failed."""
        ids: list[str | None] = []
        for number, address, record in file.scan():
            digest = str(record.get("digest") or "")
            self._known_hashes.update([record["id"], digest])
            reply = reply_of(record)
            ids.append(None if reply is None else record["id"])
            if reply is not None:
                fingerprint = str(reply.get("system_fingerprint") or "")
                result = EarlierResult(
                    address, number, digest, str(reply.get("model")), fingerprint
                )
                self._unclaimed.setdefault(record["id"], result)
        return ids

    def _match(self, lines: Iterable[BatchLine], file: RecordFile | None) -> None:
        """Lines that have not moved go first, so that equal lines keep their own results."""
        is_same_input = False
        moved = []
        for line in lines:
            self.num_lines += 1
            # A line that cannot be sent may have no text, and so the same hashes in any input.
            if line.error or self._known_hashes.isdisjoint([line.id, line.digest]):
                continue
            is_same_input = True
            if line.id in self._unclaimed:
                result = self._unclaimed.pop(line.id)
                self.kept[line.position] = KeptResult(result, line.id, line.digest)
            else:
                moved.append((line.position, line.id, line.digest))
        # An edit of one line can explain one result without a line, but not several.
        is_one_edit = len(self._unclaimed) == 1 and self.num_lines > 0
        if file and self._unclaimed and not (is_same_input or is_one_edit):
            problem = (
                f"no result in {quote(str(file.path))} is for this input, template and defaults"
            )
            raise NanoserveError(Reason.BAD_FILE, f"{problem}; name another output, or delete it")

        ids_by_digest: defaultdict[str, deque[str]] = defaultdict(deque)
        for record_id, result in self._unclaimed.items():
            ids_by_digest[result.digest].append(record_id)
        for position, line_id, digest in moved:
            if ids_by_digest[digest]:
                result = self._unclaimed.pop(ids_by_digest[digest].popleft())
                self.kept[position] = KeptResult(result, line_id, digest)
