from pathlib import Path

import pytest

from truetally.core.errors import UnreadableFile
from truetally.review.files import Choices, Report, read_studies


@pytest.fixture
def samples():
    return Path(__file__).parents[1] / "support" / "samples"


@pytest.fixture
def read(tmp_path):
    """Read text or bytes from a file whose name gives no hint of its form.

    Alice and Björn are members. `read.report` is the last report.
    """

    def read(content, reader=read_studies, **choices):
        path = tmp_path / "file"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        read.report = Report()
        choices = Choices(**{"members": ["alice", "Björn"], **choices})
        return list(reader(path, None, choices, read.report))

    return read


@pytest.fixture
def refusal(read):
    """The message that refuses some content."""

    def refusal(content, reader=read_studies, **choices):
        with pytest.raises(UnreadableFile) as raised:
            read(content, reader, **choices)
        return str(raised.value)

    return refusal
