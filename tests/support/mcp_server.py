"""An MCP server on stdio with one tool, which looks up a ticket."""

import json
import sys

TOOL = {
    "name": "get_ticket",
    "description": "Fetch one ticket from the tracker.",
    "annotations": {"readOnlyHint": True},  # needs no approval
    "inputSchema": {
        "type": "object",
        "properties": {"ticket_number": {"type": "integer"}},
        "required": ["ticket_number"],
    },
}


def build_result(method, parameters):
    if method == "initialize":
        return {
            "protocolVersion": parameters["protocolVersion"],
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "tickets", "version": "1"},
        }
    if method == "tools/list":
        return {"tools": [TOOL]}
    if method == "tools/call":
        text = f"Ticket {parameters['arguments']['ticket_number']} is closed."
        return {"content": [{"type": "text", "text": text}]}
    return {}


if __name__ == "__main__":
    for line in sys.stdin:
        request = json.loads(line)
        if "id" in request:
            result = build_result(request["method"], request.get("params"))
            response = {"jsonrpc": "2.0", "id": request["id"], "result": result}
            print(json.dumps(response), flush=True)
