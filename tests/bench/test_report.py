"""The benchmark's report, on made-up results whose answers are known."""

import re

import pytest

from bench.suite import cost, race, report, results, tables
from bench.suite.plots import PLOTS
from bench.suite.results import FAR, FAST, Results


def saved(folder, busy=0, **sections):
    for name, rows in sections.items():
        results.save(folder, name, {"hardware": "an abacus", "busy": busy}, rows)
    return Results(folder)


def test_the_cost_model_adds_bytes_and_round_trips_to_the_arithmetic():
    # 1.25 MB take 10 ms at 1 Gbit/s and 100 ms at 100 Mbit/s.
    fast = {"step_ms": 70, "sent_bytes": 1.25e6}
    assert cost.predict_ms(fast, FAST) == pytest.approx(70)
    assert cost.predict_ms(fast, FAR, round_trips=2) == pytest.approx(60 + 100 + 100)


@pytest.mark.parametrize(
    ("best_peer", "sooner"), [(3.5, 2), (3.25, 2**0.5), (3.75, 8**0.5), (5, 4), (2.9, 0)]
)
def test_our_time_to_the_best_peers_loss_lies_between_two_of_our_runs(tmp_path, best_peer, sooner):
    runs = [(name, 80, 6) for name in (*race.PEERS[1:], *race.OURS[:-1])]
    runs += [(race.PEERS[0], 80, best_peer)]
    runs += [(race.OURS[-1], seconds, loss) for seconds, loss in [(80, 3), (40, 3.5), (20, 4)]]
    rows = [{"scenario": "calm", "entrant": n, "seconds": s, "loss": loss} for n, s, loss in runs]
    found = race.times_sooner("calm", race.PEERS, saved(tmp_path, race=rows))
    assert found == pytest.approx(sooner)


def test_each_target_is_met_missed_or_not_measured(tmp_path):
    times = {"stock": 64, "tuned": 28, "rank-4": 20}
    made_up = saved(tmp_path, fixed=[{"method": m, "step_ms": ms} for m, ms in times.items()])
    lines = tables.verdicts(made_up).splitlines()[2:]
    first, second, *others = sorted(lines, key=lambda line: "Fixed gradients" not in line)
    assert first.endswith("| 3.20 | at least 3 | met | an abacus |")
    assert second.endswith("| 1.40 | at least 1.5 | **missed** | an abacus |")
    assert {line.split(" | ")[3] for line in others} == {"not measured"}


def test_a_target_that_was_not_measured_again_keeps_its_row():
    page = "| a | 1.00 | at most 2 | met | old |\n| b | 3.00 | at most 2 | **missed** | old |"
    rows = ["| a | 1.50 | at most 2 | met | new |"]
    rows += [f"| {name} |  | at most 2 | not measured |  |" for name in "bc"]
    merged = report.keep_unmeasured(page, "\n".join(rows))
    assert merged.splitlines() == [rows[0], page.splitlines()[1], rows[2]]


def test_every_block_of_the_page_can_be_filled_and_each_names_its_hardware(tmp_path):
    page = report.PAGE.read_text()
    known = {*tables.BLOCKS, *PLOTS, "targets", "quality", "end"}
    assert set(re.findall(r"<!-- ([\w-]+) -->", page)) <= known
    page = "<!-- kernels -->\nold\n<!-- end -->\n<!-- net -->\nold\n<!-- end -->"
    blocks = report.render(saved(tmp_path, busy=0.9, kernels=[{"markdown": r"\1 ms"}]), tmp_path)
    filled = report.fill(page, blocks)
    assert "<!-- kernels -->\n\\1 ms\n\n<sub>an abacus.</sub>" in filled
    assert "busy with other work during: kernels" in filled
    assert report.fill(filled, {}) == filled
    assert "abacus" not in filled.partition("<!-- net -->")[2].partition("<!-- end -->")[0]
