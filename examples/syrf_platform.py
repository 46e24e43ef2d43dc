"""A review platform that knows nothing of Truetally. Each run screens 100 more studies.

It prints the project's id.
"""

import random
import sys
from uuid import UUID, uuid4, uuid5

from pymongo import MongoClient

PROJECT = UUID("5f0c1a52-7d3e-4b6a-9c1d-2e8f4a6b7c90")
SEARCH, STAGE = uuid5(PROJECT, "search"), uuid5(PROJECT, "stage")
MEMBERS = {name: uuid5(PROJECT, name) for name in ("Ada", "Ben", "Cho")}

database = MongoClient(sys.argv[1], uuidRepresentation="csharpLegacy").get_default_database()
project = {
    "Name": "Stroke models",
    "AgreementThreshold": {"NumberScreened": 2},
    "Memberships": [
        {"_id": key, "InvestigatorId": name.lower(), "Name": name, "Role": 2 * (name == "Ada")}
        for name, key in MEMBERS.items()
    ],
    "SystematicSearches": [{"_id": SEARCH, "Name": "PubMed", "State": 0}],
    "Stages": [{"_id": STAGE, "Name": "Title and abstract", "ReviewMode": 1}],
}
database.pmProject.replace_one({"_id": PROJECT}, project, upsert=True)
database.pmStudy.insert_many(
    {
        "_id": uuid4(),
        "ProjectId": PROJECT,
        "SystematicSearchId": SEARCH,
        "Title": f"Study {number}",
        "ScreeningInfo": {
            "Screenings": [
                {"MemberId": member, "StageId": STAGE, "Decision": random.choice([0, 1])}
                for member in random.sample(list(MEMBERS.values()), random.randint(0, 3))
            ]
        },
    }
    for number in range(100)
)
print(PROJECT)
