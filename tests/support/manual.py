"""Follows a page of the manual as a reader would, in one shell.

| Block | Is |
|---|---|
| `sh` | Run |
| `console` | Run where a line starts with `$`. The other lines are some of its output, in order |
| `python` or `js`, headed by a comment with a file's name | Saved as that file |
| Any other `python` | Part of the page's one program, which runs where its last part stands |
| `text`, straight after `python` | Some of that program's output |

A block that follows `<!-- not run: REASON -->` is left out.
"""

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from truetally.cli.local.process import free_port

ROOT = Path(__file__).parents[2]

_BLOCK = re.compile(
    r"^(?P<skip><!-- not run: [^\n]+ -->\n)?```(?P<language>\w+)\n(?P<body>.*?)^```\n"
    r"(?:\n```text\n(?P<output>.*?)^```\n)?",
    re.DOTALL | re.MULTILINE,
)
_FILE_NAME = re.compile(r"(?:#|//) (\w+\.(?:py|mjs))\n")
# The tests have their own environment and MongoDB, and are in a hurry.
_STAND_INS = {
    r"(?m)^(python3 -m venv|pip install|truetally local stop).*": ":",
    r"\$\(truetally local start\)": "$TRUETALLY_URI",
    r"shop\.py \d{4,}": "shop.py 1000",
    # The other tests can fill the shared server's oplog, which is a finding.
    r"(?m)^truetally doctor\b": "truetally doctor || :",
}
_IDS_AND_TIMES = r"\d{10}\.\d{10}|\b[0-9a-f]{12,}\b|\d{4}-\d\d-\d\d[T ][\d:.+]+|eyJ\S+"
_FIGURES = r"\d[\d,]*(\.\d+)?( (bytes|[kKMG]?B|m?s)\b)?"


@dataclass
class Step:
    command: str
    shown: list[str] = field(default_factory=list)


def steps_of(text, preamble=""):
    steps, program, printed, place = [], [], [], 0
    for block in _BLOCK.finditer(text):
        language, body = block["language"], block["body"]
        if block["skip"]:
            continue
        if named := _FILE_NAME.match(body):
            steps.append(Step(_saving(named[1], body)))
        elif language == "python":
            program.append(body)
            printed += (block["output"] or "").splitlines()
            place = len(steps)
        elif language == "sh":
            steps.append(Step(body))
        elif language == "console":
            for part in re.split(r"(?m)^\$ ", body)[1:]:
                command, *shown = re.split(r"(?<!\\)\n", part)
                steps.append(Step(command, shown))
    if program:
        saving = _saving("page.py", "\n".join([preamble, *program]))
        steps.insert(place, Step(f"{saving}python page.py", printed))
    return steps


def follow(steps, uri, folder, *, has_random_figures=False):
    """Fails unless every step succeeds and prints what the page shows."""
    shutil.copytree(ROOT / "examples", folder / "examples")
    script = "".join(
        f"{{\n{step.command}\n}} >'{folder}/{number}.out' 2>&1\n"
        for number, step in enumerate(steps)
    )
    for pattern, stand_in in _STAND_INS.items():
        script = re.sub(pattern, stand_in, script)
    ports = {port: str(free_port()) for port in ("8000", "8080")}
    status = _run(re.sub(r"\b80[08]0\b", lambda it: ports[it[0]], script), uri, folder)

    outputs = [it.read_text() for n in range(len(steps)) if (it := folder / f"{n}.out").exists()]
    assert status == 0, f"{steps[len(outputs) - 1].command}\nfailed:\n" + "\n".join(outputs)
    varying = f"{_IDS_AND_TIMES}|{_FIGURES}" if has_random_figures else _IDS_AND_TIMES
    for step, output in zip(steps, outputs, strict=True):
        lines = iter(_comparable(line, varying) for line in output.splitlines())
        for shown in step.shown:
            is_printed = shown in ("", "...") or _comparable(shown, varying) in lines
            assert is_printed, f"{step.command}\ndid not print {shown!r}, but:\n{output}"


def _saving(name, content):
    return f"cat >{name} <<'END_OF_FILE'\n{content}END_OF_FILE\n"


def _comparable(line, varying):
    return re.sub(varying, "#", line).split()


def _run(script, uri, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    # gunicorn keeps a socket under the home folder.
    settings = {"TRUETALLY_URI": uri, "PATH": path, "HOME": str(folder), "COLUMNS": "200"}
    shell = subprocess.Popen(
        ["bash", "-e", "-o", "pipefail", "-c", script],
        env={**os.environ, **settings},
        cwd=folder,
        stdin=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        return shell.wait()
    finally:
        # Whatever the page left running in the background is in the shell's own group.
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
