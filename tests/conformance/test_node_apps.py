"""The example app in a real browser, through the official Apps bridge."""

import json
import shutil

from tests.support import KEY, ROOT, serving_http


def test_the_chart_shows_and_its_button_calls_a_tool(node, tmp_path):
    chromium = shutil.which("chromium")
    assert chromium, "This test needs chromium on PATH."
    settings = {"MCP_ALLOWED_ORIGINS": "http://127.0.0.1:*"}
    with serving_http(ROOT / "examples/sales/server.py", env=settings) as web:
        printed = node("app_browser.mjs", chromium, web.url, KEY, tmp_path / "app.png")

    visits = json.loads(printed)
    versions = [visit["host"].pop("version") for visit in visits]
    assert versions == ["2026-07-28", "2025-11-25"]
    for visit in visits:
        assert visit["errors"] == []
        assert visit["before"] == {
            "labels": ["580", "640", "810", "940"],
            "heights": [99, 109, 138, 160],
            "hasNext": False,
        }
        assert visit["after"] == {
            "labels": ["420", "460", "440", "690"],
            "heights": [97, 107, 102, 160],
            "hasNext": True,
        }
        assert visit["calls"] == [
            ["show_sales", {"year": 2025}],
            ["load_year", {"year": 2024}],
        ]
        assert visit["complaints"] == [
            "There are figures for 2023 to 2025 only.",
            "The call was cancelled.",
        ]
        assert visit["host"] == {
            "declared": True,
            "isPage": True,
            "policy": None,
            "forTheModel": ["show_sales"],
            "text": "Units sold in 2025, by quarter: 580, 640, 810, 940.",
        }
