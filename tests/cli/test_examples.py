"""The examples, as their own docstrings use them."""

import json

from tests.support.commands import EXAMPLES, arbormcp, output, write


def test_notes(tmp_path):
    def notes(*args, **options):
        return arbormcp(
            "call",
            EXAMPLES / "notes.py",
            *args,
            env={"NOTES_DB": tmp_path / "db"},
            **options,
        )

    note = {"id": 1, "title": "123", "body": "Buy oat milk"}
    assert (
        json.loads(notes("add_note", "title=123", "body=Buy oat milk").stdout) == note
    )
    assert notes("delete_note", "id=1", input="n\n").returncode == 1
    assert json.loads(notes("search_notes", "query=oat").stdout) == [note]
    assert notes("delete_note", "id=1", input="y\n").stdout == "Deleted note 1.\n"


def test_glossary(tmp_path, backend):
    assert "owns tasks" in output(
        "call", EXAMPLES / "glossary.toml", "define", "term=Nursery"
    )

    counts = write(tmp_path / "counts.json", '{"a": 1}')
    settings = {"terms": {"a": "The first."}, "counts_file": "${COUNTS}"}
    plugin = {"use": f"{EXAMPLES / 'glossary.py'}:Glossary", "config": settings}
    config = write(tmp_path / "g.json", json.dumps({"name": "g", "plugins": [plugin]}))
    output(
        "call",
        config,
        "define",
        "term=a",
        env={"COUNTS": counts, "MCP_BACKEND": backend},
    )
    assert json.loads(counts.read_text()) == {"a": 2}


def test_catalog():
    found = output(
        "call", EXAMPLES / "catalog.py", "find", "query=TEA", "available_only=true"
    )
    assert json.loads(found) == [{"sku": "T1", "name": "Green tea", "in_stock": 12}]
