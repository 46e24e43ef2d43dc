"""Compares the output of `truetally aggregate --json` with MongoDB's own answer to a pipeline."""

import os
import sys
from pathlib import Path

from bson import json_util
from pymongo import MongoClient

answer = json_util.loads(sys.stdin.read())
pipeline = json_util.loads(Path(sys.argv[1]).read_text())
orders = MongoClient(os.environ["TRUETALLY_URI"]).get_default_database().example_orders

if answer["documents"] != list(orders.aggregate(pipeline)):
    sys.exit("The answer is not MongoDB's own.")
if answer["read_source"] != "Materialized":
    sys.exit(f"The answer was calculated live ({answer['fallback_reason']}).")
print("That is MongoDB's own answer.")
