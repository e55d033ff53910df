"""Loss against time: a method's loss curve, paced by its measured step."""

import statistics

from .results import CURVES, SLOW, Results

# A batch's loss is noisy, so each point is the mean of this many steps.
WINDOW = 15


def smoothed(losses: list[float]) -> list[float]:
    return [statistics.mean(losses[max(0, i + 1 - WINDOW) : i + 1]) for i in range(len(losses))]


def curves(results: Results, model: str) -> dict[str, list[float]]:
    return {
        method: smoothed(results.row("curves", model=model, method=curve)["losses"])
        for method, curve in CURVES.items()
    }


def race(results: Results, model: str) -> tuple[float, dict[str, tuple[int, float]]]:
    """The lowest loss that all methods reach, and each one's steps and seconds at 100 Mbit/s."""
    losses = curves(results, model)
    goal = max(min(curve) for curve in losses.values())
    arrivals = {}
    for method, curve in losses.items():
        steps = next(step for step, loss in enumerate(curve, 1) if loss <= goal)
        arrivals[method] = steps, steps * results.training(model, method, SLOW)["step_ms"] / 1000
    return goal, arrivals
