import asyncio
import functools

import pytest

from mlflow_conformal.notify import DeliveryError, open_channels
from tests.support.notices import notice


def test_the_function_gets_the_notice():
    seen = []
    open_channels(on_alert=seen.append)[0].send(notice())
    assert seen == [notice()]


def test_a_coroutine_is_run_even_inside_an_event_loop():
    seen = []

    async def record(sent):
        await asyncio.sleep(0)
        seen.append(sent)

    async def notebook_cell():
        open_channels(on_alert=record)[0].send(notice())

    asyncio.run(notebook_cell())
    assert seen == [notice()]


def test_a_failure_is_reported_once_and_without_its_text():
    calls = []

    def open_ticket(token, sent):
        calls.append(sent)
        raise KeyError(token)

    (channel,) = open_channels(on_alert=functools.partial(open_ticket, "s3cr3t"))
    with pytest.raises(DeliveryError) as raised:
        channel.send(notice())
    assert str(raised.value) == "Could not deliver to on_alert open_ticket: it raised KeyError."
    assert isinstance(raised.value.__cause__, KeyError)
    assert "s3cr3t" not in repr(channel)
    assert len(calls) == 1
