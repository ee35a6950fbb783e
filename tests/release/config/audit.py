"""The plugin that the config files name. It shows the config that it was given."""

from dataclasses import dataclass

from arbormcp import Plugin, tool


@dataclass
class Settings:
    path: str
    keep: int
    since: str
    literal: str
    levels: dict[str, list[float]]


class Audit(Plugin):
    schema = Settings

    def setup(self, ctx, config):
        self.config = config

    def on_init(self, ctx):
        ctx.add(self)

    @tool
    async def settings(self) -> Settings:
        return self.config
