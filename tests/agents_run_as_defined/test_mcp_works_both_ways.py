import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

from mcp import Client, StdioServerParameters
from support import CHECKOUT, COMMAND, assert_sound, cli, cli_json, column, configure, write
from support.server import await_port, call, dead_url, free_port

SHOP = {"command": sys.executable, "args": [str(CHECKOUT / "tests" / "support" / "shop.py")]}


def test_the_official_client_drives_agentdb_mcp(history):
    db, runs = history
    configure()

    async def drive(*flags, mode="auto"):
        process = StdioServerParameters(
            command=COMMAND, args=["mcp", *flags], cwd=Path.cwd(), env=dict(os.environ)
        )
        async with Client(process, mode=mode) as client:

            async def ask(tool, **arguments):
                result = await client.call_tool(tool, arguments)
                return (
                    result.content[0].text
                    if result.is_error
                    else json.loads(result.content[0].text)
                )

            names = {tool.name for tool in (await client.list_tools()).tools}
            if flags:
                return names
            assert (await ask("search", query="backups kept"))[0]["source"] == "docs/backups.md"
            fact = await ask("remember", text="The vault is in Oslo")
            assert (await ask("recall", query="vault"))[0]["id"] == fact["id"]
            assert (await ask("decisions", query="restore"))[0]["task"]
            assert len(await ask("decisions", limit=2)) == 2
            assert "backups.md" in str(await ask("why", id=runs["cited"].id))
            assert await ask("sql", query="SELECT count(*) AS n FROM runs") == [{"n": 7}]
            assert "only reads" in await ask("sql", query="DELETE FROM entries")
            assert "Add a LIMIT" in await ask("sql", query="SELECT 1 FROM entries, entries AS b")
            return names

    assert asyncio.run(drive()) - asyncio.run(drive("--read-only", mode="legacy")) == {"remember"}
    assert column(db, "SELECT content FROM memories WHERE source = 'mcp'") == [
        "The vault is in Oslo"
    ]
    assert db.verify().valid


def test_a_server_for_one_user_has_only_their_view():
    cli("remember", "Bob drinks coffee", "--user", "bob")

    async def drive():
        process = StdioServerParameters(
            command=COMMAND, args=["mcp", "--user", "ann"], cwd=Path.cwd(), env=dict(os.environ)
        )
        async with Client(process) as client:
            await client.call_tool("remember", {"text": "Ann drinks tea"})
            found = await client.call_tool("recall", {"query": "drinks"})
            return {tool.name for tool in (await client.list_tools()).tools}, found.content[0].text

    tools, found = asyncio.run(drive())
    assert "sql" not in tools and "Ann drinks tea" in found and "coffee" not in found
    assert cli_json("sql", "SELECT user FROM memories WHERE content LIKE 'Ann%'") == [
        {"user": "ann"}
    ]


def test_a_servers_tools_are_protected_journaled_and_replay_without_it(server):
    configure(server.entry(), mcpServers={"shop": SHOP})
    server.script(call("shop__stock", name="tea"), "I may not.")
    cli("run", "Any tea?")
    server.script(call("shop__stock", name="tea"), call("shop__stock", name="gin"), "Twelve.")
    cli("run", "Any tea?", "--grant", "shop__stock")
    calls = cli_json("sql", "SELECT status, result FROM tool_calls")
    assert [row["status"] for row in calls] == ["denied", "ok", "error"]
    assert calls[1]["result"] == "12 boxes" and "No such item: gin" in calls[2]["result"]
    configure()
    assert "2 identical" in cli("replay", "--all").stdout


def test_a_server_gets_only_its_own_variables_and_they_are_redacted(open_db, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "not-for-the-shop")
    write(".env", "MY_TOKEN=tok-4711-0815")
    shop = SHOP | {"env": {"SHOP_LOGIN": "${MY_TOKEN}"}, "openTools": ["secrets"]}
    server.script(call("shop__secrets"), "Done.")
    open_db(server.entry(), mcpServers={"shop": shop}).run("Go")
    (result,) = server.seen[-1].results
    assert result.startswith("[REDACTED:secret:") and result.endswith(" None None")


def test_over_http_with_a_header(open_db, server):
    port = free_port()
    with subprocess.Popen([SHOP["command"], *SHOP["args"], str(port)]) as process:
        try:
            await_port(port)
            shop = {"type": "http", "url": f"http://127.0.0.1:{port}/mcp", "protected": False}
            db = open_db(
                server.entry(), mcpServers={"shop": shop | {"headers": {"X-API-Key": "k-12345678"}}}
            )
            server.script(call("shop__secrets"), "Done.")
            db.run("Go")
        finally:
            process.kill()
    assert server.seen[-1].results[0].startswith("None None [REDACTED:secret:")
    assert_sound(db)


def test_a_server_that_hangs_or_dies_is_an_error_for_the_model(open_db, server):
    db = open_db(
        server.entry(), mcpServers={"shop": SHOP | {"protected": False, "timeoutSeconds": 12}}
    )
    server.script(
        call("shop__break_down", how="hang"), call("shop__break_down", how="die"), "Sorry."
    )
    assert db.run("Go").answer == "Sorry."
    server.script(call("shop__stock", name="tea"), "Twelve.")
    db.run("And now?")
    assert column(db, "SELECT status FROM tool_calls") == ["error", "error", "ok"]


def test_a_server_that_cannot_start_is_named_and_only_needed_ones_start(open_db, server, heard):
    servers = {
        "absent": {"command": "no-such-program"},
        "crashing": {"command": sys.executable, "args": ["-c", "raise SystemExit('no licence')"]},
        "down": {"url": dead_url()},
        "unset": SHOP | {"env": {"A": "${NOT_SET}"}},
        "off": {"command": "no-such-program", "disabled": True},
    }
    db = open_db(server.entry(), mcpServers=servers | {"shop": SHOP})
    write("agents/clerk/SKILL.md", "---\ntools: [shop__stock]\n---\nSell.")
    server.script("One.", "Two.")
    db.run("Go", agent="clerk")
    assert [tool["function"]["name"] for tool in server.seen[0].body["tools"]] == ["shop__stock"]
    assert "without the MCP" not in heard
    assert db.run("Go").status == "completed"
    assert sum("without the MCP" in message for message in heard.messages) == 4
    assert "no licence" in heard and "NOT_SET is not set" in heard


def test_a_key_that_comes_through_a_variable_with_a_default_is_redacted(open_db):
    write(".env", "SHOP_LOGIN=tok-4711-0815")
    shop = SHOP | {"env": {"SHOP_TOKEN": "${SHOP_LOGIN:-none}"}}
    assert "4711" not in open_db(mcpServers={"shop": shop}).remember("It is tok-4711-0815").content


def test_nothing_that_a_server_says_is_lost_and_a_refusal_restarts_nothing(open_db, server):
    db = open_db(server.entry(), mcpServers={"shop": SHOP | {"protected": False}})
    names = ("user_get", "picky", "order")
    server.script(*(call(f"shop__{name}") for name in names), "One.")
    db.run("Go")
    process, refused, found = server.seen[-1].results
    assert "colour is missing" in refused and "One order" in found and "4711" in found
    assert "Stock is counted in boxes." in server.seen[0].system
    offered = [tool["function"]["name"] for tool in server.seen[0].body["tools"]]
    (dotted,) = (name for name in offered if name.startswith("shop__user_get_"))
    server.script(call("shop__user_get"), call(dotted), "Two.")
    db.run("Again")
    assert server.seen[-1].results == [process, "dotted"]


def test_a_server_that_hung_is_ended_when_it_is_replaced(open_db, server):
    shop = SHOP | {"protected": False, "timeoutSeconds": 12}
    db = open_db(server.entry(), mcpServers={"shop": shop})
    server.script(call("shop__user_get"), call("shop__break_down", how="hang"), "One.", "Two.")
    db.run("Go")
    process = Path("/proc", server.seen[-1].results[0])
    assert process.exists()
    db.run("Again")
    assert not process.exists()
