"""Prints the saved results as Markdown and draws the plots, or writes both into docs/."""

import argparse
import contextlib
import re
from pathlib import Path

from .plots import PLOTS, save
from .results import FOLDER, ROOT, NotMeasured, Results
from .tables import BLOCKS, hardware, verdicts

PAGE = ROOT / "docs" / "performance.md"


def render(results: Results, plot_folder: Path) -> dict[str, str]:
    """The blocks that the results suffice for. Each table names its hardware."""
    blocks = {"targets": verdicts(results)}
    for name, table in BLOCKS.items():
        results.used.clear()
        with contextlib.suppress(NotMeasured):
            blocks[name] = f"{table(results)}\n\n{hardware(results)}"
    for name, draw in PLOTS.items():
        with contextlib.suppress(NotMeasured):
            save(draw(results), plot_folder / f"{name}.svg")
            blocks[name] = f"![Plot: {name}]({name}.svg)"
    return blocks


def fill(page: str, blocks: dict[str, str]) -> str:
    """Rewrites what lies between <!-- NAME --> and <!-- end -->, for each NAME that is given."""

    def replace(found: re.Match[str]) -> str:
        name = found[1]
        return f"<!-- {name} -->\n{blocks[name]}\n<!-- end -->" if name in blocks else found[0]

    return re.sub(r"<!-- ([\w-]+) -->\n.*?<!-- end -->", replace, page, flags=re.DOTALL)


def keep_unmeasured(page: str, targets: str) -> str:
    """A target that these results do not cover keeps the row that it has on the page."""
    old = {line.partition(" | ")[0]: line for line in page.splitlines()}
    return "\n".join(
        old.get(line.partition(" | ")[0], line) if "| not measured |" in line else line
        for line in targets.splitlines()
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench-report", description=__doc__)
    parser.add_argument("--results", type=Path, default=FOLDER, help="the folder to read")
    parser.add_argument("--docs", action="store_true", help="rewrite docs/performance.md")
    options = parser.parse_args()
    results = Results(options.results)
    if not results.sections:
        raise SystemExit(f"bench-report: {options.results} has no results; run `make bench`")
    if options.docs:
        page, blocks = PAGE.read_text(), render(results, PAGE.parent)
        blocks["targets"] = keep_unmeasured(page, blocks["targets"])
        PAGE.write_text(fill(page, blocks))
        return
    for name, block in render(results, options.results).items():
        print(f"## {name}\n\n{block}\n")


if __name__ == "__main__":
    main()
