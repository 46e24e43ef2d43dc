"""EndNote's XML, which Zotero and Mendeley also write, and PubMed's."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from lxml import etree

from truetally.review.files.faults import MAX_RECORD_SIZE, fault, quoted, too_large
from truetally.review.files.fields import from_tags
from truetally.review.files.headings import Tags
from truetally.review.files.records import Report, StudyRecord
from truetally.review.files.source import Source


class _Layout(NamedTuple):
    name: str
    records: tuple[str, ...]  # the elements that hold one study
    paths_by_field: Tags  # from there, in lower case


_ENDNOTE = _Layout(
    name="EndNote XML",
    records=("record",),
    paths_by_field={
        "title": ("titles/title",),
        "authors": ("contributors/authors/author",),
        "publication_name": ("periodical/full-title", "titles/secondary-title"),
        "alternate_name": ("titles/alt-title", "periodical/abbr-1"),
        "abstract": ("abstract",),
        "url": ("urls/related-urls/url", "urls/web-urls/url"),
        "author_address": ("auth-address",),
        "year": ("dates/year", "dates/pub-dates/date"),
        "doi": ("electronic-resource-num",),
        "reference_type": ("ref-type",),
        "keywords": ("keywords/keyword",),
        "pdf_relative_path": ("urls/pdf-urls/url",),
        "reference_id": ("rec-number", "accession-num"),
    },
)
_ARTICLE = "medlinecitation/article"
_PUBMED = _Layout(
    name="PubMed XML",
    records=("pubmedarticle", "pubmedbookarticle"),
    paths_by_field={
        "title": (
            f"{_ARTICLE}/articletitle",
            "bookdocument/articletitle",
            "bookdocument/book/booktitle",
        ),
        "authors": (f"{_ARTICLE}/authorlist/author", "bookdocument/authorlist/author"),
        "publication_name": (f"{_ARTICLE}/journal/title",),
        "alternate_name": (f"{_ARTICLE}/journal/isoabbreviation",),
        "abstract": (f"{_ARTICLE}/abstract/abstracttext", "bookdocument/abstract/abstracttext"),
        "year": (
            f"{_ARTICLE}/journal/journalissue/pubdate/year",
            f"{_ARTICLE}/journal/journalissue/pubdate/medlinedate",
            "bookdocument/book/pubdate/year",
        ),
        "doi": ("pubmeddata/articleidlist/articleid[doi]",),
        "keywords": ("medlinecitation/keywordlist/keyword",),
        "reference_id": ("medlinecitation/pmid", "bookdocument/pmid"),
    },
)
_LAYOUTS_BY_ROOT = {"xml": _ENDNOTE, "records": _ENDNOTE, "pubmedarticleset": _PUBMED}
_WANTED = {
    path for it in (_ENDNOTE, _PUBMED) for paths in it.paths_by_field.values() for path in paths
}


def read(source: Source) -> Iterator[StudyRecord]:
    report, layout, line, offset = source.report, None, 1, 0
    parser: Any = etree.XMLPullParser(["start", "end"], resolve_entities=False)
    try:
        while block := source.file.read(64 * 1024):
            parser.feed(block)
            for event, element in parser.read_events():
                layout = layout or _layout_of(element)
                if event == "end" and element.tag.lower() in layout.records:
                    line, offset = element.sourceline, source.file.tell()
                    values: dict[str, list[str]] = {}
                    _collect(element, "", values)
                    yield from_tags(values, layout.paths_by_field, line, report)
                    element.clear(keep_tail=True)
                    while (earlier := element.getprevious()) is not None:
                        _report_text(earlier, report)
                        element.getparent().remove(earlier)
            if source.file.tell() - offset > MAX_RECORD_SIZE:
                raise too_large(line)
            source.tell_progress()
        root = parser.close()
    except etree.XMLSyntaxError as error:
        problem = f"the XML is not well formed ({error.msg:.200}). Correct it, or export it again."
        raise fault(error.lineno or 1, problem) from None
    report.form, report.encoding = _layout_of(root).name, root.getroottree().docinfo.encoding
    _report_text(root, report)


def _report_text(element: Any, report: Report) -> None:
    if etree.tostring(element, method="text", encoding=str).strip():
        report.leave_out("text outside any record")


def _layout_of(root: Any) -> _Layout:
    # An outside DTD is never fetched, so entities could only be declared here.
    if (dtd := root.getroottree().docinfo.internalDTD) and dtd.entities():
        raise fault(1, "entities are never expanded. Remove the DOCTYPE, and write out their text.")
    if root.tag.lower() not in _LAYOUTS_BY_ROOT:
        raise fault(1, f"XML that starts {quoted(root.tag)} is not an export. Export RIS instead.")
    return _LAYOUTS_BY_ROOT[root.tag.lower()]


def _collect(parent: Any, prefix: str, values: dict[str, list[str]]) -> None:
    """The texts under `parent`, by path."""
    for element in parent.iterchildren("*"):
        path = prefix + element.tag.lower()
        if element.tag == "ArticleId":
            path += f"[{element.get('IdType')}]"
        if path in _WANTED or not len(element) or element[0].tag == "style":
            values.setdefault(path, []).append(_text(element))
        else:
            _collect(element, path[-200:] + "/", values)


def _text(element: Any) -> str:
    if element.tag == "ref-type" and element.get("name"):  # its text is only a number
        return str(element.get("name"))
    if element.tag == "Author" and element.findtext("LastName"):
        return ", ".join(filter(None, map(element.findtext, ("LastName", "ForeName"))))
    return "".join(element.itertext()).strip().removeprefix("internal-pdf://")
