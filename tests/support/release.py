"""The code of a released commit, taken from git and run in processes of its own."""

import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FORMAT_1 = "d7fefec"


class Release:
    def __init__(self, commit, folder):
        archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
        if archive.returncode:
            pytest.skip(f"needs a clone that has the commit {commit}")
        self.root = folder / "truetally"
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(self.root, filter="data")

    def start(self, uri, *arguments, **options):
        """`python` with these arguments, where `truetally` is the release."""
        environment = {**os.environ, "PYTHONPATH": str(self.root.parent), "TRUETALLY_URI": uri}
        command = [sys.executable, *map(str, arguments)]
        return subprocess.Popen(
            command, env=environment, cwd=self.root.parent, text=True, **options
        )

    def run(self, uri, *arguments, exit_code=0):
        process = self.start(uri, *arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        output, errors = process.communicate()
        assert process.returncode == exit_code, errors
        return output
