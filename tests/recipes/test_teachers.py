"""Each teacher's features equal those from its own processor and model."""

import os
import pickle

import huggingface_hub
import pytest
import timm
import torch
import transformers as hf
from helpers import assert_same_weights, picture, save_timm
from PIL import Image
from safetensors.torch import load_file, save_file
from torchvision.transforms.functional import pil_to_tensor

from common.errors import UsageError
from recipes.hub import check_model_names
from recipes.vision.models import create_backbone
from recipes.vision.teachers import load_teacher

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
VIT = SMALL | {"image_size": 32, "patch_size": 8}
TEXT = SMALL | {"vocab_size": 10, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}


@pytest.fixture
def photo(tmp_path):
    return lambda size: Image.open(picture(tmp_path / "photo.png", size=(size, size)))


def compare(teacher, image, cls, patch):
    features = teacher(pil_to_tensor(image)[None])
    torch.testing.assert_close(features.cls, cls, atol=2e-4, rtol=1e-3)
    torch.testing.assert_close(features.patch.flatten(1, 2), patch, atol=2e-4, rtol=1e-3)


def rows(feature_map):
    return feature_map.flatten(2).transpose(1, 2)


def own_output(name, image, **options):
    processor, model = hf.AutoImageProcessor.from_pretrained(name), hf.AutoModel.from_pretrained(name)
    pixels = processor(image, do_resize=False, do_center_crop=False, return_tensors="pt").pixel_values
    with torch.no_grad():
        return getattr(model, "vision_model", model)(pixels, **options)


@pytest.mark.parametrize(
    ("name", "asked", "size", "prefix"),
    [
        ("facebook/dinov2-small", 224, 224, 1),
        ("facebook/dinov2-small", 100, 98, 1),
        ("facebook/dinov2-with-registers-small", 56, 56, 5),
        ("google/vit-base-patch16-224", 224, 224, 1),
        ("google/vit-base-patch16-224", 64, 64, 1),
    ],
)
def test_hub_vits(photo, name, asked, size, prefix):
    teacher = load_teacher(name, asked)
    assert teacher.size == size
    options = {"interpolate_pos_encoding": size != 224} if "google" in name else {}
    tokens = own_output(name, photo(size), **options).last_hidden_state
    compare(teacher, photo(size), tokens[:, 0], tokens[:, prefix:])


def test_hub_timm_cnn(photo):
    name = "timm/resnet18.a1_in1k"
    pixels = hf.AutoImageProcessor.from_pretrained(name)(photo(300)).pixel_values
    with torch.no_grad():
        output = hf.AutoModel.from_pretrained(name)(pixels)
    crop = photo(300).resize((235, 235), Image.Resampling.BICUBIC).crop((6, 6, 230, 230))  # its crop_pct is 0.95
    compare(load_teacher(name, 224), crop, output.pooler_output, rows(output.last_hidden_state))


def first_token(prefix):
    return lambda out: (out.last_hidden_state[:, 0], out.last_hidden_state[:, prefix:])


def pooled(prefix):
    return lambda out: (out.pooler_output, out.last_hidden_state[:, prefix:])


def feature_map(out):
    return out.last_hidden_state.mean(dim=(2, 3)), rows(out.last_hidden_state)


FAMILIES = {
    "deit": (lambda: hf.DeiTConfig(**VIT), first_token(2)),
    "registers": (lambda: hf.Dinov2WithRegistersConfig(**VIT, num_register_tokens=8), first_token(9)),
    "beit with mean pooling": (lambda: hf.BeitConfig(**VIT, use_absolute_position_embeddings=True), pooled(1)),
    "siglip": (lambda: hf.SiglipConfig(vision_config=VIT, text_config=TEXT), pooled(0)),
    "swin": (
        lambda: hf.SwinConfig(image_size=32, embed_dim=8, depths=[1, 1], num_heads=[1, 2], window_size=4),
        pooled(0),
    ),
    "resnet": (lambda: hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1]), feature_map),
    "convnext": (lambda: hf.ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1]), feature_map),
}


def save_transformers(folder, config, processor=None):
    model = hf.AutoModel.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    size = {"height": 32, "width": 32}
    usual = hf.ViTImageProcessor(size=size, image_mean=[0.1, 0.5, 0.7], image_std=[0.2, 0.4, 0.9])
    (processor or usual).save_pretrained(folder)
    return str(folder), model.eval()


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_folders(tmp_path, photo, family):
    config, expected = FAMILIES[family]
    folder, _ = save_transformers(tmp_path / "teacher", config())
    compare(load_teacher(folder, 32), photo(32), *expected(own_output(folder, photo(32))))


def test_clip_is_read_after_its_final_norm(tmp_path, photo):
    folder, model = save_transformers(tmp_path / "clip", hf.CLIPConfig(vision_config=VIT, text_config=TEXT))
    out = own_output(folder, photo(32))
    patch = model.vision_model.post_layernorm(out.last_hidden_state)[:, 1:]
    compare(load_teacher(folder, 32), photo(32), out.pooler_output, patch)


def test_mae_hides_nothing_and_keeps_the_patches_in_order(tmp_path, photo):
    folder, _ = save_transformers(tmp_path / "mae", hf.ViTMAEConfig(**VIT))
    pixels = hf.AutoImageProcessor.from_pretrained(folder)(photo(32), return_tensors="pt").pixel_values
    out = hf.AutoModel.from_pretrained(folder, mask_ratio=0.0)(pixels)
    unshuffled = out.last_hidden_state[:, 1:][:, out.ids_restore[0]]
    compare(load_teacher(folder, 32), photo(32), out.last_hidden_state[:, 0], unshuffled)


def test_a_processor_that_wants_bgr_and_no_normalisation(tmp_path, photo):
    folder, _ = save_transformers(tmp_path / "bgr", FAMILIES["resnet"][0](), hf.MobileViTImageProcessor())
    compare(load_teacher(folder, 32), photo(32), *feature_map(own_output(folder, photo(32))))


@pytest.mark.parametrize(
    ("architecture", "arguments", "patches"),
    [
        ("test_vit", {"img_size": 64}, lambda x: x[:, 1:]),
        ("test_vit", {"img_size": 64, "reg_tokens": 4}, lambda x: x[:, 5:]),
        ("test_vit", {"img_size": 64, "global_pool": "avg"}, lambda x: x[:, 1:]),
        ("test_vit", {"img_size": 64, "global_pool": "map", "class_token": False}, lambda x: x),
        ("test_resnet", {}, rows),
        (
            "swin_tiny_patch4_window7_224",
            {"img_size": 64, "embed_dim": 12, "depths": [1] * 4},
            lambda x: x.flatten(1, 2),
        ),
    ],
)
def test_timm_folders(tmp_path, photo, architecture, arguments, patches):
    folder = save_timm(tmp_path / "teacher", architecture, 64, **arguments)
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    pixels = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(photo(64))[None]
    with torch.no_grad():
        compare(load_teacher(folder, 64), photo(64), model(pixels), patches(model.forward_features(pixels)))


def test_sizes_follow_the_student_where_the_teacher_allows(tmp_path):
    flexible = save_timm(tmp_path / "vit", "test_vit", 64, img_size=64)
    fixed = save_timm(tmp_path / "mixer", "mixer_s32_224", 64, img_size=64)
    assert (load_teacher(flexible, 44).size, load_teacher(flexible, 44).grid) == (48, 3)
    assert load_teacher(fixed, 96).size == 64


def test_what_is_no_teacher_is_refused(tmp_path):
    hf.BertModel(hf.BertConfig(**TEXT)).save_pretrained(tmp_path / "bert")
    folder, _ = save_transformers(tmp_path / "short", hf.ViTConfig(**VIT))
    hf.ViTConfig(**VIT | {"num_hidden_layers": 2}).save_pretrained(folder)
    problems = {
        str(tmp_path / "bert"): "not an image encoder",
        folder: "checkpoint lacks",
        str(tmp_path): "no readable config.json",
        "resnet81": "Did you mean resnet",
        "./no/such/folder": "not a folder",
    }
    for name, message in problems.items():
        with pytest.raises(UsageError, match=message):
            load_teacher(name, 32)


def processed(folder, image):
    processor = hf.AutoImageProcessor.from_pretrained(folder)
    return processor(image, do_resize=False, do_pad=False, return_tensors="pt").pixel_values


def compare_map(teacher, image, expected):
    compare(teacher, image, expected.mean(dim=(2, 3)), rows(expected))
    assert teacher.grid == expected.shape[-1] and not teacher.any_shape


def hiera(pools, size=64):
    return hf.HieraConfig(embed_dim=8, depths=[1] * 4, num_heads=[1] * 4, num_query_pool=pools, image_size=[size] * 2)


@pytest.mark.parametrize(("kind", "pools"), [("HieraModel", 1), ("HieraModel", 2), ("HieraForPreTraining", 2)])
def test_hiera_is_put_in_picture_order(tmp_path, photo, kind, pools):
    config = hiera(pools)
    config.decoder_hidden_size, config.decoder_depth, config.decoder_num_heads = 8, 1, 1
    getattr(hf, kind)(config).save_pretrained(tmp_path)
    hf.ViTImageProcessor(size={"height": 64, "width": 64}).save_pretrained(tmp_path)
    grid = own_output(tmp_path, photo(64), output_hidden_states=True).reshaped_hidden_states[-1]
    compare_map(load_teacher(str(tmp_path), 64), photo(64), grid.permute(0, 3, 1, 2))


def test_hiera_is_in_order_at_a_size_that_is_not_its_own(tmp_path):
    torch.manual_seed(0)
    hf.HieraModel(hiera(2)).save_pretrained(tmp_path)
    hf.ViTImageProcessor().save_pretrained(tmp_path)
    teacher = load_teacher(str(tmp_path), 224)
    pixels = torch.full((2, 3, 224, 224), 128, dtype=torch.uint8)
    pixels[1, :, 48:64, 160:176] = 255  # row 3, column 10
    plain, marked = teacher(pixels).patch
    assert divmod((marked - plain).norm(dim=-1).argmax().item(), 14) == (3, 10)


def test_timm_hiera_is_put_in_picture_order(tmp_path, photo):
    arguments = {"img_size": 64, "embed_dim": 8, "stages": [1] * 4, "q_pool": 2}
    folder = save_timm(tmp_path / "teacher", "hiera_tiny_224", 64, **arguments)
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    pixels = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(photo(64))[None]
    with torch.no_grad():
        compare(load_teacher(folder, 64), photo(64), model(pixels), rows(model.forward_intermediates(pixels)[1][-1]))


SAM = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "mlp_dim": 32, "output_channels": 8}
SAM |= {"image_size": 64, "patch_size": 8, "window_size": 3, "global_attn_indexes": [1], "num_pos_feats": 4}
STATISTICS = {"image_mean": [0.1, 0.5, 0.7], "image_std": [0.2, 0.4, 0.9]}
SAMS = {
    "whole": lambda: hf.SamConfig(vision_config=SAM),
    "encoder": lambda: hf.SamVisionConfig(**SAM),
    "hq": lambda: hf.SamHQConfig(vision_config=SAM),
    "hq encoder": lambda: hf.SamHQVisionConfig(**SAM),
}


@pytest.mark.parametrize("kind", SAMS)
def test_sam_at_its_own_size(tmp_path, photo, kind):
    folder, model = save_transformers(tmp_path / "sam", SAMS[kind](), hf.SamImageProcessor(**STATISTICS))
    expected = model.vision_encoder(processed(folder, photo(64))).last_hidden_state
    compare_map(load_teacher(folder, 64), photo(64), expected)


def test_sam_at_another_size_is_one_built_for_it_with_resampled_positions(tmp_path, photo):
    folder, model = save_transformers(tmp_path / "sam", SAMS["encoder"](), hf.SamImageProcessor(**STATISTICS))
    weights = model.vision_encoder.state_dict()
    weights["pos_embed"] = timm.layers.resample_abs_pos_embed_nhwc(weights["pos_embed"], [5, 5])
    for key in ("layers.1.attn.rel_pos_h", "layers.1.attn.rel_pos_w"):
        weights[key] = torch.nn.functional.interpolate(weights[key].T[None], 9, mode="linear")[0].T
    smaller = hf.SamVisionModel(hf.SamVisionConfig(**SAM | {"image_size": 40})).eval()
    smaller.vision_encoder.load_state_dict(weights)
    teacher = load_teacher(folder, 42)
    assert teacher.size == 40
    compare_map(teacher, photo(40), smaller(processed(folder, photo(40))).last_hidden_state)


@pytest.mark.parametrize("lost", ["vision_encoder.pos_embed", "vision_encoder.neck.conv1.weight"])
def test_sam_needs_all_of_its_encoder_and_nothing_else(tmp_path, lost):
    folder, _ = save_transformers(tmp_path / "sam", SAMS["whole"](), hf.SamImageProcessor())
    file = tmp_path / "sam/model.safetensors"
    weights = {key: value.clone() for key, value in load_file(file).items() if key.startswith("vision_encoder.")}
    save_file(weights, file, metadata={"format": "pt"})
    assert load_teacher(folder, 32).grid == 4
    del weights[lost]
    save_file(weights, file, metadata={"format": "pt"})
    with pytest.raises(UsageError, match=f"lacks 1 weights, such as {lost}"):
        load_teacher(folder, 32)


@pytest.mark.parametrize("kind", ["whole", "encoder", "trunk"])
def test_sam2(tmp_path, photo, kind):
    stages = {"blocks_per_stage": [1, 1, 2, 1], "embed_dim_per_stage": [8, 16, 32, 64], "global_attention_blocks": [3]}
    trunk = hf.Sam2HieraDetConfig(hidden_size=8, **stages)
    encoder = hf.Sam2VisionConfig(backbone_config=trunk, backbone_channel_list=[64, 32, 16, 8])
    config = {"whole": hf.Sam2Config(vision_config=encoder), "encoder": encoder, "trunk": trunk}[kind]
    folder, model = save_transformers(tmp_path / "sam2", config, hf.Sam2ImageProcessor(**STATISTICS))
    out = getattr(model, "vision_encoder", model)(processed(folder, photo(96)))
    expected = out.last_hidden_state.permute(0, 3, 1, 2) if kind == "trunk" else out.fpn_hidden_states[-1]
    teacher = load_teacher(folder, 100)
    assert (teacher.size, teacher.grid) == (96, 3 if kind == "trunk" else 6)
    compare_map(teacher, photo(96), expected)


@pytest.mark.parametrize("family", ["Detr", "ConditionalDetr", "TableTransformer"])
def test_detr_and_its_kin(tmp_path, photo, family):
    cnn = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_features=["stage2"])
    sizes = {"d_model": 32, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
    config = getattr(hf, f"{family}Config")(backbone_config=cnn, encoder_layers=1, decoder_layers=2, **sizes)
    folder, model = save_transformers(tmp_path / "detr", config, hf.DetrImageProcessor(**STATISTICS))
    tokens = model(processed(folder, photo(40))).encoder_last_hidden_state
    teacher = load_teacher(folder, 40)
    assert (teacher.size, teacher.grid) == (40, 5)
    compare(teacher, photo(40), tokens.mean(dim=1), tokens)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """An empty working folder, and a Hub that has only a gated model."""

    class GatedRepoError(Exception):
        pass

    def download(name, file):
        raise GatedRepoError if name == "owner/gated" else LookupError

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)


def refusal(load, *arguments):
    with pytest.raises(UsageError) as error:
        load(*arguments)
    assert "\n" not in str(error.value)
    return str(error.value)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize("name", ["resnet18.pth", "w/a.pt", "./w/a.bin", "w/A.CKPT", "w/a.safetensors"])
def test_a_weights_file_leads_to_the_manual(hub, tmp_path, name):
    (tmp_path / "w").mkdir()
    messages = [refusal(check_model_names, name)]  # before it exists
    (tmp_path / name).write_bytes(pickle.dumps(MakesAFolder()))
    messages += [refusal(load_teacher, name, 32), refusal(create_backbone, name, 32)]
    assert all("weights file" in text and "plainloop import" in text and "login" not in text for text in messages)
    assert not (tmp_path / "unpickled").exists()


def test_a_file_of_a_saved_model_leads_to_its_folder(hub, tmp_path):
    save_timm(tmp_path / "saved", "test_resnet", 32)
    assert "Give the folder" in refusal(load_teacher, "saved/model.safetensors", 32)


def test_only_a_gated_model_suggests_logging_in(hub, tmp_path):
    for name in ("./teachr", "models/teachr", "runs/a/model", str(tmp_path / "teachr")):
        message = refusal(load_teacher, name, 32)
        assert "Check the path" in message and "login" not in message
    assert "hf auth login" in refusal(load_teacher, "owner/gated", 32)


def test_a_resumed_run_keeps_the_teacher_size_that_it_began_with(recipe, tmp_path, monkeypatch):
    """As after an upgrade that lets a teacher come closer to the size asked for."""
    flags = "--teacher_sizes", 48, "--max_steps", 3
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("recipes.distill.load_teacher", lambda name, size: load_teacher(name, 32))
        unbroken = recipe.run(tmp_path / "unbroken", *flags)
        recipe.run(tmp_path / "resumed", *flags, "--stop_at", 1)
    assert_same_weights(recipe.run(tmp_path / "resumed", *flags), unbroken)
