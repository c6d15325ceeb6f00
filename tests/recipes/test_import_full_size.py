"""Stand-ins of the published checkpoints at their real size, against what the originals' own code computed from them.

Each takes up to 900 MB. They are made by `checkpoints/make_checkpoint.py`, which lies beside PLAINLOOP_TEST_DATA.
"""

import json
import runpy
import shutil
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import yaml
from PIL import Image

import cli
import train_av
import train_contrast
import train_distill
import train_moe
from readers.augment import to_tensor
from recipes.contrast import warm_start as warm_start_encoder
from recipes.distill import warm_start
from recipes.vision.export import load_encoder
from recipes.vision.teachers import load_teacher

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def stand_ins(real_data):
    folder = real_data.parent / "checkpoints"
    if not (folder / "expected.json").is_file():
        pytest.skip(f"needs the stand-in checkpoints in {folder}")
    maker = runpy.run_path(str(folder / "make_checkpoint.py"))
    return SimpleNamespace(**maker, expected=json.loads((folder / "expected.json").read_text()))


def picture(stand_ins, size, shown=None):
    image = Image.fromarray(stand_ins.picture(size))
    return to_tensor(image.resize((shown, shown), Image.Resampling.BICUBIC) if shown else image)[None]


def settings(run):
    return yaml.safe_load((run / "config.yaml").read_text())


def unic(stand_ins, run):
    teacher = SimpleNamespace(widths=(768, 768), grid=14)
    model = train_distill.Distiller(train_distill.Config(**settings(run)), {"dino_vitbase_16": teacher}).eval()
    warm_start(model, run)
    features, projected = load_teacher(str(run), 224)(picture(stand_ins, 224)), model(picture(stand_ins, 224))[1][0]
    found = {"features": features.cls, "patch_mean": features.patch.mean(dim=(1, 2))}
    return found | {"projector_cls": projected.cls, "projector_patch_mean": projected.patch.mean(dim=(1, 2))}


def contrastive(stand_ins, run):
    encoder, model = load_encoder(run / "model")[0], train_contrast.Encoder(train_contrast.Config(**settings(run)))
    warm_start_encoder(model.eval(), run)
    projection = model.heads[0](model.features(picture(stand_ins, 224)))
    found = {"features": encoder(picture(stand_ins, 224)), "features_half": encoder(picture(stand_ins, 224, 112))}
    return found | {"projection": projection if run.name == "moco_v2_r50" else F.normalize(projection)}


def swin(stand_ins, run):
    model = train_moe.load_classifier(run / "model")
    output = model(model.normalize(picture(stand_ins, 192)))
    return {"logits": output.logits, "features": output.embedding}


def selavi(stand_ins, run):
    model, clip = train_av.load_model(run / "model"), torch.from_numpy(stand_ins.clip()).permute(3, 0, 1, 2)
    video = model.see(clip[None]).flatten(2).mean(dim=2)
    sound = (torch.from_numpy(stand_ins.log_mel())[None, None] - model.cfg.audio_mean) / model.cfg.audio_std
    audio = model.audio(sound).flatten(2).mean(dim=2)
    found = {"video_features": video, "audio_features": audio}
    return found | {"video_logits": model.video_heads[0](video), "audio_logits": model.audio_heads[0](audio)}


@pytest.mark.parametrize(
    ("name", "flags", "compute"),
    [
        ("unic_vitb16", [], unic),
        ("pycontrast_mocov2_r50", ["--as", "pycontrast"], contrastive),
        ("pycontrast_infomin_r50", [], contrastive),
        ("reiqa_r50", ["--as", "reiqa-quality"], contrastive),
        ("moco_v2_r50", [], contrastive),
        ("swin_moe_s_8e", [], swin),
        ("selavi_vggsound", [], selavi),
        ("dune_vits14_336", [], None),
        ("moco_v3_vits16", [], None),
    ],
)
@torch.no_grad()
def test_it_computes_what_the_original_did(stand_ins, tmp_path, request, capsys, name, flags, compute):
    request.addfinalizer(lambda: shutil.rmtree(tmp_path))
    cli.main(["import", str(stand_ins.write(name, tmp_path)[0]), str(tmp_path / name), *flags])
    if compute is None:  # the original's outputs are not known, but every part must find its place
        assert_every_part_fits(tmp_path / name)
        assert "note: the" not in capsys.readouterr().out
        return
    found = compute(stand_ins, tmp_path / name)
    for key, expected in stand_ins.expected[name].items():
        vector, first = found[key].flatten(), torch.tensor(expected["first16"])
        errors = ((vector[:16] - first).norm() / first.norm()).item(), abs(vector.norm().item() / expected["norm"] - 1)
        print(f"{name} {key}: {max(errors):.1e}")
        assert len(vector) == expected["length"] and max(errors) < 1e-4, key


def assert_every_part_fits(run):
    if "student" in settings(run):
        teachers = {"dino2reg_vitlarge_14": SimpleNamespace(widths=(1024, 1024), grid=24)}
        model = train_distill.Distiller(train_distill.Config(**settings(run)), teachers)
        before = model.projectors["dino2reg_vitlarge_14"].out.weight.clone()
        warm_start(model, run)
        assert not model.projectors["dino2reg_vitlarge_14"].out.weight.equal(before)
    else:
        warm_start_encoder(train_contrast.Encoder(train_contrast.Config(**settings(run))), run)
