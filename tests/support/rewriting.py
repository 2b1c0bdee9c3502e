"""Helpers that rewrite a conversation and format the result for an assertion."""

from devrole_middleware import Policy

from .adapters import send_asgi_request
from .conversations import (
    PATHS,
    build_request,
    encode_json,
    format_messages,
    rewrite_json,
)

CACHED = {"cache_control": {"type": "ephemeral"}}
BILLING = "x-anthropic-billing-header: v=1;"
UNTAGGED_NOTES = Policy(note="{text}")


def rewrite_sequence(
    role_sequence, api="chat", placement="hoist", top=None, **policy_fields
):
    """Rewrite `role_sequence`, with the top-level fields `top`, and format it."""
    request = build_request(role_sequence, api, **top or {})
    return format_rewritten_request(request, api, placement, **policy_fields)


def format_rewritten_request(body, api="chat", placement="hoist", **policy_fields):
    """Rewrite `body` into one line: `+` is a blank line, and [brackets] are a note."""
    policy = Policy(placement, note="[{text}]", **policy_fields)
    line = " | ".join(format_messages(rewrite_json(body, api, policy)))
    return line.replace("\n\n", "+").replace("<", "").replace(">", "")


def build_text_block(value, **fields):
    return {"type": "text", "text": value, **fields}


def rewrite_chat_messages(*messages, policy="hoist"):
    body = {
        "messages": [{"role": role, "content": content} for role, content in messages]
    }
    return rewrite_json(body, "chat", policy)["messages"]


def capture_report(body, api="chat", policy="hoist"):
    reports = []
    send_asgi_request(
        encode_json(body), PATHS[api], policy=policy, on_rewrite=reports.append
    )
    [report] = reports
    return report
