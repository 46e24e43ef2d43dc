"""EndNote's XML, which Zotero and Mendeley also write, and PubMed's.

Expat is used directly, for line numbers and so that no tree is built.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple
from xml.parsers import expat

from truetally.core.errors import UnreadableFile
from truetally.review.files.faults import (
    MAX_NESTING,
    MAX_RECORD_SIZE,
    fault,
    quoted,
    too_deep,
    too_large,
)
from truetally.review.files.fields import from_tags
from truetally.review.files.records import StudyRecord
from truetally.review.files.source import Source


class _Layout(NamedTuple):
    records: tuple[str, ...]  # the elements that hold one study
    paths_by_field: Mapping[str, tuple[str, ...]]  # from there, in lower case
    qualifiers: Mapping[str, str]  # element to the attribute that is part of its path


_ENDNOTE = _Layout(
    records=("record",),
    paths_by_field={
        "title": ("/titles/title",),
        "authors": ("/contributors/authors/author",),
        "publication_name": ("/periodical/full-title", "/titles/secondary-title"),
        "alternate_name": ("/titles/alt-title", "/periodical/abbr-1"),
        "abstract": ("/abstract",),
        "url": ("/urls/related-urls/url", "/urls/web-urls/url"),
        "author_address": ("/auth-address",),
        "year": ("/dates/year", "/dates/pub-dates/date"),
        "doi": ("/electronic-resource-num",),
        "reference_type": ("/ref-type",),
        "keywords": ("/keywords/keyword",),
        "pdf_relative_path": ("/urls/pdf-urls/url",),
        "reference_id": ("/rec-number", "/accession-num"),
    },
    qualifiers={},
)
_ARTICLE = "/medlinecitation/article"
_PUBMED = _Layout(
    records=("pubmedarticle", "pubmedbookarticle"),
    paths_by_field={
        "title": (
            f"{_ARTICLE}/articletitle",
            "/bookdocument/articletitle",
            "/bookdocument/book/booktitle",
        ),
        "authors": (f"{_ARTICLE}/authorlist/author", "/bookdocument/authorlist/author"),
        "publication_name": (f"{_ARTICLE}/journal/title",),
        "alternate_name": (f"{_ARTICLE}/journal/isoabbreviation",),
        "abstract": (f"{_ARTICLE}/abstract/abstracttext", "/bookdocument/abstract/abstracttext"),
        "year": (
            f"{_ARTICLE}/journal/journalissue/pubdate/year",
            f"{_ARTICLE}/journal/journalissue/pubdate/medlinedate",
            "/bookdocument/book/pubdate/year",
        ),
        "doi": ("/pubmeddata/articleidlist/articleid[doi]",),
        "keywords": ("/medlinecitation/keywordlist/keyword",),
        "reference_id": ("/medlinecitation/pmid", "/bookdocument/pmid"),
    },
    qualifiers={"articleid": "IdType"},
)
_LAYOUTS_BY_ROOT = {"xml": _ENDNOTE, "records": _ENDNOTE, "pubmedarticleset": _PUBMED}
_NOT_PART_OF_A_NAME = ("Initials", "Identifier", "AffiliationInfo")  # inside PubMed's <Author>
_EXPORT_AGAIN = "Export the references as EndNote XML or RIS."


def read(source: Source) -> Iterator[StudyRecord]:
    reader = _Reader()
    for block in source.blocks():
        yield from reader.feed(block)
    yield from reader.feed(b"")


class _Reader:
    def __init__(self) -> None:
        parser = self._parser = expat.ParserCreate(intern=None)
        parser.buffer_text = True
        parser.StartElementHandler = self._start_root
        parser.EndElementHandler = self._end
        parser.StartDoctypeDeclHandler = self._check_doctype
        parser.SkippedEntityHandler = self._refuse_entity
        self._layout = _ENDNOTE
        self._wanted: set[str] = set()
        self._paths: list[str | None] = []  # of the open elements; None outside any record
        self._values: dict[str, list[str]] = {}
        self._text: list[str] = []
        self._field_depth = 0  # of the element whose text is being collected, if any
        self._line = 1
        self._bytes_fed = self._record_offset = 0
        self._finished: list[StudyRecord] = []

    def feed(self, block: bytes) -> list[StudyRecord]:
        """The records that this block completes. An empty block ends the file."""
        try:
            self._parser.Parse(block, not block)
        except expat.ExpatError as error:
            problem = (
                f"the XML is not well formed: {expat.ErrorString(error.code)}. Look there for a "
                "bare & or <, a control character or text that is not UTF-8, or export it again."
                if block
                else "the file ends before its XML does. Export it again."
            )
            raise fault(error.lineno, problem, error.offset + 1) from None
        except (LookupError, ValueError) as error:  # how expat refuses a declared encoding
            raise fault(1, f"{error}. Save the file as UTF-8 and declare that.") from None
        self._bytes_fed += len(block)
        self._check_size(self._bytes_fed)
        finished, self._finished = self._finished, []
        return finished

    def _start_root(self, name: str, attributes: dict[str, str]) -> None:
        if name.lower() not in _LAYOUTS_BY_ROOT:
            raise self._fault(f"XML that starts {quoted(name)} is not an export. {_EXPORT_AGAIN}")
        self._layout = _LAYOUTS_BY_ROOT[name.lower()]
        self._wanted = set().union(*self._layout.paths_by_field.values())
        self._paths.append(None)
        self._parser.StartElementHandler = self._start

    def _start(self, name: str, attributes: dict[str, str]) -> None:
        paths = self._paths
        if len(paths) >= MAX_NESTING:
            raise too_deep(self._parser.CurrentLineNumber)
        parent = paths[-1]
        if self._field_depth:
            paths.append(parent)
            if name != "style":
                self._start_inside_field(name)
        elif parent is None:
            is_record = name.lower() in self._layout.records
            paths.append("" if is_record else None)
            self._line = self._parser.CurrentLineNumber
            self._record_offset = self._parser.CurrentByteIndex
        else:
            name = name.lower()
            if name in self._layout.qualifiers:
                name += f"[{attributes.get(self._layout.qualifiers[name])}]"
            elif name in self._layout.records:
                raise self._fault("a record starts inside another. Export the file again.")
            path = f"{parent}/{name}"
            paths.append(path)
            if name == "ref-type" and "name" in attributes:  # its text is only a number
                self._values[path] = [attributes["name"]]
            elif path in self._wanted:
                self._field_depth = len(paths)
                self._parser.CharacterDataHandler = self._text.append

    def _start_inside_field(self, name: str) -> None:
        if name == "ForeName":
            self._text = ["".join(self._text).strip(), ", "]
            self._parser.CharacterDataHandler = self._text.append
        elif name in _NOT_PART_OF_A_NAME:
            self._parser.CharacterDataHandler = None

    def _end(self, name: str) -> None:
        path = self._paths.pop()
        if path == "":
            self._finish_record()
        elif path and len(self._paths) < self._field_depth:
            self._parser.CharacterDataHandler = None
            self._values.setdefault(path, []).append("".join(self._text).strip())
            self._text.clear()
            self._field_depth = 0

    def _finish_record(self) -> None:
        self._check_size(self._parser.CurrentByteIndex)
        fields = from_tags(self._values, self._layout.paths_by_field, self._line)
        if not fields:
            raise fault(self._line, f"the record has no field of a reference. {_EXPORT_AGAIN}")
        if "pdf_relative_path" in fields:
            path = fields["pdf_relative_path"]
            fields["pdf_relative_path"] = path.removeprefix("internal-pdf://")
        self._finished.append(StudyRecord(self._line, fields, ()))
        self._values = {}
        self._record_offset = self._parser.CurrentByteIndex

    def _check_size(self, offset: int) -> None:
        if offset - self._record_offset > MAX_RECORD_SIZE:
            raise too_large(self._line)

    def _check_doctype(
        self, name: str, system_id: str | None, public_id: str | None, declares: bool
    ) -> None:
        # An outside DTD is never fetched, so entities could only be declared here.
        if declares:
            raise self._fault(
                "the DOCTYPE makes declarations, and entities are never expanded. "
                "Remove it, and write out the text of any entity."
            )

    def _refuse_entity(self, name: str, is_parameter: bool) -> None:
        raise self._fault(f"the entity {quoted(name)} is never expanded. Write out its text.")

    def _fault(self, problem: str) -> UnreadableFile:
        return fault(self._parser.CurrentLineNumber, problem, self._parser.CurrentColumnNumber + 1)
