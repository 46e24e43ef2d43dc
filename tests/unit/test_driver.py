"""Calls that run ahead of their use, on either kind of client."""

import asyncio
from contextlib import aclosing

import pytest

from truetally.mongo.driver import Driver, run_sync


def results_of(is_blocking, width, failing=None):
    driver, begun, results = Driver(is_blocking), [], []

    async def call(number):
        await driver.sleep(0.002 * (number % 3))
        if number == failing:
            raise LookupError(number)
        return number

    def calls():
        for number in range(8):
            begun.append(number)
            yield call(number)

    async def use():
        async with aclosing(driver.ahead(calls(), width)) as each:
            async for result in each:
                results.append((result, len(begun)))

    (run_sync if is_blocking else asyncio.run)(use())
    return results


@pytest.mark.parametrize("width", [1, 2])
@pytest.mark.parametrize("is_blocking", [True, False])
def test_results_keep_their_order_and_only_so_many_calls_are_ahead(is_blocking, width):
    assert results_of(is_blocking, width) == [(n, min(n + 1 + width, 8)) for n in range(8)]


@pytest.mark.parametrize("is_blocking", [True, False])
def test_the_failure_of_a_later_call_is_raised(is_blocking):
    with pytest.raises(LookupError, match="4"):
        results_of(is_blocking, 2, failing=4)
