"""An open file, read as lines or as blocks, reporting progress."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import filterfalse

import chardet

from truetally.core.errors import UnreadableFile
from truetally.review.files.faults import MAX_RECORD_SIZE, fault, quoted, too_large
from truetally.review.files.records import Choices, OnProgress, Report

BLOCK_SIZE = 256 * 1024
_TOO_LONG = MAX_RECORD_SIZE + 1
# Offered more than these, chardet takes text such as "5 µg" for Korean or Russian.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252")
_REMEDY = "Save it as UTF-8, or name its encoding with --encoding."


@dataclass
class Source:
    file: io.BufferedReader[io.FileIO]
    on_progress: OnProgress | None
    choices: Choices
    report: Report

    @cached_property
    def encoding(self) -> str:
        file = self.file
        # The first accent may be anywhere. Blocks end with a line, so that no character is cut.
        blocks = iter(lambda: file.read(BLOCK_SIZE) + file.readline(BLOCK_SIZE), b"")
        sample = next(filterfalse(bytes.isascii, blocks), b"")
        file.seek(0)
        found = chardet.detect(sample, max_bytes=2 * BLOCK_SIZE, include_encodings=_ENCODINGS)
        self.report.encoding = self.choices.encoding or found["encoding"]
        if not self.report.encoding:
            raise UnreadableFile(f"the file is neither text nor a workbook. {_REMEDY}")
        return self.report.encoding

    @cached_property
    def head(self) -> str:
        """For telling the form only. Reading proper refuses what is replaced here."""
        encoding = self.encoding
        try:
            return self.file.peek().decode(encoding, errors="replace").lstrip("\ufeff")
        except LookupError, ValueError:
            raise UnreadableFile(f"{quoted(encoding)} is no encoding. Try cp1250.") from None

    def lines(self) -> Iterator[str]:
        """Lines with their endings, whichever of the three those are."""
        number = 0
        with io.TextIOWrapper(self.file, encoding=self.encoding, newline="") as text:
            try:
                for number, line in enumerate(iter(partial(text.readline, _TOO_LONG), ""), 1):
                    if len(line) == _TOO_LONG:
                        raise too_large(number)
                    if number % 1000 == 0:
                        self.tell_progress()
                    yield line.lstrip("\ufeff")  # files joined end to end keep their marks
            except UnicodeError as error:
                if isinstance(error, UnicodeDecodeError):  # the decoder works ahead of the lines
                    number += error.object.count(b"\n", 0, error.start)
                raise fault(number + 1, f"this is not {self.encoding} text. {_REMEDY}") from None
            self.tell_progress()

    def tell_progress(self) -> None:
        if self.on_progress:
            self.on_progress(self.file.tell())
