"""A plugin: a glossary that counts its look-ups, and saves them in the background.

    arbormcp call examples/glossary.toml define term=nursery

glossary.toml names this plugin and gives it its config.
"""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import anyio

from arbormcp import Plugin, PluginContext, ToolAnnotations, ToolError, tool
from arbormcp.retry import Backoff


@dataclass
class GlossaryConfig:
    terms: dict[str, str]
    counts_file: Path | None = None
    save_every: float = 60


class Glossary(Plugin):
    name = "glossary"
    schema = GlossaryConfig

    def setup(self, ctx: PluginContext, config: GlossaryConfig) -> None:
        self.config = config
        self.terms = {
            term.casefold(): meaning for term, meaning in config.terms.items()
        }
        self.counts: Counter[str] = Counter()
        if config.counts_file and config.counts_file.exists():
            self.counts.update(json.loads(config.counts_file.read_bytes()))

    async def on_init(self, ctx: PluginContext) -> None:
        ctx.add(self)
        ctx.add_method("glossary.counts", self.look_ups)
        ctx.add_list("terms", sorted(self.terms), title="Terms")

    async def on_ready(self, ctx: PluginContext) -> None:
        ctx.spawn(self.keep_saving, restart=Backoff())

    async def on_shutdown(self) -> None:
        await self.save()

    @tool(annotations=ToolAnnotations.READ_ONLY)
    async def define(self, term: str) -> str:
        """Say what a term means."""
        term = term.strip().casefold()
        if term not in self.terms:
            raise ToolError(
                "That is not in the glossary, which has: "
                f"{', '.join(sorted(self.terms))}."
            )
        self.counts[term] += 1
        return self.terms[term]

    async def look_ups(self) -> dict[str, int]:
        return dict(self.counts)

    async def keep_saving(self) -> None:
        while True:
            await anyio.sleep(self.config.save_every)
            await self.save()

    async def save(self) -> None:
        if self.config.counts_file:
            draft = anyio.Path(f"{self.config.counts_file}.new")
            await draft.write_text(json.dumps(self.counts))
            await draft.replace(
                self.config.counts_file
            )  # so that a crash never leaves half a file
