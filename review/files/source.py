"""An open file, read once, as lines or as blocks, reporting progress."""

import io
from collections.abc import Iterator

from truetally.review.files.faults import MAX_RECORD_SIZE, fault, too_large
from truetally.review.files.records import OnProgress

BLOCK_SIZE = 256 * 1024
SAVE_AS_UTF8 = "Save it as UTF-8; a spreadsheet calls that 'CSV UTF-8'."


class Source:
    def __init__(
        self, file: "io.BufferedReader[io.FileIO]", on_progress: OnProgress | None
    ) -> None:
        self._file = file
        self._on_progress = on_progress
        # For telling the form only. Reading proper refuses what is replaced here.
        self.head = file.peek(BLOCK_SIZE).decode("utf-8-sig", errors="replace")

    def blocks(self) -> Iterator[bytes]:
        while block := self._file.read(BLOCK_SIZE):
            self._report()
            yield block

    def lines(self) -> Iterator[str]:
        """Lines with their endings, whichever of the three those are."""
        number = unreported = 0
        with io.TextIOWrapper(self._file, encoding="utf-8-sig", newline="") as text:
            try:
                while line := text.readline(MAX_RECORD_SIZE + 1):
                    number += 1
                    unreported += len(line)
                    if unreported >= BLOCK_SIZE:
                        if len(line) > MAX_RECORD_SIZE:
                            raise too_large(number)
                        unreported = 0
                        self._report()
                    yield line
            except UnicodeDecodeError as error:
                # The decoder works a buffer ahead of the lines handed out.
                number += len(error.object[: error.start + 1].splitlines())
                byte = error.object[error.start]
                problem = f"the file is not UTF-8 text (byte 0x{byte:02X}). {SAVE_AS_UTF8}"
                raise fault(number, problem) from None
            self._report()

    def _report(self) -> None:
        if self._on_progress:
            self._on_progress(self._file.tell())
