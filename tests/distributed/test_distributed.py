"""DTensors, DDP and FSDP, in two and in three processes against one."""

import on_each_rank
import pytest
import strategies
import torch
from helpers import Layer
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from ranks import Ranks

WAYS = ["DDP", "FSDP", "plain parameters", "replicated"]
OURS = {
    "depthwise": Layer((17, 20), 5, padding=2, border="reflect", bias=True, layout="last"),
    "winograd": Layer((19, 9), padding=1, groups=1, inputs=16, outputs=16, layout="last"),
}
OURS_ON_A_GPU = OURS | {"implicit_gemm": Layer((11, 6, 7), 3, 2, 1, inputs=3, border="circular")}


@pytest.fixture(scope="module", params=[2, 3])
def ranks(request, tmp_path_factory):
    ranks = Ranks(request.param, tmp_path_factory.mktemp("ranks"))
    yield ranks
    ranks.close()


@pytest.fixture(scope="module", params=["nccl", "cuda:gloo"])
def gpu_ranks(request, tmp_path_factory):
    """NCCL wants a card for each rank. With gloo, two can share one."""
    count = min(torch.cuda.device_count(), 3) if request.param == "nccl" else 2
    ranks = Ranks(count, tmp_path_factory.mktemp("ranks"), request.param)
    yield ranks
    ranks.close()


@pytest.mark.parametrize("border", [*strategies.BORDERS, "transposed"])
@settings(max_examples=25, phases=[Phase.generate])
@given(data=st.data(), dims=st.integers(1, 3))
def test_random_layers(ranks, border, data, dims):
    is_transposed = border == "transposed"
    mode = "zeros" if is_transposed else border
    layer = data.draw(strategies.layers(dims, [torch.float64], mode, (1, 2), (1, 3), (1, 2)))
    axis = data.draw(st.sampled_from([*range(2, dims + 2)] * 4 + [0, 1, None]))
    ranks.run(on_each_rank.check_layer, layer, [axis], is_transposed)


@pytest.mark.parametrize("algorithm", OURS)
def test_our_kernels(ranks, algorithm):
    ranks.run(on_each_rank.check_layer, OURS[algorithm], [2], False, algorithm)


@pytest.mark.gpu
@pytest.mark.parametrize("algorithm", OURS_ON_A_GPU)
def test_our_kernels_on_a_gpu(gpu_ranks, algorithm):
    gpu_ranks.run(on_each_rank.check_layer, OURS_ON_A_GPU[algorithm], [2], False, algorithm)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_halos_that_span_shards_and_ranks_with_no_share(ranks, is_transposed):
    layer = Layer((4, 2), (9, 2), (3, 1), ((4, 4), (0, 0)), batch=1, dtype=torch.float64)
    for axis in (0, 2, 3):
        ranks.run(on_each_rank.check_layer, layer, [axis], is_transposed)


def test_sharded_weights_and_residuals(ranks):
    ranks.run(on_each_rank.check_sharded_operands)


def test_only_halos_travel(ranks):
    ranks.run(on_each_rank.check_only_halos_travel)


def test_what_cannot_be_right_is_refused(ranks):
    ranks.run(on_each_rank.check_refusals)


@pytest.mark.parametrize("compiler", [None, pytest.param("aot_eager", marks=pytest.mark.slow)])
def test_convolutions_that_stay_torchs_are_refused(ranks, compiler):
    ranks.run(on_each_rank.check_what_convert_leaves, compiler)


def test_what_torch_shards_correctly_still_runs(ranks):
    ranks.run(on_each_rank.check_torchs_own_cuts)


@pytest.mark.parametrize("way", WAYS)
def test_converted_models_train(ranks, way):
    ranks.run(on_each_rank.check_training, way)


@pytest.mark.gpu
@pytest.mark.parametrize("way", WAYS)
def test_converted_models_train_on_a_gpu(gpu_ranks, way):
    gpu_ranks.run(on_each_rank.check_training, way)


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS[:2])
def test_compiled_models_train(ranks, way):
    ranks.run(on_each_rank.check_compiled_training, way)


@pytest.mark.gpu
@pytest.mark.parametrize("way", [*WAYS[:2], "SyncBatchNorm"])
def test_compiled_models_train_on_a_gpu(gpu_ranks, way):
    gpu_ranks.run(on_each_rank.check_compiled_training, way)


def test_norms_of_sharded_inputs(ranks):
    ranks.run(on_each_rank.check_sharded_norms)


@pytest.mark.slow
def test_a_compiled_model_takes_a_sharded_input(ranks):
    ranks.run(on_each_rank.check_compiled_sharded_input)


def test_a_mesh_of_two_axes(tmp_path):
    ranks = Ranks(4, tmp_path)
    layer = Layer((9, 7, 5), 3, (2, 1, 1), 2, batch=3, bias=True, dtype=torch.float64)
    for axes in ([2, 3], [4, 2], [0, 3], [0, 0], [None, 2]):
        for layer.border in ("circular", "zeros"):
            is_transposed = layer.border == "zeros"
            ranks.run(on_each_rank.check_layer, layer, axes, is_transposed, "auto", (2, 2))
    ranks.close()
