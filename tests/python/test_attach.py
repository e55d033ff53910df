"""attach(), against the same scheme in plain PyTorch, and in the loops that people write."""

import concurrent.futures
import copy
import io
import math
import threading

import pytest
import torch
from nets import ConvNet, Mlp, Transformer, adamw, assert_close, assert_same, sgd, train, weights
from safetensors.torch import load_file
from torch import nn, optim

import thinwire
from harness import run_workers, wait_until
from harness.durable import thinwire as command

pytestmark = pytest.mark.usefixtures("servers")

NESTEROV = {"outer_lr": 0.7, "outer_momentum": 0.6}


class DefaultOuterStep:
    """By docs/sites.md."""

    def __init__(self, parameters):
        self.momenta = {parameter: torch.zeros_like(parameter) for parameter in parameters}
        self.count = 0

    def step(self):
        self.count += 1
        for parameter, momentum in self.momenta.items():
            momentum.mul_(0.9 * min(1, self.count / 60)).add_(parameter.grad)
            parameter.data -= parameter.grad + 0.15 * momentum


def attached(model, optimizer=adamw, **options):
    opt = optimizer(model.parameters())
    return opt, thinwire.attach(opt, model, **{"timeout": 60, "sync_steps": 2, **options})


def parameters(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def in_torch(steps, every, delay, work, nesterov):
    """One fragment, two steps in lockstep. Returns the sites' weights and the shared ones."""
    shared = Mlp.make()
    sites = [copy.deepcopy(shared) for _ in work]
    inner = [adamw(site.parameters()) for site in sites]
    mean = optim.SGD(shared.parameters(), lr=1)
    outer = optim.SGD(shared.parameters(), lr=0.7, momentum=0.6, nesterov=True)
    outer = outer if nesterov else DefaultOuterStep(shared.parameters())
    sent, due = None, None

    def correct():
        for site, was in zip(sites, sent, strict=True):
            for (name, own), new in zip(site.named_parameters(), shared.parameters(), strict=True):
                own.data += new.data - was[name]

    for step in range(1, steps + 1):
        for number, site in enumerate(sites):
            train(site, inner[number], number, [step - 1])
        if step == due:
            correct()
        if step <= 2 or (step - 2) % every == 0:
            sent = [parameters(site) for site in sites]
            for name, value in shared.named_parameters():
                moves = [w * (value.data - own[name]) for w, own in zip(work, sent, strict=True)]
                value.grad = sum(moves) / sum(work)
            (mean if step <= 2 else outer).step()
            due = None if step <= 2 else step + delay
            if step <= 2:
                correct()
    return [weights(site) for site in sites], weights(shared)


@pytest.mark.parametrize(
    ("every", "delay", "rounds", "outer"),
    [(4, 3, 3, NESTEROV), (3, 3, 3, NESTEROV), (1, 1, 3, NESTEROV), (3, 2, 8, {})],
)
def test_a_fixed_schedule_is_diloco_with_a_late_correction(every, delay, rounds, outer):
    steps = 2 + rounds * every

    def work(rank):
        model = Mlp.make(seed=rank)
        schedule = {"every": every, "delay": delay, "weight": 1 + 2 * rank}
        opt, link = attached(model, compression=None, **schedule, **outer)
        assert link.site == rank
        live = train(model, opt, rank, steps)
        assert link.global_step == steps
        link.close()
        return live, weights(model)

    live, closed = zip(*run_workers(2, work), strict=True)
    want_live, want_shared = in_torch(steps, every, delay, [1, 3], nesterov=bool(outer))
    assert_close(list(live), want_live)
    assert_same(*closed)
    assert_close(closed[0], want_shared)


@pytest.mark.parametrize(
    "compression", [thinwire.Quantize(), thinwire.Quantize(2), thinwire.PowerSGD(rank=4)], ids=str
)
def test_a_fixed_schedule_repeats_bit_for_bit_and_learns(compression):
    def work(rank, job):
        model = Mlp.make(seed=rank)
        opt, link = attached(model, compression=compression, every=6, job=job)
        train(model, opt, rank, 80)
        link.close()
        return weights(model), model(*Mlp.batch(9, 999)).item(), link.stats()

    first, again = (run_workers(2, lambda rank, j=job: work(rank, j)) for job in "ab")
    assert_same(first[0][0], first[1][0], again[0][0])
    assert first[0][1] < 0.5 * Mlp.make()(*Mlp.batch(9, 999)).item()
    assert first[0][2]["sent_bytes"] < first[0][2]["uncompressed_bytes"] / 8


def test_a_steady_movement_is_amplified_up_to_two_and_a_half_times():
    model = nn.ParameterList([torch.zeros(8)])
    opt = optim.SGD(model.parameters(), lr=1)
    link = thinwire.attach(opt, model, compression=None, every=1, delay=0, sync_steps=70)
    model[0].grad = -torch.ones(8)
    moves = []
    for _ in range(200):
        before = model[0][0].item()
        opt.step()
        moves.append(model[0][0].item() - before)
    link.close()
    assert moves[:71] == pytest.approx([1] * 70 + [1.15], abs=1e-3)
    assert moves[99] == pytest.approx(1 + 0.15 / (1 - 0.9 * 30 / 60), abs=0.01)
    assert moves[-1] == pytest.approx(2.5, abs=0.01)


def test_a_list_of_optimizers_makes_one_step():
    model = Mlp.make()
    matrices = [p for p in model.parameters() if p.dim() == 2]
    both = [
        getattr(optim, "Muon", optim.Adafactor)(matrices),
        adamw([p for p in model.parameters() if p.dim() < 2]),
    ]
    link = thinwire.attach(both, model, every=4, sync_steps=1)
    for step in range(9):
        model.zero_grad()
        model(*Mlp.batch(0, step)).backward()
        for opt in both:
            opt.step()
    assert (link.global_step, link.stats()["rounds"]) == (9, 8)


def test_no_step_waits_for_a_site_that_has_stopped_and_its_work_counts_later(cluster, servers):
    """Each site trains a layer of its own, so the job must end with all that each has done."""
    went_on = threading.Event()

    def work(rank):
        model = nn.ParameterList(torch.zeros(8) for _ in range(2))
        opt = optim.SGD([model[rank]], lr=1)
        options = {"compression": None, "outer_lr": 1, "outer_momentum": 0, "sync_steps": 1}
        link = thinwire.attach(opt, model, grace=0.5, **options)
        model[rank].grad = -torch.ones(8)
        for _ in range(5):
            opt.step()
        if rank == 0:
            wait_until(lambda: opt.step() or link.stats()["rounds"] > 20, "rounds without site 1")
            assert link.stats()["contributors"] == 1
            went_on.set()
        assert went_on.wait(60)
        for _ in range(3):
            opt.step()
        link.close()
        return link.global_step

    steps = run_workers(2, work)
    job = exported(cluster, servers)
    assert [job[str(rank)].unique().tolist() for rank in range(2)] == [[steps[0]], [8]]


def exported(cluster, servers):
    path = cluster.folder / "job.safetensors"
    command(cluster, "export", "--servers", servers, "-o", path).output()
    return load_file(path)


def test_sites_get_the_lowest_free_numbers_and_the_jobs_weights_and_step(cluster, servers):
    first, second, third = (Mlp.make(seed) for seed in range(3))
    opt, link = attached(first)
    train(first, opt, 0, 7)
    link.flush()
    _, other = attached(second)
    assert (link.site, other.site, other.global_step) == (0, 1, 7)
    assert_same(weights(first), weights(second), exported(cluster, servers))
    link.close()
    assert attached(third)[1].site == 0


def test_a_new_job_waits_for_its_sites():
    with pytest.raises(thinwire.Error, match=r"waiting for rank 1 \(never joined\)"):
        attached(Mlp.make(), sites=2, timeout=1, grace=0.1)


def test_a_restarted_server_stops_no_step_and_leaves_no_site_behind(cluster, tmp_path):
    server = cluster.server("--state-dir", tmp_path)
    links, done = {}, threading.Event()

    def work(rank):
        model = nn.ParameterList([torch.zeros(100)])
        opt = optim.SGD(model, lr=1)
        links[rank] = thinwire.attach(opt, model, servers=server.address, sync_steps=1)
        while not done.wait(0.005):
            model[0].grad = torch.randn(100)
            opt.step()
        links[rank].close()

    def all_pass(key, count):
        goals = {rank: link.stats()[key] + count for rank, link in links.items()}
        wait_until(lambda: all(links[r].stats()[key] > goals[r] for r in goals), f"more {key}")

    with concurrent.futures.ThreadPoolExecutor() as pool:
        sites = pool.submit(run_workers, 3, work)
        try:
            wait_until(lambda: len(links) == 3, "the sites")
            all_pass("rounds", 5)
            server.kill()
            all_pass("step", 50)
            cluster.server("--state-dir", tmp_path, listen=server.address)
            all_pass("rounds", 5)
        finally:
            done.set()
        sites.result()
    assert [link.stats()["rejoins"] for link in links.values()] == [0, 0, 0]


def test_a_site_that_joins_is_counted_within_two_rounds():
    """One thread takes both sites' steps, so neither is late for want of a processor."""

    def site():
        model = nn.ParameterList([torch.zeros(100)])
        opt = optim.SGD(model, lr=1)
        model[0].grad = torch.randn(100)
        return opt, thinwire.attach(opt, model, sync_steps=1)

    opt, link = site()
    wait_until(lambda: opt.step() or link.stats()["rounds"] > 5, "five rounds")
    late_opt, late = site()
    before = link.stats()["rounds"]
    wait_until(lambda: late_opt.step() or opt.step() or late.stats()["rounds"], "its first round")
    assert link.stats()["rounds"] - before <= 2


def channels_last(seed):
    return ConvNet.make(seed).to(memory_format=torch.channels_last)


def bfloat16(seed):
    return Mlp.make(seed).bfloat16()


@pytest.mark.parametrize("make", [channels_last, bfloat16, Transformer.make])
def test_buffers_layouts_types_ties_and_frozen_layers(cluster, servers, make):
    def work(rank):
        model = make(rank)
        frozen = list(model.parameters())[-1].requires_grad_(False)
        opt, link = attached(model, every=4)
        before = frozen.detach().clone()
        trained = train(model, opt, rank, 15)
        link.close()
        assert torch.equal(frozen, before)
        assert any(not torch.equal(trained[name], now) for name, now in weights(model).items())
        return weights(model)

    first, second = run_workers(2, work)
    assert_same(first, second)
    job = exported(cluster, servers)
    assert_same({name: job[name].to(value.dtype) for name, value in first.items()}, first)
    assert {value.dtype for value in job.values()} <= {torch.float32, torch.int64}
    assert first.get("layers.1.num_batches_tracked", 15) == 15


def test_edits_in_place_are_sent_and_a_masked_weight_stays_zero():
    mask = torch.rand(32, 32, generator=torch.Generator().manual_seed(0)) < 0.5

    def work(rank):
        model = Mlp.make()
        model.second.weight.data *= mask
        opt = adamw(model.parameters())
        opt.register_step_post_hook(lambda *_: model.second.weight.data.mul_(mask))
        link = thinwire.attach(opt, model, every=4, sync_steps=2)
        train(model, opt, rank, 6)
        model.head.bias.data = model.head.bias.data + 5
        train(model, opt, rank, range(6, 40))
        link.close()
        return weights(model)

    first, _ = run_workers(2, work)
    assert first["second.weight"][~mask].eq(0).all()
    assert first["head.bias"].min() > 3


def test_a_site_that_is_not_finite_is_named_and_reset(caplog):
    def work(rank):
        model = Mlp.make()
        opt, link = attached(model, every=4)
        train(model, opt, rank, 5)
        if rank == 1:
            model.first.weight.data[0, 0] = math.nan
        train(model, opt, rank, range(5, 20))
        assert all(state["exp_avg"].isfinite().all() for state in opt.state.values())
        link.close()
        return weights(model), link.stats()["resets"]

    (first, none), (second, one) = run_workers(2, work)
    assert (none, one) == (0, 1)
    assert_same(first, second)
    assert all(value.isfinite().all() for value in first.values())
    assert "site 1 has weights that are not finite" in caplog.text
    assert "rank 1 abstained" in caplog.text


@pytest.mark.parametrize("same", [True, False])
def test_sites_that_draw_the_same_batches_are_warned(caplog, same):
    def work(rank):
        model = Mlp.make()
        opt, link = attached(model, every=4)
        train(model, opt, 0 if same else rank, 8)
        link.close()

    run_workers(2, work)
    assert ("seem to train on the same batches" in caplog.text) == same


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("compression", [None, thinwire.PowerSGD(rank=4)], ids=str)
def test_a_checkpoint_changes_nothing_and_founds_a_job_that_goes_on_bit_for_bit(compression):
    saved = {}

    def work(rank, job):
        model = Mlp.make(seed=rank)
        opt, link = attached(model, compression=compression, every=8, delay=2, job=job)
        if job == "resumed":
            for owner, state in zip((model, opt, link), saved[rank], strict=True):
                owner.load_state_dict(state)
        else:
            train(model, opt, rank, 13)
        if job == "saving":
            saved[rank] = through_a_file([owner.state_dict() for owner in (model, opt, link)])
        assert link.global_step == 13
        train(model, opt, rank, range(13, 30))
        link.close()
        return weights(model)

    jobs = ["plain", "saving", "resumed"]
    assert_same(*(run_workers(2, lambda rank, job=job: work(rank, job))[1] for job in jobs))


def test_an_old_checkpoint_does_not_pull_a_running_job_back():
    model = Mlp.make()
    opt, link = attached(model, sgd, every=4, compression=None)
    train(model, opt, 0, 5)
    link.flush()
    saved = through_a_file(link.state_dict())
    train(model, opt, 0, range(5, 30))
    link.flush()
    latest = weights(model)
    link.load_state_dict(saved)
    link.close()
    assert_close(weights(model), latest, 1e-6)
    with pytest.raises(thinwire.Error, match="another model"):
        attached(ConvNet.make(), job="other")[1].load_state_dict(saved)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"delay": 2}, "a delay needs a fixed interval"),
        ({"every": 2, "delay": 3}, "longer than the interval"),
        ({"every": 0}, "every is 0"),
        ({"weight": -1}, "weight is -1"),
        ({"sites": 300}, "the limit is 256"),
        ({"compression": thinwire.PowerSGD(batched=True)}, "batched"),
    ],
)
def test_wrong_options_are_named(options, words):
    with pytest.raises(thinwire.Error, match=words):
        attached(Mlp.make(), **options)


def test_a_worker_cannot_join_a_job_of_sites():
    model = Mlp.make()
    attached(model)
    with pytest.raises(thinwire.Error, match="the kind of job: the job has local steps"):
        thinwire.DistributedOptimizer(sgd(model.parameters()), model, resume=True)


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({}, "disagree on the schedule (every and sync_steps)"),
        ({"every": 4, "sync_steps": 3}, "(the outer step and sync_steps)"),
    ],
)
def test_sites_on_different_schedules_are_told(other, words):
    def work(rank):
        model = Mlp.make()
        opt, link = attached(model, **[{"every": 4}, other][rank])
        train(model, opt, rank, 10)
        link.close()

    for error in run_workers(2, work, errors=True):
        assert words in str(error)


def test_a_parameter_that_comes_later_is_refused():
    model = Mlp.make()
    opt, _ = attached(model)
    opt.add_param_group({"params": [nn.Parameter(torch.ones(3))]})
    with pytest.raises(thinwire.Error, match="did not have at attach"):
        train(model, opt, 0, 1)
