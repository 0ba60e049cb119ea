"""An ordinary MCP server, which knows nothing of training. It answers from orders.csv."""

import csv
from pathlib import Path

try:
    from mcp.server.mcpserver import MCPServer
except ImportError:  # Its name in version 1.
    from mcp.server.fastmcp import FastMCP as MCPServer

with Path(__file__).with_name("orders.csv").open(encoding="utf-8") as file:
    ROWS = list(csv.DictReader(file))
PARCELS = {row["order"]: row["parcel"] for row in ROWS}
CITIES = {row["parcel"]: row["city"] for row in ROWS}

server = MCPServer("parcels")


@server.tool()
def find_parcel(order: str) -> str:
    """Say which parcel holds an order."""
    return f"It was packed as {PARCELS[order]} on Monday." if order in PARCELS else "Not found."


@server.tool()
def locate(parcel: str) -> str:
    """Say where a parcel is."""
    return f"Last scanned in {CITIES[parcel]} by the carrier." if parcel in CITIES else "Not found."


if __name__ == "__main__":
    server.run()
