"""What becomes of an AutoGen handler's `finally` when its task is cancelled."""

import asyncio

import pytest
from autogen_agentchat.agents import BaseChatAgent
from autogen_agentchat.messages import TextMessage
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_core import TopicId

from postbus import Bus, TaskFailed
from postbus.agents.autogen import DurableRuntime
from tests.agents.autogen.test_autogen_reruns import Note, Scene
from tests.support import until


@pytest.fixture
async def scene(dsn, sql):
    scene = Scene(dsn, sql)
    scene.held["work"] = asyncio.Event()
    yield scene
    await scene.runtime.close()


def renting(scene, by="tool", back_by="tool"):
    async def act(desk):
        await scene.call(by, desk, "rent")
        try:
            await scene.call(by, desk, "work")
            await scene.call("tool", desk, "ship")
        finally:
            await scene.call(back_by, desk, "back")

    return act


async def cancel_at_work(scene, act, *, is_handed_back=False):
    await scene.serve(act)
    await scene.runtime.publish_message(Note(), TopicId("work", "default"), message_id="job")
    await until(lambda: "work" in scene.paid)
    if is_handed_back:
        for run in scene.runtime._host._serving.service.worker.runs:
            run.resources.draining = True
            run.interrupt("release")
        await scene.runtime._host._serving.task  # closing must cope with a worker that has left
        await scene.runtime.close()
        assert "back" not in scene.paid
    async with Bus(scene.dsn) as bus:
        await bus.task("job").cancel()
    if is_handed_back:
        await scene.serve(act)


@pytest.mark.parametrize("is_handed_back", [False, True])
@pytest.mark.parametrize("by", ["tool", "send"])
async def test_a_core_agent_calls_the_tool_in_its_finally(scene, by, is_handed_back):
    await cancel_at_work(scene, renting(scene, by), is_handed_back=is_handed_back)
    assert await scene.ending() == []
    assert scene.paid == ["rent", "work", "back"]


@pytest.mark.parametrize(
    ("back_by", "text"), [("tool", "back is down"), ("send", "waits for nobody"), ("publish", "publishes none")]
)
async def test_a_clean_up_that_fails_or_sends_a_message_is_a_dead_letter(scene, back_by, text):
    scene.down.add("back")
    await cancel_at_work(scene, renting(scene, back_by=back_by))
    assert text in await scene.ending()


async def test_a_teams_member_calls_the_tool_in_its_finally(scene, dsn):
    class Member(BaseChatAgent):
        produced_message_types = (TextMessage,)

        async def on_messages(self, messages, cancellation_token):
            await renting(scene)(self)

        async def on_reset(self, cancellation_token):
            pass

    def make_team(runtime):
        return RoundRobinGroupChat([Member("member", "Rents")], max_turns=1, runtime=runtime)

    scene.runtime = DurableRuntime(dsn)
    run = asyncio.create_task(scene.runtime.run_team(make_team, run_id="job", task="Go"))
    await until(lambda: "work" in scene.paid)
    async with Bus(dsn) as bus:
        await bus.task("job").cancel()
    with pytest.raises(TaskFailed):
        await run
    await until(lambda: scene.paid == ["rent", "work", "back"])
