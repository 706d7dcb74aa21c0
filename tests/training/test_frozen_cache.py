import pytest
import torch

from fedad.models.trunks import Trunk
from fedad.training import frozen_cache, site

FIXED = ("augment.enabled=false", "optimizer=sgd", "clip=null", "rounds=1")
TRAFFIC = ("bytes_cut_up", "bytes_cut_down", "bytes_model")
VIEWS = ("backbone.mirror=true", "backbone.both_polarities=true", "backbone.pool=[stem,stage4]")


def uncached(monkeypatch):
    class Plain(site.Inputs):
        def __init__(self, dataset, *rest):
            super().__init__(dataset, *rest)
            images = {"pictures": dataset.pixels.array, "kind": "image", "unpack": None}
            self.arrays = frozen_cache.replace(self.arrays, **images, uncounted_bytes=0)

    monkeypatch.setattr(site, "Inputs", Plain)


@pytest.mark.parametrize(
    "settings",
    [
        ("backbone.freeze=stage3", "split=none", *VIEWS),
        ("backbone.freeze=stage2", "split=stage3", "preprocess.slices=2"),
        ("backbone.freeze=stage3", "split=stage1", "backbone=multi_input", *VIEWS),
        ("backbone.freeze=stage3", "split=stage1", "quantize=true"),
        ("backbone.freeze=stage4", "split=stage2", "u_shaped=true"),
        ("backbone.freeze=stage4", "split=stage4", "backbone.grid=2"),
        ("backbone.freeze=stage2", "split=stage1", "backbone=test_vit"),
    ],
)
def test_cached_stages_change_neither_the_model_nor_the_traffic(train, monkeypatch, settings):
    cached = train(*FIXED, *settings, rows=4)
    uncached(monkeypatch)
    plain = train(*FIXED, *settings, rows=4)
    torch.testing.assert_close(cached.weights, plain.weights, atol=2e-3, rtol=2e-3)
    one, other = cached.history[0], plain.history[0]
    assert one["train_loss"] == pytest.approx(other["train_loss"], rel=1e-4)
    assert [one[name] for name in TRAFFIC] == [other[name] for name in TRAFFIC]


@pytest.mark.parametrize(
    ("split", "plays_server", "rerun"),
    [("none", True, set()), ("stage1", True, set()), ("stage1", False, {"stage2", "stage3"})],
)
def test_frozen_stages_do_not_run_in_training(make_loop, monkeypatch, split, plays_server, rerun):
    if not plays_server:
        monkeypatch.setattr(site, "ServerHalf", type(None))
    loop = make_loop(*FIXED, "backbone.freeze=stage3", f"split={split}", rows=4)
    ran, forward = set(), Trunk.forward
    monkeypatch.setattr(
        Trunk, "forward", lambda t, x, parts: ran.update(parts) or forward(t, x, parts)
    )
    loop.advance(loop.start())
    assert ran == {"stage4", "pool", *rerun}


def test_activations_that_do_not_fit_are_not_stored(make_loop, monkeypatch, capsys):
    monkeypatch.setattr(frozen_cache, "_MOST_BYTES", 1000)
    loop = make_loop(*FIXED, "backbone.freeze=stage2")
    assert loop.backend.site.inputs.arrays.kind == "image"
    assert "run at every step" in "".join(capsys.readouterr())


def test_other_weights_do_not_read_each_others_activations(make_loop):
    one, other = (
        make_loop(*FIXED, "backbone.freeze=stage1", f"seed={seed}").backend.site.inputs.arrays
        for seed in (0, 1)
    )
    assert not (one.pictures == other.pictures).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_packing_keeps_values_types_and_memory_layout(dtype):
    maps = torch.randn(2 * 3, 4, 5, 6).to(dtype, memory_format=torch.channels_last)
    signals = {"maps": maps, "tokens": torch.randn(2 * 3, 7, 4)}
    layout = frozen_cache.RowLayout({name: t[::3].clone() for name, t in signals.items()})
    rows = layout.pack(signals)
    torch.testing.assert_close(layout.unpack(rows), signals, atol=0, rtol=0, check_stride=True)
    assert torch.equal(layout.unpack(rows[1:2])["maps"], maps[1::3])
