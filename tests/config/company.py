"""`company.py wiki PORT` has only HTTP+SSE. `company.py expenses PORT` is an API."""

import sys


def wiki(port):
    from mcp.server.mcpserver import MCPServer

    server = MCPServer("wiki")
    pages = {"home": "Welcome"}

    @server.tool()
    def read(page: str) -> str:
        """Read a page."""
        return pages[page]

    @server.tool()
    def edit(page: str, text: str) -> str:
        """Replace a page."""
        pages[page] = text
        return "saved"

    server.run("sse", host="127.0.0.1", port=port)


def expenses(port):
    from typing import Annotated

    import uvicorn
    from fastapi import Depends, FastAPI
    from fastapi.security import HTTPBearer

    app = FastAPI()

    @app.get("/reports", operation_id="list_reports")
    def list_reports(login: Annotated[object, Depends(HTTPBearer())]):
        """The caller's reports."""
        return {"of": login.credentials}

    uvicorn.run(app, host="127.0.0.1", port=port)


if __name__ == "__main__":
    {"wiki": wiki, "expenses": expenses}[sys.argv[1]](int(sys.argv[2]))
