"""Time to the same held-out loss, really run on two hosts over a slow and long link."""

import itertools
import math
from collections.abc import Iterator

from .entrants import ENTRANTS
from .language import LanguageModel
from .race_run import CALM, KILLS, SLOW_SITE, Run
from .results import OPEN, Link, NotMeasured, Results, Row, Settings

SECONDS, ROUND_TRIP_MS, DDP_OVER_LONE = 120, 50, 50
SCENARIOS = {CALM: "A calm link", SLOW_SITE: "One slow site", KILLS: "A site is killed"}
# Our best entrant runs again in this many times less time, until it has lost to the others.
SPEED_UPS = (1.5, 2, 3, 4)
PEERS = [name for name, entrant in ENTRANTS.items() if not entrant.is_ours and name != "alone"]
OURS = [name for name, entrant in ENTRANTS.items() if entrant.is_ours]


def _run(name: str, scenario: str, link: Link, seconds: float) -> Row:
    with Run(ENTRANTS[name], scenario, link, seconds) as run:
        facts = {"scenario": scenario, "entrant": name, "link": link.name, "seconds": seconds}
        return facts | run.finish()


def _link_for(alone: Row) -> Link:
    """The rate at which fp32 gradients take DDP_OVER_LONE steps."""
    bits = 8 * sum(weight.nbytes for weight in LanguageModel().parameters())
    mbit = max(1, round(bits / (DDP_OVER_LONE * alone["seconds"] / alone["steps"][0]) / 1e6))
    return Link(f"{mbit} Mbit/s, {ROUND_TRIP_MS} ms", mbit, ROUND_TRIP_MS)


def race(settings: Settings) -> Iterator[Row]:
    seconds = SECONDS * settings.effort
    yield (alone := _run("alone", CALM, OPEN, seconds))
    link = _link_for(alone)
    for scenario in SCENARIOS:
        losses = {"alone": alone["loss"]} if scenario == CALM else {}
        for name in (*PEERS, *OURS):
            yield (row := _run(name, scenario, link, seconds))
            losses[name] = row["loss"]
        best = min(OURS, key=losses.__getitem__)
        easiest = max(min(losses[name] for name in PEERS), losses.get("alone", 0))
        for speed_up in SPEED_UPS:
            if not losses[best] < easiest:
                break
            yield (row := _run(best, scenario, link, seconds / speed_up))
            losses[best] = row["loss"]


def runs(results: Results, scenario: str, name: str) -> list[Row]:
    """The longest first."""
    return results.rows("race", scenario=CALM if name == "alone" else scenario, entrant=name)


def times_sooner(scenario: str, rivals: list[str], results: Results) -> float:
    """The best rival's time over ours to its loss, which lies between two of our runs. It is a
    lower bound if even our shortest run was better, and 0 if our longest was not."""
    goal = min((runs(results, scenario, name)[0] for name in rivals), key=lambda row: row["loss"])
    ours = min((runs(results, scenario, name) for name in OURS), key=lambda own: own[0]["loss"])
    if not ours[0]["loss"] <= goal["loss"]:
        return 0
    for longer, shorter in itertools.pairwise(ours):
        if shorter["loss"] > goal["loss"]:
            share = (goal["loss"] - longer["loss"]) / (shorter["loss"] - longer["loss"])
            seconds = longer["seconds"] * math.pow(shorter["seconds"] / longer["seconds"], share)
            return float(goal["seconds"] / seconds)
    if len(ours) == 1:
        raise NotMeasured("race")
    return float(goal["seconds"] / ours[-1]["seconds"])
