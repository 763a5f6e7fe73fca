"""Benchmarks write their own tables into the manual, so that no figure is pasted by hand."""

import argparse
from pathlib import Path

import pandas as pd

DOCS = Path(__file__).parents[1] / "docs"
END = "<!-- end -->"


def add_write_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--write", action="store_true", help="Put the figures into docs/.")


def asked_to_write(description: str | None) -> bool:
    """Read the command line of a benchmark whose only option is `--write`."""
    parser = argparse.ArgumentParser(description=description)
    add_write_option(parser)
    return bool(parser.parse_args().write)


def markdown(table: pd.DataFrame) -> str:
    """Return a table as Markdown, without its index. Format its numbers as text beforehand."""
    rows = [table.columns, *table.fillna("").to_numpy()]
    header, *lines = (f"| {' | '.join(map(str, row))} |" for row in rows)
    return "\n".join([header, "|---" * table.shape[1] + "|", *lines])


def publish(table: pd.DataFrame, page: str, name: str, *, write: bool) -> None:
    """Print a table. To `write` it is to replace what the page has from `<!-- name -->` to `END`."""
    print(f"\n{markdown(table)}", flush=True)
    if write:
        path, start = DOCS / page, f"<!-- {name} -->"
        before, rest = path.read_text(encoding="utf-8").split(start)
        after = rest[rest.index(END) :]
        path.write_text(f"{before}{start}\n\n{markdown(table)}\n\n{after}", encoding="utf-8")


def publish_rows(rows: list[dict[str, str]], page: str, name: str, *, write: bool) -> None:
    """Publish part of a table: the page keeps each of its rows whose first cell is not in `rows`."""
    table = pd.DataFrame(rows)
    if write:
        block = (DOCS / page).read_text(encoding="utf-8").split(f"<!-- {name} -->")[1].split(END)[0]
        header, _, *old = (line[2:-2].split(" | ") for line in block.strip().splitlines())
        kept = [dict(zip(header, cells, strict=True)) for cells in old]
        table = pd.DataFrame({row[header[0]]: row for row in [*kept, *rows]}.values())
        table = table.reindex(columns=list(dict.fromkeys([*header, *table.columns])))
    publish(table, page, name, write=write)
