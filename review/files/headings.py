"""The headings that SyRF, databases and reference managers write, as `plain` spells them."""

from collections.abc import Mapping

# By field. The first is the field's own, and the others stand in when that one is absent.
Tags = Mapping[str, tuple[str, ...]]

FIELD_HEADINGS: Tags = {
    "source_id": ("studyid", "idstr"),
    "title": ("title", "articletitle", "documenttitle", "itemtitle"),
    "authors": ("authors", "author"),
    "publication_name": ("publicationname", "journal", "publicationtitle", "sourcetitle"),
    "alternate_name": ("alternatename", "altjournal"),
    "abstract": ("abstract", "abstractnote"),
    "url": ("url",),
    "author_address": ("authoraddress",),
    "year": ("year", "publicationyear"),
    "doi": ("doi", "itemdoi"),
    "reference_type": ("referencetype", "itemtype"),
    "keywords": ("keywords", "authorkeywords"),
    "pdf_relative_path": ("pdfrelativepath",),
    "custom_id": ("customid",),
}
# In RIS; in PubMed's text; and in Ovid's and Web of Science's, whose tables have them as headings.
_TAGS = {
    "title": ("TI T1 CT BT", "TI BTI", "TI"),
    "authors": ("AU A1", "FAU AU CN", "AU AF FA"),
    "publication_name": ("JF T2 JO", "JT", "JN SO"),
    "alternate_name": ("J2 JA J1", "TA", ""),
    "abstract": ("AB N2", "AB", "AB"),
    "url": ("UR", "", ""),
    "author_address": ("AD", "", "C1 IN"),
    "year": ("PY Y1 DA", "DP", "PY YR DP"),
    "doi": ("DO DI", "[doi]", "DO DI"),
    "reference_type": ("TY", "", "DT PT"),
    "keywords": ("KW", "OT MH", "KW DE MH"),
    "reference_id": ("ID AN", "PMID", "UT UI AN"),
}
RIS_TAGS, PUBMED_TAGS, DATABASE_TAGS = (
    {name: tuple(row[column].split()) for name, row in _TAGS.items()} for column in range(3)
)
TAG_HEADINGS: Tags = {name: tuple(map(str.lower, tags)) for name, tags in DATABASE_TAGS.items()}
STUDY_ID = FIELD_HEADINGS["source_id"]
TITLE = FIELD_HEADINGS["title"]

ONE_DECISION = "screeningdecision"
DECISIONS = (ONE_DECISION, "screeningdecisions")
SCREENER_IDS = ("investigatorid", "investigatorids")
SCREENER_OF_2021 = "screener"
SCREENER_NAMES = ("investigatorname", "investigatornames", SCREENER_OF_2021)
KNOWN = frozenset().union(*FIELD_HEADINGS.values(), DECISIONS, SCREENER_IDS, SCREENER_NAMES)
KNOWN_TAGS = frozenset().union(*TAG_HEADINGS.values())

# SyRF's own bookkeeping, and verdicts that Truetally works out again from the votes.
BOOKKEEPING = (
    *("datetimecreated", "datetimestudyadded", "datetimeofscreening", "datetimeofscreenings"),
    *("systematicsearchid", "systematicsearchname"),
)
VERDICTS = (
    *("screeningstatus", "decision", "absoluteagreementratio"),
    *("nincluded", "nexcluded", "ntotalscreenings"),
)

# Exporters' columns of numbers, in which 1 and 0 are no reason to ask about a screener.
NUMBERS = (
    "volume|(journal|special)?(volume|issue)|(series|part)?number|edition|supplement|month|day|"
    "art(icle)?(no|number)|pages?|page(start|end|count)|(start|end|num|numberof)pages?|"
    "numberofvolumes|citedby|cites.*|timescited.*|citations|.*(citation|reference|usage)count|"
    "id|key|index|row|no|unnamed0|rec(ord)?(id|number)|version"
)
NUMBER_TAGS = "orn|vl|vo|is|ip|pn|su|si|bp|ep|ar|pg|nr|tc|z9|u1|u2"
