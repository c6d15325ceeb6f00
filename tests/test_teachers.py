"""Each teacher's features equal those from its own processor and model."""

import pytest
import timm
import torch
import transformers as hf
from helpers import picture, save_timm
from PIL import Image
from torchvision.transforms.functional import pil_to_tensor

from common.errors import UsageError
from common.vision.teachers import load_teacher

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
