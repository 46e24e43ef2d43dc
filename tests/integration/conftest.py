import pytest


@pytest.fixture
def enabled(world):
    world.add_project(studies=6)
    return world
