"""Serves the skills beside this file."""

from pathlib import Path

from arbormcp import Server

server = Server("skills", "1.0.0")
server.skills(Path(__file__).with_name("skills"))

if __name__ == "__main__":
    server.run()
