"""A sales chart that the host shows in the conversation, with buttons to change year.

    arbormcp call examples/sales/server.py show_sales year=2025

That prints the text which a host without pages gets. To see the chart, add the server
to a host that supports MCP Apps: `arbormcp config examples/sales/server.py`.
"""

from dataclasses import dataclass
from pathlib import Path

from arbormcp import Server, ToolAnnotations, ToolError
from arbormcp.content import ToolResult

# Made-up figures: units sold in each quarter.
UNITS = {
    2023: [310, 280, 390, 520],
    2024: [420, 460, 440, 690],
    2025: [580, 640, 810, 940],
}


@dataclass
class Sales:
    year: int
    quarters: list[int]
    years: list[int]


def sales_in(year: int) -> Sales:
    if year not in UNITS:
        raise ToolError(f"There are figures for {min(UNITS)} to {max(UNITS)} only.")
    return Sales(year, UNITS[year], years=sorted(UNITS))


server = Server("sales", "1.0.0")

# No origins are named, so the host lets the page reach no network.
chart = server.app("ui://sales/chart.html", Path(__file__).with_name("chart.html"))


@server.tool(app=chart, annotations=ToolAnnotations.READ_ONLY)
def show_sales(year: int) -> ToolResult:
    """Show the units sold in each quarter of a year."""
    sales = sales_in(year)
    figures = ", ".join(map(str, sales.quarters))
    return ToolResult(f"Units sold in {year}, by quarter: {figures}.", sales)


@server.tool(visibility=["app"], annotations=ToolAnnotations.READ_ONLY)
def load_year(year: int = max(UNITS)) -> Sales:
    """The figures for the chart's buttons. Hosts do not offer this to the model."""
    return sales_in(year)


if __name__ == "__main__":
    server.run()
