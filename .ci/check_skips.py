"""Fails if the given JUnit reports hold a skipped test that does not name a GPU as its need."""

import re
import sys
from collections.abc import Iterator
from xml.etree import ElementTree


def skips(report: str) -> Iterator[str]:
    """Yields the name of each skipped test, with its reason."""
    for case in ElementTree.parse(report).iter("testcase"):
        name = case.get("name", "")
        output = case.findtext("system-out", "")
        skipped = case.find("skipped")
        if skipped is not None:
            last_line = output.strip().rpartition("\n")[2]
            yield f"{name}: {skipped.get('message', '')} {last_line}"
        # To ctest, a cmocka program that skips some of its cases has passed.
        pattern = r"^\[ RUN +\] (\S+)\n((?:(?!\[).*\n)*)\[ +SKIPPED \] \1$"
        for inner, reason in re.findall(pattern, output, re.MULTILINE):
            yield f"{name}: {inner}: {reason.strip()}"


def main() -> int:
    unexcused = [s for report in sys.argv[1:] for s in skips(report) if "gpu" not in s.lower()]
    for skip in unexcused:
        print(f"only a test that needs a GPU may skip: {skip}", file=sys.stderr)
    return 1 if unexcused else 0


if __name__ == "__main__":
    sys.exit(main())
