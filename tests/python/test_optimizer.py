"""DistributedOptimizer in the loops that people write, against one plain torch optimizer."""

import copy
import io
import logging
import math

import pytest
import torch
from nets import (
    ConvNet,
    Mlp,
    Transformer,
    adamw,
    assert_close,
    assert_same,
    sgd,
    train,
    weights,
    wrap,
)
from safetensors.torch import load_file
from torch import nn

import thinwire
from harness import run_workers

pytestmark = pytest.mark.usefixtures("servers")


def assert_equals_torch(script, net=Mlp):
    """Runs script(model, make_optimizer, ranks) on two workers, and alone on both their batches."""

    def work(rank):
        model = net.make(seed=rank)
        script(
            model, lambda opt: thinwire.DistributedOptimizer(opt, model, compression=None), [rank]
        )
        return weights(model)

    alone = net.make()
    script(alone, lambda opt: opt, [0, 1])
    first, second = run_workers(2, work)
    assert_same(first, second)
    assert_close(first, weights(alone))


@pytest.mark.parametrize("made_before_wrapping", [False, True])
@pytest.mark.filterwarnings("error")
def test_scheduler_drives_the_rate_and_beta(made_before_wrapping):
    def script(model, distribute, ranks):
        inner = adamw(model.parameters())
        opt = distribute(inner)
        target = inner if made_before_wrapping else opt
        scheduler = torch.optim.lr_scheduler.OneCycleLR(target, 0.02, total_steps=10)
        for step in range(8):
            train(model, opt, ranks, [step])
            scheduler.step()
            opt.load_state_dict(opt.state_dict())

    assert_equals_torch(script)


def test_groups_can_be_added_and_layers_unfrozen():
    def script(model, distribute, ranks):
        model.first.requires_grad_(False)
        groups = [{"params": model.first.parameters()}, {"params": [model.gain], "lr": 0.03}]
        opt = distribute(adamw(groups))
        train(model, opt, ranks, 2)
        model.first.requires_grad_(True)
        model.zero_grad()
        opt.add_param_group({"params": model.head.parameters(), "weight_decay": 0.5})
        train(model, opt, ranks, range(2, 4))
        model.offset = nn.Parameter(torch.ones(3))
        model.register_forward_hook(lambda _, __, loss: loss + model.offset.square().sum())
        opt.add_param_group({"params": model.offset, "lr": torch.tensor(0.1)})
        train(model, opt, ranks, range(4, 6))

    assert_equals_torch(script)


def test_closure_accumulation_and_unused_branches():
    def script(model, distribute, ranks):
        opt = distribute(adamw(model.parameters()))
        for step in range(6):

            def closure(step=step):
                opt.zero_grad()
                for rank in ranks:
                    for part in range(4):
                        loss = model(*Mlp.batch(rank, 4 * step + part), skip_second=rank < step % 3)
                        (loss / len(ranks)).backward()
                return step

            with torch.no_grad():
                assert opt.step(closure) == step
            for parameter in model.parameters():
                parameter.grad = torch.full_like(parameter, math.nan)
        assert getattr(opt, "global_step", 6) == 6

    assert_equals_torch(script)


def test_tied_weights_are_sent_and_stepped_once():
    def script(model, distribute, ranks):
        opt = distribute(sgd(model.parameters()))
        model.load_state_dict(train(model, opt, ranks, 3))
        assert model.head.weight is model.embedding.weight
        if hasattr(opt, "stats"):
            size = sum(4 * parameter.numel() for parameter in model.parameters())
            assert opt.stats()["uncompressed_bytes"] == 3 * size

    assert_equals_torch(script, Transformer)


def test_parameters_may_move():
    def script(model, distribute, ranks):
        opt = distribute(adamw(model.parameters()))
        train(model, opt, ranks, 2)
        model.first.weight.data = model.first.weight.data.clone()
        model.second.weight.data = model.second.weight.data.T.contiguous().T
        train(model, opt, ranks, range(2, 4))
        flat = nn.utils.parameters_to_vector(p.contiguous() for p in model.parameters())
        nn.utils.vector_to_parameters(flat.detach(), model.parameters())
        train(model, opt, ranks, range(4, 6))

    assert_equals_torch(script)


def test_compiled_model_and_step():
    model, alone = Mlp.make(), Mlp.make()
    compiled = torch.compile(model, backend="eager")
    opt = wrap(compiled, compression=None)
    opt.step = torch.compile(opt.step, backend="eager")
    train(compiled, opt, 0, 3)
    assert_close(weights(model), train(alone, adamw(alone.parameters()), 0, 3))


@pytest.mark.parametrize("per_node", [1, 2])
def test_replicas_start_from_rank_0_and_stay_equal(per_node):
    def work(rank):
        model = ConvNet.make(seed=rank)
        opt = wrap(model)
        return [weights(model)] + [train(model, opt, rank, [step]) for step in range(4)]

    first, second = run_workers(2, work, per_node=per_node)
    assert_same(first, second)
    assert_same(first[0], weights(ConvNet.make()))
    # The buffers are rank 0's.
    alone = ConvNet.make()
    alone(*ConvNet.batch(0, 0))
    assert_same(first[1]["layers.1.running_var"], alone.layers[1].running_var)
    assert first[4]["layers.1.num_batches_tracked"] == 4


def test_buffers_may_be_reassigned_expanded_or_private():
    def work(rank):
        model = Mlp.make()
        model.register_buffer("total", torch.zeros(2, 3).T)
        model.register_buffer("constant", torch.ones(3).expand(2, 3))
        model.register_buffer("private", torch.tensor(rank), persistent=False)
        opt = wrap(model)
        for step in range(3):
            model.total = model.total + rank + 1
            train(model, opt, rank, [step])
        return model.total.unique().tolist(), model.private.item()

    assert run_workers(2, work) == [([3], 0), ([3], 1)]


def test_channels_last_may_differ_between_workers():
    def run(job, layouts):
        def work(rank):
            model = ConvNet.make().to(memory_format=layouts[rank])
            trained = train(model, wrap(model, sgd, None, job=job), rank, 5)
            assert model.layers[0].weight.is_contiguous(memory_format=layouts[rank])
            return trained

        first, second = run_workers(2, work)
        assert_same(first, second)
        return first

    plain, last = torch.contiguous_format, torch.channels_last
    assert_close(run("mixed", [last, plain]), run("plain", [plain, plain]))


@pytest.mark.parametrize("unscale_first", [False, True])
def test_overflow_on_one_worker_costs_only_its_share(unscale_first, caplog):
    def work(rank):
        model = Mlp.make()
        opt = wrap(model, sgd, None)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0 ** (10 + rank))
        for step in range(5):
            opt.zero_grad()
            loss = model(*Mlp.batch(rank, step))
            scaler.scale(loss * (math.inf if (rank, step) == (1, 2) else 1)).backward()
            if unscale_first:
                scaler.unscale_(opt)
                nn.utils.clip_grad_value_(model.parameters(), 100)
            scaler.step(opt)
            scaler.update()
        return weights(model), scaler.get_scale()

    with caplog.at_level(logging.WARNING, "thinwire"):
        results = run_workers(3, work)
    alone = Mlp.make()
    opt = sgd(alone.parameters())
    for step in range(5):
        train(alone, opt, [0, 2] if step == 2 else [0, 1, 2], [step])
    assert_close(results[1][0], weights(alone))
    assert [scale for _, scale in results] == [1024, 1024, 4096]
    assert "rank 1 abstained from step 2" in caplog.text


def test_overflow_under_autocast_leaves_the_compressor_clean():
    model = Mlp.make()
    opt, scaler, skipped = wrap(model), torch.amp.GradScaler("cpu", init_scale=256), []
    for step in range(20):
        opt.zero_grad()
        before = model.gain.item()
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(*Mlp.batch(0, step))
        scaler.scale(loss * (math.inf if step == 5 else 1)).backward()
        scaler.step(opt)
        scaler.update()
        skipped += [step] * (model.gain.item() == before)
    assert (skipped, scaler.get_scale()) == ([5], 128)


def test_large_fp16_gradients_stay_finite():
    def work(rank):
        model = nn.Linear(32, 32, bias=False, dtype=torch.float16)
        nn.init.zeros_(model.weight)
        opt = wrap(model, lambda parameters: torch.optim.SGD(parameters, 1e-4))
        model.weight.grad = torch.full_like(model.weight, 6e4)
        opt.step()
        return model.weight.detach().float()

    for weight in run_workers(4, work):
        assert_close(weight, torch.full((32, 32), -6.0), 0.1)


def test_bf16_model_accumulates_steps_too_small_for_it():
    model = nn.Linear(4, 4, bias=False, dtype=torch.bfloat16)
    nn.init.ones_(model.weight)
    opt = wrap(model, lambda parameters: torch.optim.SGD(parameters, 2**-11))
    model.weight.grad = torch.ones_like(model.weight)
    for _ in range(32):
        opt.step()
    assert model.weight.unique().tolist() == [1 - 2**-6]


@pytest.mark.parametrize("rank", [1, 2])
def test_compression_recovers_from_zero_gradients(rank):
    model = Mlp.make()
    opt = wrap(model, sgd, thinwire.PowerSGD(rank=rank))
    (0 * model(*Mlp.batch(0, 0))).backward()
    opt.step()
    assert_same(weights(model), weights(Mlp.make()))
    train(model, opt, 0, 60)
    assert model(*Mlp.batch(0, 100)) < 0.6 * math.log(4)


def test_autograd_notices_that_a_step_changed_the_weights():
    model = Mlp.make()
    opt = wrap(model)
    loss = model(*Mlp.batch(0, 0))
    train(model, opt, 0, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_exclude_takes_names_patterns_parameters_and_modules():
    exact = Mlp.make()
    train(exact, sgd(exact.parameters()), 0, 1)
    choices = [
        lambda _: "second.weight",
        lambda _: ["second"],
        lambda _: ["sec*"],
        lambda model: model.second,
        lambda model: model.second.weight,
        lambda model: model.second.parameters(),
    ]
    for job, choose in enumerate(choices):
        model = Mlp.make()
        compression = thinwire.PowerSGD(rank=1, exclude=choose(model))
        train(model, wrap(model, sgd, compression, job=str(job)), 0, 1)
        assert_close(model.second.weight, exact.second.weight, 1e-7)
        assert not torch.allclose(model.first.weight, exact.first.weight, atol=1e-4)


def test_export_has_the_plain_models_keys(cluster, servers, tmp_path):
    model = ConvNet.make()
    model.register_buffer("private", torch.ones(2), persistent=False)
    model.layers[0].requires_grad_(False)
    model.layers = torch.compile(model.layers, backend="eager")
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    opt = thinwire.DistributedOptimizer(sgd(trainable), torch.compile(model, backend="eager"))
    model.layers = model.layers._orig_mod
    train(model, opt, 0, 2)

    cluster.start("thinwire", "export", "--servers", servers, "-o", tmp_path / "model").output()
    loaded = ConvNet.make(seed=1)
    loaded.load_state_dict(load_file(tmp_path / "model"))
    assert_same(weights(loaded), weights(model))


@pytest.mark.parametrize("untied_later", [False, True])
def test_export_has_a_tied_weight_under_each_name(cluster, servers, tmp_path, untied_later):
    model = Transformer.make()
    opt = wrap(model)
    train(model, opt, 0, 2)
    if untied_later:
        model.head.weight = nn.Parameter(2 * model.head.weight.detach())
        opt.add_param_group({"params": model.head.weight})

    cluster.start("thinwire", "export", "--servers", servers, "-o", tmp_path / "model").output()
    exported = load_file(tmp_path / "model")
    Transformer.make(seed=1).load_state_dict(exported)
    assert_same({name: exported[name] for name in weights(model)}, weights(model))


def test_copies_of_the_model_have_no_tie_to_the_job():
    model = Mlp.make()
    opt = wrap(model)
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    for other in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        other.load_state_dict(Mlp.make(seed=1).state_dict())
    assert b"thinwire._" not in file.getvalue()
    assert not opt._tensors.needs_upload


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_model_on_a_side_stream():
    def run(make_optimizer):
        model = ConvNet.make().to("cuda", memory_format=torch.channels_last)
        opt = make_optimizer(model)
        for step in range(5):
            opt.zero_grad()
            model(*(tensor.cuda() for tensor in ConvNet.batch(0, step))).backward()
            opt.step()
        return weights(model)

    with torch.cuda.stream(torch.cuda.Stream()):
        got = run(lambda model: wrap(model, sgd, None))
        assert_close(got, run(lambda model: sgd(model.parameters())), 1e-3)


def test_pytorchs_gpu_cache_is_emptied_only_before_steps_that_allocate(monkeypatch):
    def work(_rank):
        model = nn.Linear(64, 64)
        inner = torch.optim.AdamW([model.weight])
        opt = thinwire.DistributedOptimizer(
            inner, model, compression=thinwire.PowerSGD(rank=2, start_step=2)
        )
        emptied = []
        monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(opt.global_step))
        for step in range(6):
            if step == 4:
                opt.add_param_group({"params": [model.bias]})
            model(torch.ones(64)).sum().backward()
            opt.step()
        return emptied

    assert run_workers(1, work) == [[0, 2, 4]]
