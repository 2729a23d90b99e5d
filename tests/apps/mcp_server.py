"""An MCP server, for use in this process or, run as a script, over standard input and output."""

import os

from mcp.server.mcpserver import MCPServer

server = MCPServer("extra", instructions="Extra server instructions.", log_level="ERROR")


@server.tool()
def extra_tool() -> str:
    return "extra"


@server.tool()
def server_pid() -> int:
    return os.getpid()


if __name__ == "__main__":
    server.run()
