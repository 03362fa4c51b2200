"""What the ranks run. Each compares with one process's result, which it computes itself."""

import contextlib
import copy
import functools
import itertools
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import device
from rewriting import fusing_everything
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import faltung
from faltung import ArgumentError
from faltung.conv.fused import Layer


@functools.cache
def mesh_of(*shape):
    return init_device_mesh(device(), shape or (dist.get_world_size(),))


def cut(tensor, *axes, mesh=None):
    placements = [Replicate() if axis is None else Shard(axis) for axis in axes]
    return distribute_tensor(tensor.detach(), mesh or mesh_of(), placements, src_data_rank=None)


def cut_like(tensor, other):
    if not isinstance(other, DTensor):
        return tensor
    mesh, placements = other.device_mesh, other.placements
    return distribute_tensor(tensor.detach(), mesh, placements, src_data_rank=None)


def assert_shares_close(ours, wholes, **tolerance):
    """Each rank looks at its own share, since gloo cannot gather a DTensor on a GPU."""
    assert [tensor.shape for tensor in ours] == [tensor.shape for tensor in wholes]
    sides = (ours, map(cut_like, wholes, ours))
    shares = [[t.to_local() if isinstance(t, DTensor) else t for t in side] for side in sides]
    assert_close(*shares, **tolerance)


def compare(function, tensors, sharded, **tolerance):
    """The result, and the gradient of every tensor."""
    outcomes, gradient = [], None
    for given in (tensors, sharded):
        leaves = [tensor.requires_grad_() for tensor in given if tensor is not None]
        result = function(*given)
        gradient = torch.randn_like(result) if gradient is None else cut_like(gradient, result)
        outcomes.append([result, *torch.autograd.grad(result, leaves, gradient)])
    assert_shares_close(outcomes[1], outcomes[0], **tolerance)


def check_layer(layer, axes, is_transposed=False, algorithm="auto", mesh_shape=()):
    torch.manual_seed(0)
    geometry, options, mesh = layer.geometry, layer.options, mesh_of(*mesh_shape)
    input, weight, bias, residual = layer.tensors(device())
    if is_transposed:
        del options["padding_mode"]
        options["output_padding"] = geometry.unread
        input = layer.random(geometry.output_shape, device(), layer.layout)
        bias, residual = layer.random(geometry.input_shape[1], device()), None
    name = ("conv_transpose{}d" if is_transposed else "conv{}d").format(geometry.dims)
    options |= {"activation": layer.activation, "algorithm": algorithm}

    def convolve(input, weight, bias, residual):
        function = getattr(faltung.distributed, name)
        result = function(input, weight, bias, residual=residual, **options)
        if isinstance(input, DTensor) and 1 not in axes:
            assert result.placements == input.placements
        return result

    others = (weight, bias, residual)
    tolerance = {"atol": 1e-4, "rtol": 1e-4} if layer.dtype == torch.float32 else {}
    compare(convolve, (input, *others), (cut(input, *axes, mesh=mesh), *others), **tolerance)


def check_sharded_operands():
    torch.manual_seed(0)
    shapes = [(2, 4, 7, 8), (5, 4, 3, 3), (5,), (2, 5, 7, 8)]
    tensors = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    for axes in [(2, None, None, 2), (3, 0, 0, 2), (0, 1, None, None)]:
        compare(
            lambda x, w, b, r: faltung.conv2d(x, w, b, padding=1, residual=r, activation="gelu"),
            tensors,
            list(map(cut, tensors, axes)),
        )
    unbatched = (tensors[0].detach()[0], tensors[1])
    compare(faltung.conv2d, unbatched, (cut(unbatched[0], 1), unbatched[1]))


def check_only_halos_travel():
    sizes, all_to_all = [], dist.all_to_all_single
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            dist, "all_to_all_single", lambda *a: (sizes.append(a[0].shape), all_to_all(*a))
        )
        input = cut(torch.randn(1, 8, 60, 9).to(memory_format=torch.channels_last), 2)
        result = faltung.conv2d(input, torch.randn(8, 8, 5, 5), padding=2, padding_mode="circular")
    assert sizes == [(4, 1, 8, 9)]
    assert result.to_local().is_contiguous(memory_format=torch.channels_last)


def check_refusals():
    x, w = torch.randn(2, 4, 12, 12), torch.randn(4, 4, 3, 3, requires_grad=True)
    sharded, mesh = cut(x, 2), mesh_of()
    misshapen = DTensor.from_local(x[:, :, :1], mesh, [Shard(2)], shape=x.shape, stride=x.stride())
    twice = cut(x, 2, 2, mesh=mesh_of(1, dist.get_world_size()))
    calls = {
        "only conv1d": lambda: faltung.conv2d_weight(sharded, w.shape, sharded, padding=1),
        "can take a DTensor": lambda: faltung.local_conv2d(sharded, torch.ones(10, 10, 4, 4, 3, 3)),
        "input must be a DTensor": lambda: faltung.conv2d(x, cut(w, None)),
        "on input's mesh": lambda: faltung.conv2d(sharded, twice),
        "as distribute_tensor cuts": lambda: faltung.conv2d(misshapen, w),
        "once along each": lambda: faltung.conv2d(twice, w),
        "must have 4 channels": lambda: faltung.conv2d(cut(x[:, :3], 2), w),
        "create_graph": lambda: torch.autograd.grad(
            faltung.conv2d(sharded, w).sum(), w, create_graph=True
        ),
        "under torch.func": lambda: torch.func.vjp(faltung.conv2d, sharded, cut(w, None)),
        "forward-mode": lambda: torch.compile(torch.func.vjp, backend="aot_eager")(
            faltung.conv2d, sharded, cut(w, None)
        ),
        "torch.autograd would do": lambda: torch.vmap(faltung.conv2d, (0, None))(sharded, w),
        "input must not be a DTensor": lambda: faltung.ndimage.gaussian_filter(sharded, 1),
        "full_tensor": lambda: torch.func.vjp(faltung.ndimage.laplace, sharded),
        "x must not be a DTensor": lambda: faltung.binary.pack(sharded),
        "input must be a dense": lambda: faltung.binary.conv2d(sharded, faltung.binary.pack(w)),
        "of no subclass": lambda: faltung.freeze(nn.Conv2d(4, 4, 3), x)(sharded),
    }
    for message, call in calls.items():
        with pytest.raises(ArgumentError, match=message):
            call()


WRONG_IN_TORCH = "torch's own convolution would be wrong"


class Inheriting(nn.Conv2d):
    pass


class Blur(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(4, 1, 3, 1))

    def forward(self, input):
        return F.conv2d(input, self.weight, padding=(1, 0), groups=4)


class Block(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), layer)

    def forward(self, *, maps):
        return self.layers(maps["images"]).relu()


def check_what_convert_leaves(backend):
    torch.manual_seed(0)
    x = torch.randn(6, 4, 12, 12)
    refusal = RuntimeError if backend else ArgumentError  # The compiler wraps ours in its own.

    def both(layer):
        model = pickle.loads(pickle.dumps(faltung.convert(Block(layer))))
        sharded = distribute_module(copy.deepcopy(model), mesh_of())
        if backend:
            model.compile(backend=backend, fullgraph=True)
            sharded.compile(backend=backend)
        return model, sharded

    alone, model = both(Blur())
    with pytest.raises(refusal, match=WRONG_IN_TORCH):
        model(maps={"images": cut(x, 2)})
    for axis in (0, 3, None):
        assert_shares_close([model(maps={"images": cut(x, axis)})], [alone(maps={"images": x})])
    for entry in (model.layers, model.layers.forward, model.layers[1].forward):
        with pytest.raises(ArgumentError, match=WRONG_IN_TORCH):
            entry(cut(x, 2))
    model = faltung.convert(Blur())
    distribute_module(model, mesh_of(), input_fn=lambda _, inputs, mesh: cut(inputs[0], 2))
    with pytest.raises(ArgumentError, match=WRONG_IN_TORCH):
        model(x)

    alone, model = both(Inheriting(4, 4, (3, 1), padding=(1, 0)))
    assert_shares_close([model(maps={"images": cut(x, 2)})], [alone(maps={"images": x})])


def check_torchs_own_cuts():
    """Whatever the check passes is right, and it passes patches."""
    torch.manual_seed(0)
    faltung.convert(nn.Identity())
    passed = set()
    for case in itertools.product((1, 2, 3), (11, 12), (1, 2, 3), (1, 2), (0, 1)):
        dims, size, taps, stride, padding = case
        shapes = [(2, 2, *[size] * dims), (2, 2, *[taps] * dims), (2,)]
        x, w, b = (torch.randn(shape, dtype=torch.float64).requires_grad_() for shape in shapes)
        convolve = functools.partial(getattr(F, f"conv{dims}d"), stride=stride, padding=padding)
        sharded = [t.requires_grad_() for t in (cut(x, dims + 1), cut(w, None), cut(b, None))]
        with contextlib.suppress(ArgumentError):
            ours, whole = convolve(*sharded), convolve(x, w, b)
            gradients = torch.autograd.grad(ours, sharded, ours.detach())
            wholes = [whole, *torch.autograd.grad(whole, (x, w, b), whole)]
            assert_close([t.full_tensor() for t in (ours, *gradients)], wholes)
            passed.add(case)
    assert passed >= {(1, 12, 2, 2, 0), (2, 12, 2, 2, 0), (3, 12, 1, 1, 0)}


def check_training(way):
    """Three steps of a converted model, against torch's own layers in one process."""
    torch.manual_seed(0)
    alone = nn.Sequential(
        nn.Conv2d(3, 16, 3, stride=2, padding=1, padding_mode="reflect"),
        nn.ReLU(),
        nn.Conv2d(16, 16, 7, padding=3, groups=16),
        nn.ConvTranspose2d(16, 3, 4, stride=2, padding=1),
    ).to(device())
    model = converted = faltung.convert(copy.deepcopy(alone))
    images = torch.randn(6, 3, 22, 20).to(device())
    share = images.chunk(dist.get_world_size())[dist.get_rank()]
    if way == "DDP":
        model = DistributedDataParallel(model)
    elif way == "FSDP":
        for module in (model[2], model):
            fully_shard(module, mesh=mesh_of())
    else:
        share = cut(images, 2)
        if way == "replicated":
            distribute_module(model, mesh_of())
    train(alone, images)
    train(model, share)
    assert_shares_close(list(converted.parameters()), list(alone.parameters()))


def train(model, input, rate=0.5):
    optimizer = torch.optim.SGD(model.parameters(), lr=rate, momentum=0.9)
    for _ in range(3):
        optimizer.zero_grad()
        ((model(input) - input).square().sum() / input.numel()).backward()
        optimizer.step()


class WithNorms(nn.Module):
    """Dynamo would skip a `forward` of torch's own within DDP, and one that breaks in a loop."""

    def __init__(self, last):
        super().__init__()
        convs = [nn.Conv2d(4, 4, 3, padding=1) for _ in range(3)]
        self.first = nn.Sequential(convs[0], nn.GroupNorm(2, 4), nn.SiLU(), convs[1])
        self.second = nn.Sequential(last, nn.SiLU(), convs[2])
        self.to(device())

    def forward(self, x):
        return self.second(self.first(x))


def check_compiled_training(way):
    """Under DDP, small buckets make Dynamo cut the graph, and hand the backend each piece."""
    torch.manual_seed(0)
    torch.compiler.reset()
    is_synchronized = way == "SyncBatchNorm"
    last = nn.BatchNorm2d(4) if is_synchronized else nn.InstanceNorm2d(4, affine=True)
    alone, images = WithNorms(last), torch.randn(6, 4, 10, 12).to(device())
    model = ours = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(alone))
    if way == "FSDP":
        fully_shard(model, mesh=mesh_of())
    else:
        model = DistributedDataParallel(model, bucket_cap_mb=1e-3)
    train(alone, images, rate=0.1)
    with (
        fusing_everything(),
        torch.compiler.config.patch(cache_key_tag="fusing everything"),
        mock.patch.object(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 512),
        mock.patch.object(Layer, "run", autospec=True, side_effect=Layer.run) as fused,
    ):
        train(faltung.compile(model), images.chunk(dist.get_world_size())[dist.get_rank()], 0.1)
    assert any(call.args[0].epilogue.statistics for call in fused.call_args_list)
    assert_shares_close(*([*each.state_dict().values()] for each in (ours, alone)))


def check_sharded_norms():
    """A norm's statistics are those of the whole tensor, by every route."""
    torch.manual_seed(0)
    x = torch.randn(6, 4, 12, 6) + torch.arange(12.0)[:, None] + torch.arange(6.0).view(6, 1, 1, 1)
    for axis in (0, 2):
        for name, arguments in {"group_norm": (2,), "batch_norm": (None,) * 4 + (True,)}.items():
            ours = getattr(faltung, name)(cut(x, axis), *arguments, activation="relu")
            assert_close(ours.full_tensor(), getattr(F, name)(x, *arguments).relu())


def check_compiled_sharded_input():
    torch.manual_seed(0)
    torch.compiler.reset()
    alone, x = WithNorms(nn.Identity()), torch.randn(6, 4, 12, 6)
    model = distribute_module(faltung.convert(copy.deepcopy(alone)), mesh_of())
    with torch.no_grad():
        for axis in (0, 2):
            assert_close(faltung.compile(model)(cut(x, axis)).full_tensor(), alone(x))
