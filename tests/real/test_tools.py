"""Tool definitions, attachments and hosted calls reach real servers' prompts."""

import asyncio
import json
import subprocess
from enum import StrEnum
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Literal

import httpx
import jsonschema
import pytest
from mcp import Client
from mcp.server import MCPServer
from pydantic import BaseModel, Field

from ..support.conversations import APIS, V1_APIS
from ..support.processes import (
    PARTS,
    TEMPLATES,
    get_last_prompt,
    run_llama_server,
    run_ollama,
    run_proxy,
)
from ..support.prompts import fetch_llama_prompt, fetch_ollama_prompt, post_request
from ..support.templates import run_zero_model
from ..support.tools import (
    PLAIN_TOOL,
    USER,
    build_enum,
    build_object,
    build_tool,
    build_tool_request,
    find_case_errors,
    list_expected_words,
)

CASE_LINES = Path(__file__).with_name("tools.jsonl").read_text().splitlines()
CASES = [json.loads(line) for line in CASE_LINES]
# These cases state no text of their own.
TEXTS_BY_CASE_ID = {
    "unanchored-pattern": ["label", "A bin name.", "[^ ]"],
    "boolean-schema": ["save", '"value"'],
    "document-block": ['<document title="Bins">', "Bin 39 holds", "Where are"],
    "hosted-call-item": ["Look up", '"query":"bolt prices"', "They rose."],
    "additional-tools": ["Count an item.", "Aisle 11", "How many bolts"],
    "tool-addition": ["Price an item.", "The price tool is now available."],
    "null-description": ["stock", "An item."],
    "tool-reference": ["depot_aisle_10_count", "depot_aisle_29_count"],
}
ZOD_SCRIPT = """
import { z } from "zod";
const address = z.object({ zqcity: z.string().describe("zqtown") }).meta({ id: "A" });
const order = z.object({
  zqspeed: z.enum(["zqair", "zqsea"]).nullable().describe("zqhow"),
  zqto: address,
  zqcount: z.int().describe("zqmany"),
  zqmail: z.email(),
  zqextra: z.record(z.string(), z.object({ zqnote: z.string() })),
  zqpay: z.discriminatedUnion("zqkind", [
    z.object({ zqkind: z.literal("zqcard") }),
    z.object({ zqkind: z.literal("zqcash") }),
  ]),
  get zqparts() { return z.array(order).optional(); },
});
console.log(JSON.stringify(z.toJSONSchema(order)));
"""


class Speed(StrEnum):
    AIR = "zqair"
    SEA = "zqsea"


class Address(BaseModel):
    """zqplace"""

    zqcity: str = Field(description="zqtown")
    zqnext: Address | None = None


class Order(BaseModel):
    zqspeed: Speed
    zqto: Address | None = Field(None, description="zqwhere")
    zqstops: list[Address]
    zqsize: Literal["zqsmall", "zqlarge"] | None = None
    zqkind: Literal["zqorder"]
    zqpair: tuple[int, Speed]
    type: str = Field(description="zqtype")


async def fetch_mcp_schema():
    server = MCPServer("depot")

    @server.tool()
    def ship(
        zqorder: Order,
        zqnote: Annotated[str | None, Field(description="zqremark")] = None,
    ) -> str:
        return ""

    async with Client(server) as client:
        [tool] = (await client.list_tools()).tools
    return tool.input_schema


@cache
def build_library_schemas():
    command = ["node", "--input-type=module", "--eval", ZOD_SCRIPT]
    return {
        "pydantic": Order.model_json_schema(),
        "zod": json.loads(subprocess.check_output(command, cwd=PARTS / "zod")),
        "MCP": asyncio.run(fetch_mcp_schema()),
    }


@pytest.mark.parametrize("build", ["llama", "llama-old"])
@pytest.mark.parametrize("template", sorted({case["template"] for case in CASES}))
def test_reported_request_reaches_the_prompt(template, build):
    with run_zero_model(template, build=build) as llama, run_proxy(llama.url) as proxy:
        for case in [case for case in CASES if case["template"] == template]:
            url = proxy.url + case["path"]
            response = httpx.post(url, json=case["body"], timeout=120, verify=False)
            assert response.status_code == 200, (case["id"], response.text)
            prompt = get_last_prompt(llama)
            texts = case.get("in_order") or TEXTS_BY_CASE_ID[case["id"]]
            offsets = [prompt.find(text) for text in texts]
            assert -1 not in offsets and offsets == sorted(offsets), case["id"]
            if "min_input_tokens" in case:
                url += "/count_tokens"
                count = httpx.post(url, json=case["body"], verify=False).json()
                assert count["input_tokens"] >= case["min_input_tokens"]


@pytest.mark.parametrize("template", ["gemma4", "gptoss", "qwen3_8"])
def test_llama_server_renders_every_name_description_and_value(template):
    with run_zero_model(template) as llama, run_proxy(llama.url) as proxy:
        fetch_prompt = partial(fetch_llama_prompt, llama, proxy)
        errors = {api: find_case_errors(fetch_prompt, api) for api in V1_APIS}
        assert errors == {api: {} for api in V1_APIS}
        for library, schema in build_library_schemas().items():
            prompt = fetch_prompt(
                "chat", build_tool_request("chat", build_tool(schema))
            )
            assert isinstance(prompt, str), (library, prompt.text)
            words = list_expected_words(schema)
            assert len(words) > 10
            assert [word for word in words if word not in prompt] == [], library

        request = build_tool_request("chat", PLAIN_TOOL)
        direct_prompt = fetch_llama_prompt(llama, llama, "chat", request)
        assert fetch_prompt("chat", request) == direct_prompt


def test_grammar_enforces_the_original_schema_of_the_chosen_tool():
    """The small model imitates the earlier calls, whose arguments are invalid."""
    schema = build_object(
        speed={"$ref": "#/$defs/Speed"},
        size={"anyOf": [build_enum("zqsmall"), {"type": "null"}]},
        extra=True,
    )
    schema |= {"$defs": {"Speed": build_enum("zqair")}, "required": ["speed", "size"]}
    function = {"name": "ship", "arguments": '{"speed": "sea", "size": "big"}'}
    messages = []
    for call_id in ("abcDEF001", "abcDEF002"):
        call = {"id": call_id, "type": "function", "function": function}
        messages += [
            USER,
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call_id, "content": "Shipped."},
        ]
    tools = [PLAIN_TOOL, build_tool(schema, "ship")]
    request = build_tool_request("chat", *tools, messages=[*messages, USER])
    request["tool_choice"] = {"type": "function", "function": {"name": "ship"}}
    request |= {"max_tokens": 60, "parallel_tool_calls": False}
    with (
        run_llama_server(TEMPLATES / "gptoss.jinja", "-t", "1") as llama,
        run_proxy(llama.url) as proxy,
    ):
        assert post_request(llama, "chat", request).is_error
        response = post_request(proxy, "chat", request).json()
    assert "tool_calls" in response["choices"][0]["message"], response
    [call] = response["choices"][0]["message"]["tool_calls"]
    assert call["function"]["name"] == "ship"
    jsonschema.validate(json.loads(call["function"]["arguments"]), schema)


def test_bound_that_only_the_grammar_rejects_is_learned():
    names = {"type": "array", "items": {"type": "string", "minLength": 3000}}
    request = build_tool_request("chat", build_tool(build_object(names=names)))
    with run_zero_model("qwen3_8") as llama, run_proxy(llama.url) as proxy:
        assert "grammar" in post_request(llama, "chat", request).text
        prompt = fetch_llama_prompt(llama, proxy, "chat", request)
        assert r"Must match: {\"minLength\":3000}" in prompt


@pytest.fixture(scope="module")
def fetch_prompt_from_ollama():
    modelfiles = {
        name: f"RENDERER {name}\nPARSER {name}\nPARAMETER num_thread 1"
        for name in ("qwen3.5", "gemma4")
    }
    with (
        run_ollama(modelfiles=modelfiles, model_file="empty.gguf") as ollama,
        run_proxy(ollama.url) as proxy,
    ):
        yield partial(fetch_ollama_prompt, ollama, proxy)


@pytest.mark.parametrize(
    ("model", "api"), [*(("qwen3.5", api) for api in APIS), ("gemma4", "ollama")]
)
def test_ollama_renders_every_name_description_and_value(
    fetch_prompt_from_ollama, model, api
):
    assert find_case_errors(fetch_prompt_from_ollama, api, model) == {}
    tool = build_tool(build_object(count={"type": "integer", "maximum": 4711}))
    request = build_tool_request(api, tool) | {"model": model}
    assert "4711" in fetch_prompt_from_ollama(api, request)
