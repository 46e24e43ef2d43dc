"""The column headings that SyRF and reference managers write, as `plain` spells them."""

# A field's first heading is its own. The others stand in when that one is absent.
FIELD_HEADINGS = {
    "source_id": ("studyid", "idstr"),
    "title": ("title", "articletitle", "documenttitle"),
    "authors": ("authors", "author"),
    "publication_name": ("publicationname", "journal", "publicationtitle", "sourcetitle"),
    "alternate_name": ("alternatename", "altjournal"),
    "abstract": ("abstract", "abstractnote"),
    "url": ("url",),
    "author_address": ("authoraddress",),
    "year": ("year", "publicationyear"),
    "doi": ("doi",),
    "reference_type": ("referencetype", "itemtype"),
    "keywords": ("keywords",),
    "pdf_relative_path": ("pdfrelativepath",),
    "custom_id": ("customid",),
}
STUDY_ID = FIELD_HEADINGS["source_id"]
TITLE = FIELD_HEADINGS["title"]

ONE_DECISION = "screeningdecision"
DECISIONS = (ONE_DECISION, "screeningdecisions")
SCREENER_IDS = ("investigatorid", "investigatorids")
SCREENER_OF_2021 = "screener"
SCREENER_NAMES = ("investigatorname", "investigatornames", SCREENER_OF_2021)

# SyRF's own bookkeeping, and verdicts that Truetally works out again from the votes.
BOOKKEEPING = (
    "datetimecreated",
    "datetimestudyadded",
    "datetimeofscreening",
    "datetimeofscreenings",
    "systematicsearchid",
    "systematicsearchname",
)
VERDICTS = (
    "screeningstatus",
    "decision",
    "nincluded",
    "nexcluded",
    "ntotalscreenings",
    "absoluteagreementratio",
)

KNOWN = frozenset().union(*FIELD_HEADINGS.values(), DECISIONS, SCREENER_IDS, SCREENER_NAMES)
