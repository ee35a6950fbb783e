"""A class server with an injected dependency.

    arbormcp call examples/catalog.py find query=tea

`Catalog` knows nothing of where its stock comes from, so a test can give it another.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from arbormcp import NotFound, Server, ToolAnnotations, resource, service, tool


@dataclass
class Item:
    sku: str
    name: str
    in_stock: int


class Stock(Protocol):
    async def items(self) -> Iterable[Item]: ...


@service("catalog", "1.0.0")
class Catalog:
    def __init__(self, stock: Stock) -> None:
        self.stock = stock

    @tool(annotations=ToolAnnotations.READ_ONLY)
    async def find(self, query: str, available_only: bool = False) -> list[Item]:
        """Find items by a part of their name."""
        found = [
            item
            for item in await self.stock.items()
            if query.casefold() in item.name.casefold()
        ]
        return [item for item in found if item.in_stock or not available_only]

    @resource("item://{sku}")
    async def item(self, sku: str) -> Item:
        """One item."""
        for item in await self.stock.items():
            if item.sku == sku:
                return item
        raise NotFound(f"There is no item {sku}.")


class DemoStock:
    async def items(self) -> list[Item]:
        return [
            Item("T1", "Green tea", 12),
            Item("T2", "Black tea", 0),
            Item("C1", "Coffee", 4),
        ]


# A resolver is any function from the class to an instance, such as a container's `get`.
server = Server.from_class(Catalog, resolver=lambda cls: cls(DemoStock()))

if __name__ == "__main__":
    server.run()
