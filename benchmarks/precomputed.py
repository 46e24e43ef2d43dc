"""The sidecar's baseline: the same server stack returning one stored document, with no token."""

import os

import orjson
from fastapi import FastAPI, Request, Response

from truetally.mongo.connection import connect_async

bundles = connect_async(os.environ["TRUETALLY_URI"]).bundles
remembered: list[bytes] = []


async def query(request: Request) -> Response:
    await request.body()
    document = await bundles.find_one({"_id": request.path_params["project"]})
    return Response(orjson.dumps(document), media_type="application/json")


async def fixed(request: Request) -> Response:
    if not remembered:
        remembered.append(orjson.dumps(await bundles.find_one()))
    return Response(remembered[0], media_type="application/json")


app = FastAPI()
# A bare route, which skips the framework's validation.
app.add_route("/api/projects/{project}/statistics/current/query", query, methods=["POST"])
app.add_route("/fixed", fixed, methods=["POST"])
