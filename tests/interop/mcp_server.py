"""An MCP server with a tool for each thing that can happen. It is quick to start, and needs no library."""

import json
import os
import sys

PIXEL = "R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7" + "A" * 8
TOOLS = [
    {"name": name, "inputSchema": {"type": "object", "properties": {"text": {"type": "string"}}}}
    for name in ("count", "who", "media", "data", "complain", "refuse", "fail", "hang", "die")
]
calls = []


def said(text):
    return {"content": [{"type": "text", "text": str(text)}]}


def called(name):
    match name:
        case "count":
            calls.append(name)
            return {"result": said(len(calls))}
        case "who":
            return {"result": said(json.dumps([os.getpid(), sys.executable, os.getenv("GIVEN"), os.getenv("KEPT")]))}
        case "media":
            image = {"type": "image", "mimeType": "image/gif", "data": PIXEL}
            note = {"type": "resource", "resource": {"uri": "note://a", "text": "A note"}}
            return {"result": {"content": [image, note, {"type": "audio", "mimeType": "audio/wav", "data": ""}]}}
        case "data":
            return {"result": {"content": [], "structuredContent": {"é": 1}}}
        case "complain":
            return {"result": said("No such thing") | {"isError": True}}
        case "refuse" | "fail":
            return {"error": {"code": -32602 if name == "refuse" else -32603, "message": "Not so"}}
        case "die":
            sys.exit("Out of disk")


def answer(method, params):
    match method:
        case "initialize":
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "any", "version": "1"}}
            return {"result": about | {"protocolVersion": params["protocolVersion"]}}
        case "tools/list":
            return {"result": {"tools": TOOLS[2:]} if params.get("cursor") else {"tools": TOOLS[:2], "nextCursor": "2"}}
        case "tools/call":
            return called(params["name"])


for request in map(json.loads, sys.stdin):
    if answered := answer(request["method"], request.get("params", {})):
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"]} | answered), flush=True)
