"""Teams from YAML and JSON, and `postbus run`."""

import json
import os
import pty
import shlex
import signal
import sys
from asyncio import create_subprocess_exec, to_thread
from asyncio.subprocess import PIPE
from pathlib import Path

import pytest
import yaml

from postbus import Bus, InvalidInput
from postbus.agents.teams import HandoffTeam, SelectorTeam, load_team
from tests.support import ROOT, forks, running, until
from tests.support.cli import Cli
from tests.support.talkers import speakers, texts

PAIR = """\
name: pair
participants:
  - {name: ann, class: "tests.apps.salon:Guest", manner: "Voilà, "}
  - class: tests.apps.salon:bob
stop:
  turns: 2"""
WITH_PERSON = PAIR.replace("class: tests.apps.salon:bob", "{name: boss, person: true}")
SAID = ["Go", "Voilà, 1 after user", "2 after ann"]
HEAD = "name: t\nparticipants: [ann]\n"
BOMB = "a0: &a0 {turns: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{any: [{f'*a{n},' * 9}]}}\n" for n in range(30))


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_FOLDER", str(tmp_path))
    monkeypatch.setattr(sys, "path", list(sys.path))

    def save(content, name="team.yaml"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


def test_an_edited_file_is_a_new_code_version(saved):
    texts = (PAIR, f"{PAIR}\n# a comment", PAIR.replace("Voilà", "Alors"))
    first, same, edited = (Bus(agents=load_team(saved(text)).agents)._version for text in texts)
    assert first == same != edited


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["team.yaml", "team.JSON"])
def test_a_file_reads_the_same_however_it_was_saved(saved, name, encoding):
    text = PAIR if name.endswith("yaml") else json.dumps(yaml.safe_load(PAIR), indent="\t", ensure_ascii=False)
    team = load_team(saved(text.replace("\n", "\r\n").encode(encoding), name))
    assert [agent.agent_name for agent in team.agents] == ["ann", "bob", "pair"]
    assert team.agents[0].manner == "Voilà, "


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "should be a mapping"),
        ("- a\n- b", "should be a mapping"),
        (HEAD, "stop: this key is missing"),
        (HEAD + "stopp: {turns: 1}", "line 3, stopp: this key is unknown. Use: name, type"),
        (HEAD + "stop: {turns: 1}\nname: u", "line 4: not valid YAML: the key 'name' is repeated"),
        (HEAD + "stop: {turns: 1}\n7: x", "7"),
        (HEAD + "stop: {turns: 1}\ntype: swarm", "'round_robin', 'selector' or 'handoff'"),
        (HEAD + "stop: {turns: 1}\ntype: selector", "nothing picks the speakers"),
        (HEAD + "stop: {turns: 1}\nselector: {}", "Add type: selector"),
        (HEAD + "stop: {turns: 1}\n---\nname: u", "line 4: not valid YAML"),
        (HEAD + "stop: {}", "it has no condition"),
        (HEAD + "stop: {turns: 0}", "line 3, stop.turns: 0 does not fit"),
        (HEAD + "stop: {seconds: .nan}", "stop.seconds"),
        (HEAD + "stop: {text: YES}", "True is not text. Put it in quotes"),
        (HEAD + "stop: {text: OK, speaker: bob}", "names the speaker 'bob'"),
        (HEAD + "stop:\n  all:\n    - turns: 1\n    - turn: 2", "line 6, stop.all[1].turn: this key is unknown"),
        (HEAD + "stop:\n\tturns: 1", "line 4: not valid YAML"),
        (HEAD + "stop: !!python/name:os.getcwd", "use no !tags"),
        (HEAD + "stop: &s {any: [*s]}", "alias"),
        (HEAD + "stop: " + "{any: [" * 20 + "{turns: 1}" + "]}" * 20, "nested too deeply"),
        pytest.param(BOMB + HEAD + "stop: *a30", "over 10,000 keys and values", id="aliases"),
        pytest.param("[" * 600, "not valid YAML", id="brackets"),
        pytest.param("#" * (2**20 + 1), "larger than 1 MiB", id="large"),
        ("name: café".encode("latin-1"), "UTF-8"),
        ("name: a/b\nparticipants: [ann]\nstop: {turns: 1}", "no / or *"),
        (PAIR.replace("manner", "maner"), "line 3, participants[0]: Guest has no attribute 'maner'"),
        (PAIR.replace("salon:bob", "salon:bo"), "line 4, participants[1].class: 'tests.apps.salon:bo' cannot be"),
        (PAIR.replace("salon:bob", "salon:last"), "no subclass of Participant"),
        (PAIR.replace("salon:bob", "salon:ann"), "'ann' is used twice"),
        (PAIR.replace("class: tests.apps.salon:bob", "7"), "a participant is a mapping"),
        (PAIR.replace("class: tests.apps.salon:bob", "person: true"), "the key name is missing"),
        (PAIR.replace("class: tests.apps.salon:bob", "name: bob"), "bob has no model"),
        (PAIR.replace("class: tests.apps.salon:bob", "{name: bob, model: test, tool: []}"), "unknown setting 'tool'"),
        (WITH_PERSON.replace("true", "true, timeout: soon"), "participants[1].timeout"),
    ],
)
def test_a_faulty_file_is_refused_with_the_place_and_the_remedy(saved, text, complaint):
    path = saved(text)
    with pytest.raises(InvalidInput) as refusal:
        load_team(path)
    assert str(refusal.value).startswith(str(path)) and complaint in str(refusal.value)


def test_faulty_json_and_a_missing_file_are_refused(saved, tmp_path):
    for path, complaint in [
        (saved('{\n"name": "t",\n}', "comma.json"), r"line [23]: not valid JSON"),
        (saved('{"name": "t", "name": "u"}', "twice.json"), "'name' is repeated"),
        (saved("[" * 500 + "]" * 500, "deep.json"), "should be a mapping"),
        (tmp_path / "absent.yaml", "No such file"),
        (tmp_path, "Is a directory"),
    ]:
        with pytest.raises(InvalidInput, match=complaint):
            load_team(path)


async def test_a_file_declares_selectors_inner_teams_and_combined_conditions(dsn, saved):
    team = load_team(
        saved("""
        name: outer
        type: selector
        selector: {function: "tests.apps.salon:last", repeat: false}
        participants:
          - class: tests.apps.salon:ann
          - {name: inner, type: handoff, participants: [{class: "tests.apps.salon:bob"}], stop: {turns: 1}}
        stop:
          seconds: 3600
          all: [{turns: 3}, {any: [{text: after, speaker: ann}, {tokens: 5}]}]
        """)
    )
    assert isinstance(team, SelectorTeam) and isinstance(team._inner["inner"], HandoffTeam)
    result = await team.run(Bus(dsn, agents=team.agents), "Go")
    assert speakers(result.messages) == ["user", "inner", "ann", "inner"]
    assert result.stop_reason == "turn 3 was reached and 'after' was said by ann"


async def test_two_files_with_a_participant_of_one_name_each_get_their_own(dsn, saved, workers):
    other = saved(PAIR.replace("name: pair", "name: other").replace("Voilà", "Ecco"), "other.yaml")
    team = load_team(saved(PAIR))
    async with running(Bus(dsn, agents=team.agents)) as bus:
        process = await workers.python("-m", "postbus", "run", other, "--task", "Go")
        assert await process.wait() == 0
        assert texts((await team.run(bus, "Go", host=False)).messages) == SAID
    assert "Ecco, 1 after user" in workers.log()


async def test_run_prints_the_conversation_and_the_same_id_prints_it_again(dsn, saved, tmp_path):
    cli, path = Cli(dsn), saved(PAIR)
    first = await cli.run("run", path, "--task", "Go", "--id", "job")
    assert (first.status, first.out) == (0, "user:\n  Go\nann:\n  Voilà, 1 after user\nbob:\n  2 after ann\n")
    assert "Stopped: turn 2 was reached" in first.err
    result = await cli.json("run", path, "--id", "job")
    assert ([message["text"] for message in result["messages"]], result["turns"]) == (SAID, 2)
    assert (tmp_path / "calls").read_text().splitlines() == ["ann 1", "bob 2"]
    assert "Voilà, 4 after user" in await cli.ok("run", path, "--task", "More", "--key", "job")

    assert "--task" in await cli.fails("run", path, status=2)
    assert "empty" in await cli.fails("run", path, "--task", " ", status=2)
    assert "no task 'other'" in await cli.fails("run", path, "--id", "other")
    assert "line 3" in await cli.fails("run", saved(HEAD + "stop: 7"), "--task", "Go")


async def test_run_starts_a_tenants_task_and_takes_up_no_other_tenants(dsn, saved, sql):
    cli, path = Cli(dsn), saved(PAIR)
    await cli.ok("run", path, "--task", "Go", "--id", "job", "--tenant", "a")
    assert await sql.rows("SELECT tenant, status FROM postbus.tasks") == [("a", "completed")]
    assert "no task 'job'" in await cli.fails("run", path, "--id", "job", "--tenant", "b")


async def test_what_a_participant_says_stays_text_in_the_terminal(dsn, saved):
    out = await Cli(dsn).ok("run", saved(PAIR.replace("salon:bob", "salon:Rude")), "--task", "Go")
    assert out.endswith("Rude:\n  [red]hi\\x1b[2J\n  user:\n  forged\n")


async def test_the_example_runs_with_no_key_and_without_one_says_what_to_do(dsn, saved, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    cli, example = Cli(dsn), ROOT / "examples/team.yaml"
    failed = await cli.run("run", example, "--task", "A poem", "--id", "poem")
    assert failed.status == 1 and "OPENAI_API_KEY" in failed.err and "postbus replay poem && postbus run" in failed.err

    await cli.ok("replay", "poem")
    result = await cli.json("run", example, "--id", "poem", "--model", "test")
    assert [message["speaker"] for message in result["messages"]] == ["user", *["writer", "critic"] * 3]


@pytest.mark.slow
async def test_a_run_that_is_killed_goes_on_with_the_commands_that_it_printed(dsn, saved, tmp_path):
    path = saved(WITH_PERSON)
    env = {"POSTBUS_DSN": dsn, "TEST_FOLDER": str(tmp_path)}
    process = await forks.python("-m", "postbus", "run", path, "--task", "Go", env=env, stdout=PIPE, stderr=PIPE)
    try:
        resume, answer = [(await process.stderr.readline()).decode().partition(": ")[2] for _ in range(2)]
    finally:
        process.kill()
    assert await process.wait() == -signal.SIGKILL

    cli = Cli(dsn)
    await cli.ok(*shlex.split(answer.replace("TEXT", "Fine"))[1:])
    assert (await cli.follow(resume)).endswith("boss:\n  Fine\n")
    assert (tmp_path / "calls").read_text() == "ann 1\n"


@pytest.mark.slow
async def test_a_person_at_a_terminal_types_the_answer(dsn, sql, saved):
    ours, theirs = pty.openpty()
    command = [Path(sys.executable), "-m", "postbus", "run", saved(WITH_PERSON), "--task", "Go", "--dsn", dsn]
    process = await create_subprocess_exec(*command, cwd=ROOT, stdin=theirs, stdout=PIPE)
    try:
        await until(lambda: sql.count("questions"), 60)
        await to_thread(os.write, ours, "Très bien\n".encode())
        out, _ = await process.communicate()
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()
        os.close(ours)
        os.close(theirs)
    assert process.returncode == 0 and out.decode().endswith("boss:\n  Très bien\n")
