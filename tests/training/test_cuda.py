import pytest
import torch
from torch.testing import assert_close

from fedad.training import client as client_module

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device"),
]

VARIANTS = [
    ("precision=bf16", "agg=fedprox"),
    ("precision=fp16", "backbone=multi_input", "backbone.table.dropout=0.3", "schedule=onecycle"),
    ("precision=fp16", "agg=scaffold", "u_shaped=true", "quantize=true"),
    ("precision=fp32", "splitfed=v2"),
    ("precision=bf16", "backbone=densenet169", "agg=fedbn"),
    ("precision=bf16", "backbone=multi_input", "view=volume"),
    ("backbone=mlp",),
]


@pytest.mark.parametrize("variant", VARIANTS, ids=" ".join)
def test_replayed_steps_equal_ordinary_ones(train, monkeypatch, variant):
    settings = ("device=cuda", "batch_size=4", "rounds=3", *variant)
    replayed = train(*settings, rows=7)
    monkeypatch.setattr(client_module, "CudaGraphStep", lambda step, *rest: step)
    ordinary = train(*settings, rows=7)
    assert_close(replayed.weights, ordinary.weights, rtol=0, atol=0)
    assert replayed.history[-1]["bytes_sent"] == ordinary.history[-1]["bytes_sent"]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_local_epoch_never_waits_for_the_gpu(make_loop, precision):
    loop = make_loop("device=cuda", f"precision={precision}", "agg=fedprox", "batch_size=4")
    loop.advance(loop.advance(loop.start()))
    client = loop.backend.site.client
    rows = next(iter(loop.backend.site.clients.values())).train
    torch.cuda.set_sync_debug_mode("error")
    try:
        for batch in client.loader.training_batches(rows, loop.recipe.batches, seed=0):
            client.run_step(batch)
            client.step(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert client.summed_loss.isfinite()
