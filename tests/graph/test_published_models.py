"""Small models of other packages, with random weights."""

import pytest
import torch
from networks import assert_same, counting, fused_calls

import faltung
from faltung.graph import capture

pytestmark = pytest.mark.slow


def reloaded(frozen, folder):
    frozen.save(folder / "model.safetensors")
    return faltung.Frozen.load(folder / "model.safetensors")


def small_unet(diffusers):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    sizes = {"block_out_channels": [8], "layers_per_block": 1, "norm_num_groups": 4}
    return diffusers.UNet2DConditionModel(8, cross_attention_dim=8, **blocks, **sizes).eval()


def test_a_frozen_and_a_loaded_decoder_in_their_pipeline(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    vae = diffusers.AutoencoderKL(block_out_channels=[8], norm_num_groups=4, sample_size=8).eval()
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    parts = (vae, None, None, small_unet(diffusers), scheduler, None, None)
    pipe = diffusers.StableDiffusionPipeline(*parts, requires_safety_checker=False)
    options = {"prompt_embeds": torch.randn(1, 3, 8), "guidance_scale": 1, "output_type": "pt"}

    def image():
        generator = torch.Generator().manual_seed(0)
        return pipe(num_inference_steps=2, generator=generator, **options).images

    expected, z = image(), torch.randn(1, 4, 12, 12)
    pipe.vae = frozen = faltung.freeze(pipe.vae.decode, z)
    pipe.to("cpu", torch.float32)
    assert fused_calls(image) > 5
    torch.testing.assert_close(image(), expected)
    assert type(frozen.decode(z)) is type(vae.decode(z))
    pipe.vae = reloaded(frozen, tmp_path)
    torch.testing.assert_close(image(), expected)
    frozen.enable_tiling(), vae.enable_tiling()
    assert_same(frozen.decode, vae.decode, z)


@pytest.mark.parametrize("timesteps", [range(900, 0, -150), [9.5, 8.5, 7.25, 6.5, 5.75, 0.5]])
def test_a_unets_timestep(timesteps):
    unet = small_unet(pytest.importorskip("diffusers"))
    x, context = torch.randn(2, 4, 8, 8), torch.randn(2, 3, 8)
    with counting(capture, "capture") as captures:
        frozen = faltung.freeze(unet, x, timesteps[0], context)
        for timestep in timesteps:
            assert_same(frozen, unet, x, timestep, context)
    assert captures.call_count == 2


def test_encodec_is_partly_frozen():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "codebook_dim": 8, "num_filters": 4, "codebook_size": 32}
    config = transformers.EncodecConfig(upsampling_ratios=[4], target_bandwidths=[60.0], **sizes)
    model = transformers.EncodecModel(config).eval()
    for layer in model.quantizer.layers:
        layer.codebook.embed.normal_(std=0.1)
    frozen = faltung.freeze(model, torch.randn(1, 1, 64))
    assert "frozen submodules: encoder.layers.0.conv, " in repr(frozen)
    assert_same(frozen, model, torch.randn(2, 1, 51))


def test_faster_r_cnn_is_partly_frozen():
    detection = pytest.importorskip("torchvision.models.detection")
    backbone = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 8, 8), torch.nn.ReLU())
    backbone.out_channels = 8
    options = {"rpn_anchor_generator": detection.rpn.AnchorGenerator(), "box_detections_per_img": 5}
    model = detection.FasterRCNN(backbone, 2, 32, 48, **options).eval()
    frozen = faltung.freeze(model, [torch.rand(3, 32, 40)])
    assert "frozen submodules: backbone, rpn.head, roi_heads.box_head" in repr(frozen)
    assert_same(frozen, model, [torch.rand(3, 40, 32), torch.rand(3, 32, 32)], limit=1e-4)


@pytest.mark.parametrize("name", ["test_resnet", "test_convnext", "test_nfnet", "test_vit"])
def test_timms_models_are_saved(tmp_path, name):
    model = pytest.importorskip("timm").create_model(name).eval()
    loaded = reloaded(faltung.freeze(model, torch.randn(2, 3, 160, 160)), tmp_path)
    assert_same(loaded, model, torch.randn(3, 3, 160, 160))
    assert loaded.num_classes == model.num_classes


def test_monais_u_net_is_saved(tmp_path):
    model = pytest.importorskip("monai.networks.nets").UNet(3, 1, 2, (4, 8), (2,)).eval()
    loaded = reloaded(faltung.freeze(model, torch.randn(1, 1, 8, 8, 8)), tmp_path)
    assert_same(loaded, model, torch.randn(2, 1, 12, 6, 10))


def test_monais_tensors_keep_their_class_and_metadata(tmp_path):
    monai = pytest.importorskip("monai")
    model = monai.networks.nets.UNet(3, 1, 2, (4, 8), (2,)).eval()
    first, second = (
        monai.data.MetaTensor(torch.randn(1, 1, 8, 8, 8), torch.eye(4) * n, {"patient": n})
        for n in (1, 2)
    )
    frozen = faltung.freeze(model, first)
    for each in (frozen, reloaded(frozen, tmp_path)):
        result, expected = each(second), model(second)
        assert (type(result), result.meta["patient"]) == (type(expected), 2)
        assert torch.equal(result.affine, expected.affine)
        assert_same(each, model, second)
        assert type(each(second.as_tensor())) is torch.Tensor
