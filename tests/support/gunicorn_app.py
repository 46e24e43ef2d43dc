"""A WSGI application whose reader has answered, and has a subscriber, before gunicorn forks."""

import json
import os

from pymongo import MongoClient

from tests.support.bakery import FIRST, SIZES
from truetally.reader import SYSTEM, Reader

database = MongoClient(os.environ["BAKERY_URI"]).get_default_database()
reader = Reader(database, FIRST)
reader.query("a", SIZES, caller=SYSTEM)
listening = reader.notifications("a", caller=SYSTEM)


def application(environ, start_response):
    answer = {"worker": os.getpid()}
    if environ["PATH_INFO"] == "/notified":
        with reader.notifications("a", caller=SYSTEM) as notifications:
            database.orders.insert_one({"shop": "a", "state": "new", "cents": 1})
            answer["is_notified"] = notifications.get(20) is not None
    bundle = reader.query("a", SIZES, caller=SYSTEM)
    answer.update(source=bundle.read_source, sizes=bundle[SIZES])
    start_response("200 OK", [("Content-Type", "application/json")])
    return [json.dumps(answer).encode()]
