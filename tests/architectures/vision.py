"""Tiny random models from timm and diffusers, each with the names of its true blocks.

The names of the models begin with their library, as in `timm/vit` and `diffusers/flux`.
"""

import copy
import importlib
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from unittest import mock

import torch

from tests.architectures.tiny import Tiny, shake

TIMM_FOLDER = Path(sys.prefix, "timm-alone")  # noxfile.py installs it there, and says why


@dataclass
class TinyVision(Tiny):
    def written_out(self):
        """The same model with its attention written out, or None if it has no such form."""
        twin, has_changed = copy.deepcopy(self.model), False
        for module in twin.modules():
            if getattr(module, "fused_attn", False):
                module.fused_attn, has_changed = False, True
            elif type(getattr(module, "processor", None)).__name__ == "AttnProcessor2_0":
                module.set_processor(
                    library("diffusers").models.attention_processor.AttnProcessor()
                )
                has_changed = True
        return TinyVision(twin, self.inputs, self.blocks) if has_changed else None


@cache
def library(name):
    """Raises ModuleNotFoundError if it is not installed."""
    if name != "timm":
        return importlib.import_module(name)
    # timm imports torchvision for data sets, image transforms and a frozen batch norm. No model
    # here uses those, so a stand-in is there for the length of the import.
    parts = "datasets models.feature_extraction ops.misc transforms transforms.functional"
    stand_in = mock.MagicMock(FrozenBatchNorm2d=type("FrozenBatchNorm2d", (torch.nn.Module,), {}))
    names = ["torchvision", *(f"torchvision.{part}" for part in parts.split())]
    names = [each for each in names if each not in sys.modules]
    sys.modules.update(dict.fromkeys(names, stand_in))
    try:
        with mock.patch.object(sys, "path", [str(TIMM_FOLDER), *sys.path]):
            return importlib.import_module("timm")
    finally:
        for each in names:
            del sys.modules[each]


def build(kind):
    source, _, name = kind.partition("/")
    torch.manual_seed(0)
    model, inputs, blocks = {"timm": _from_timm, "diffusers": _from_diffusers}[source](name)
    return TinyVision(shake(model.eval()), inputs, blocks)


# --- timm -----------------------------------------------------------------------------------------


def _timm(maker, blocks=r"blocks\.\d+", *, side=64, batch=2, is_fused=True, **options):
    """`maker` is a registered name, or `module.Class` where that name would fix the sizes."""
    return maker, blocks, (batch, 3, side, side), is_fused, options


FLAT = {"side": 32, "img_size": 32, "patch_size": 8, "embed_dim": 48, "depth": 3, "num_heads": 4}
DEPTHS, WIDTHS, HEADS = (2, 2, 2, 1), (16, 32, 64, 64), (2, 2, 4, 4)
SWIN = {"img_size": 64, "embed_dim": 16, "depths": (2, 2), "num_heads": (2, 4), "window_size": 4}
SAM = FLAT | {"num_heads": 2, "use_rel_pos": True, "is_fused": False}
LAYERS, GRID = r"^layer\d\.\d+", r"^(blocks|stages)\.\d+\.\d+"
TIMM = {
    # Transformers of one width
    "vit": _timm("vit_tiny_patch16_224", **FLAT),
    "deit": _timm("deit_tiny_distilled_patch16_224", **FLAT),
    "beit": _timm("beit_base_patch16_224", **FLAT),
    "eva02": _timm("eva02_tiny_patch14_224", **FLAT),
    "siglip": _timm("vit_base_patch16_siglip_224", **FLAT),
    "cait": _timm("cait.Cait", r"blocks(_token_only)?\.\d+", **FLAT),
    "xcit": _timm("xcit.Xcit", **FLAT),
    "convit": _timm("convit.ConVit", **FLAT | {"embed_dim": 12}, local_up_to_layer=2),
    # The batch times the heads is the number of tokens, so the shapes do not tell them apart.
    "sam_unfused": _timm(
        "vision_transformer_sam.VisionTransformerSAM", **SAM, batch=8, window_size=0
    ),
    "sam_windows": _timm(
        "vision_transformer_sam.VisionTransformerSAM", **FLAT, use_rel_pos=True, window_size=2
    ),
    # Transformers in stages, most with windows
    "swin": _timm("swin_tiny_patch4_window7_224", **SWIN),
    "swinv2": _timm("swinv2_tiny_window8_256", **SWIN),
    "hiera": _timm("hiera.Hiera", img_size=(64, 64), embed_dim=16, num_heads=2, stages=(2,) * 4),
    "twins": _timm(
        "twins_svt_small", GRID, embed_dims=WIDTHS, depths=DEPTHS, num_heads=HEADS, wss=(4, 4, 2, 2)
    ),
    "nest": _timm(
        "nest.Nest",
        r"transformer_encoder\.\d+",
        img_size=64,
        embed_dims=(24, 24, 48),
        num_heads=(3, 3, 6),
        depths=(2, 2, 2),
    ),
    "gcvit": _timm(
        "gcvit.GlobalContextVit",
        side=128,
        img_size=128,
        embed_dim=16,
        depths=DEPTHS,
        num_heads=HEADS,
    ),
    "pvt_v2": _timm("pvt_v2_b0", embed_dims=WIDTHS, depths=DEPTHS, num_heads=HEADS),
    "pit": _timm("pit.PoolingVisionTransformer", img_size=64, base_dims=(8,) * 3, depth=(2,) * 3),
    "davit": _timm(
        "davit_tiny",
        r"blocks\.\d+\.\d+",
        embed_dims=WIDTHS,
        depths=(1, 1, 2, 1),
        num_heads=HEADS,
        window_size=2,
    ),
    # Attention among convolutions
    "maxvit": _timm("maxvit_pico_rw_256", img_size=64, embed_dim=(32, 64, 64, 64), depths=DEPTHS),
    "coatnet": _timm("coatnet_nano_rw_224", img_size=64, embed_dim=(32,) * 4, depths=(2,) * 4),
    "botnet": _timm("eca_botnext26ts_256", GRID, img_size=64),
    "caformer": _timm("metaformer.MetaFormer", dims=WIDTHS, depths=(2,) * 4),
    "levit": _timm("levit_128s", img_size=64, embed_dim=(32, 48, 64), depth=(2,) * 3),
    "tiny_vit": _timm(
        "tiny_vit_5m_224", embed_dims=WIDTHS, depths=DEPTHS, num_heads=HEADS, window_sizes=(2,) * 4
    ),
    "edgenext": _timm("edgenext_xx_small", depths=(2,) * 4),
    "fastvit": _timm("fastvit_sa12", embed_dims=WIDTHS, layers=(2,) * 4),
    # No attention
    "resnet18": _timm("resnet18", LAYERS, channels=(8, 16, 32, 32)),
    "resnet50": _timm("resnet50", LAYERS, channels=(4, 8, 8, 16), layers=DEPTHS),
    "resnetv2": _timm("resnetv2_50", channels=(32, 32, 64, 64), layers=DEPTHS),
    "regnet": _timm("regnety_002", r"^s\d\.b\d+"),
    "nfnet": _timm("test_nfnet", GRID),
    "mobilenetv3": _timm("mobilenetv3_small_050", r"^blocks\.[0-4]\.\d+"),
    "convnext": _timm("convnext_atto", dims=WIDTHS, depths=DEPTHS),
    "poolformer": _timm("metaformer.MetaFormer", dims=WIDTHS, depths=DEPTHS),
    "mixer": _timm("mlp_mixer.MlpMixer", img_size=64, embed_dim=48, num_blocks=3),
}


def _from_timm(name):
    timm, (maker, blocks, shape, is_fused, options) = library("timm"), TIMM[name]
    timm.layers.set_fused_attn(is_fused)
    if name == "caformer":  # its options hold classes, which the table cannot name without timm
        former = timm.models.metaformer
        options = options | {
            "token_mixers": [former.SepConv] * 2 + [former.Attention] * 2,
            "norm_layers": [former.LayerNorm2dNoBias] * 2 + [former.LayerNormNoBias] * 2,
        }
    if "." in maker:
        module, cls = maker.split(".")
        model = getattr(getattr(timm.models, module), cls)(num_classes=10, **options)
    else:
        model = timm.create_model(maker, num_classes=10, **options)
    return model, {"x": torch.randn(shape)}, blocks


# --- diffusers ------------------------------------------------------------------------------------

UNET_BLOCKS, DIT_BLOCKS = r"(resnets|attentions|transformer_blocks)\.\d+", r"blocks\.\d+"
UNET = {"block_out_channels": (16, 16), "layers_per_block": 1, "norm_num_groups": 4}
CROSS = {"cross_attention_dim": 32, "attention_head_dim": 4}
DIT = {"in_channels": 4, "num_layers": 3, "num_attention_heads": 2, "attention_head_dim": 16}
JOINT = DIT | {"joint_attention_dim": 32, "pooled_projection_dim": 32}
# An input that is given as a tuple is a random tensor of that shape.
TIMES = {"timestep": torch.tensor([20, 700])}
TEXT = TIMES | {"encoder_hidden_states": (2, 7, 32)}
LATENT, VIDEO = {"hidden_states": (2, 4, 8, 8)}, {"hidden_states": (2, 4, 2, 8, 8)}
DIFFUSERS = {
    # The defaults are Stable Diffusion 1.5's layout: four levels of two layers, 22 resnets in all.
    "sd15": (
        "UNet2DConditionModel",
        CROSS | {"block_out_channels": (8, 16, 32, 32), "norm_num_groups": 2},
        TEXT | {"sample": (2, 4, 16, 16)},
    ),
    "sdxl": (
        "UNet2DConditionModel",
        {
            **UNET,
            **CROSS,
            "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
            "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
            "transformer_layers_per_block": 2,
            "use_linear_projection": True,
        },
        TEXT | {"sample": (2, 4, 8, 8)},
    ),
    "ddpm": (
        "UNet2DModel",
        {
            **UNET,
            "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
            "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
        },
        TIMES | {"sample": (2, 3, 8, 8)},
    ),
    "controlnet": (
        "ControlNetModel",
        {
            **UNET,
            **CROSS,
            "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
            "conditioning_embedding_out_channels": (8, 8),
        },
        TEXT | {"sample": (2, 4, 8, 8), "controlnet_cond": (2, 3, 16, 16)},
    ),
    "vae": (
        "AutoencoderKL",
        {
            **UNET,
            "layers_per_block": 2,
            "down_block_types": ("DownEncoderBlock2D",) * 2,
            "up_block_types": ("UpDecoderBlock2D",) * 2,
        },
        {"sample": (2, 3, 12, 12)},
    ),
    "dit": (
        "DiTTransformer2DModel",
        DIT | {"sample_size": 8},
        TIMES | LATENT | {"class_labels": torch.tensor([1, 5])},
    ),
    "pixart": (
        "PixArtTransformer2DModel",
        DIT | {"sample_size": 8, "cross_attention_dim": 32, "caption_channels": 32},
        TEXT | LATENT,
    ),
    "sd3": (
        "SD3Transformer2DModel",
        JOINT | {"sample_size": 8, "caption_projection_dim": 32, "pos_embed_max_size": 8},
        TEXT | LATENT | {"pooled_projections": (2, 32)},
    ),
    "flux": (
        "FluxTransformer2DModel",
        JOINT | {"num_single_layers": 3, "axes_dims_rope": (4, 6, 6)},
        {
            **TEXT,
            "timestep": torch.tensor([0.02, 0.7]),
            "hidden_states": (2, 9, 4),
            "pooled_projections": (2, 32),
            "img_ids": (9, 3),
            "txt_ids": (7, 3),
        },
    ),
    "auraflow": (
        "AuraFlowTransformer2DModel",
        {
            "sample_size": 8,
            "num_mmdit_layers": 2,
            "num_single_dit_layers": 2,
            "num_attention_heads": 2,
            "attention_head_dim": 16,
            "joint_attention_dim": 32,
            "caption_projection_dim": 32,
            "pos_embed_max_size": 16,
        },
        TEXT | LATENT,
    ),
    "wan": ("WanTransformer3DModel", DIT | {"text_dim": 32, "ffn_dim": 64}, TEXT | VIDEO),
    "cogvideox": (
        "CogVideoXTransformer3DModel",
        {
            **DIT,
            "text_embed_dim": 32,
            "time_embed_dim": 16,
            "sample_width": 8,
            "sample_height": 8,
            "sample_frames": 5,
            "max_text_seq_length": 7,
        },
        TEXT | {"hidden_states": (2, 2, 4, 8, 8)},
    ),
}


def _from_diffusers(name):
    cls, options, inputs = DIFFUSERS[name]
    inputs = {key: torch.randn(v) if isinstance(v, tuple) else v for key, v in inputs.items()}
    blocks = DIT_BLOCKS if "Transformer" in cls else UNET_BLOCKS
    return getattr(library("diffusers"), cls)(**options), inputs, blocks


KINDS = [f"timm/{name}" for name in TIMM] + [f"diffusers/{name}" for name in DIFFUSERS]
