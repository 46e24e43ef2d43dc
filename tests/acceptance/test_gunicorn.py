"""Under `gunicorn --preload` the workers inherit a reader that has already been used."""

import json
import os
import socket
import subprocess
import sys
from collections import Counter
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

from tests.support.bakery import expected
from tests.support.world import eventually


@pytest.mark.parametrize("threads", [1, 4])
def test_every_worker_answers_exactly_and_notifies(bakery, threads, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "gunicorn", "tests.support.gunicorn_app", "--preload"]
        command += ["--bind", f"fd://{listener.fileno()}", "--threads", str(threads)]
        # Workers come and go, so some are forked late and some exit beside the others.
        command += ["--workers", "2", "--max-requests", "6"]
        environment = {"BAKERY_URI": bakery.uri, "TRUETALLY_CATCH_UP_SECONDS": "20"}
        server = subprocess.Popen(
            command,
            cwd=Path(__file__).parents[2],
            env={**os.environ, **environment, "HOME": str(tmp_path)},
            pass_fds=[listener.fileno()],
        )
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    bakery.exits.callback(server.wait)
    bakery.exits.callback(server.terminate)
    answers = Counter()

    def ask(path):
        bakery.add()
        with build_opener(ProxyHandler({})).open(url + path, timeout=60) as response:
            answer = json.load(response)
        assert answer["sizes"] == expected(bakery.orders.find(), "FIRST")
        assert answer["source"] == "Materialized"
        answers[answer["worker"]] += 1
        return answer

    def has_asked_several_workers():
        ask("/")
        assert ask("/notified")["is_notified"]
        return len(answers) > 3

    eventually(has_asked_several_workers)
