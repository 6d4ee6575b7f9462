import contextlib

import pytest

from abreast import load_grader
from abreast.server.app import listening
from abreast.server.rewards.service import RewardService
from abreast.server.settings import ServerSettings
from tests.fakes.serving import stage  # noqa: F401


@pytest.fixture
async def serve():
    """Gives a RewardService for a grader, with its address as `url`."""
    async with contextlib.AsyncExitStack() as stack:

        async def start(grader, *, load=True, unscored_reward=0.0, **settings):
            grader = load_grader(grader)
            model = getattr(grader, "model", None)
            settings = ServerSettings(**{"port": 0} | settings)
            service = RewardService(model, settings, grader, unscored_reward)
            stack.push_async_callback(service.aclose)
            service.url = await stack.enter_async_context(listening(service))
            if load:
                await service.load()
            return service

        yield start
