"""Models as other tools leave them load rightly, or are refused with the remedy."""

import json
import shutil
import signal
import time
import zipfile
from contextlib import suppress

import pytest
import timm
import torch
import transformers
from helpers import Launch, call, exported, results
from recognisers import save_ctc, save_whisper
from safetensors.torch import load_file, save_file

import cli
from common.errors import UsageError

ONE_STEP = ("--max_steps", 1, "--lr", 0)


def as_a_trainers_checkpoint(folder):
    """Its tokenizer stays in the folder above."""
    (checkpoint := folder / "checkpoint-500").mkdir()
    for pattern in ("config.json", "generation_config.json", "*processor_config.json", "model.safetensors"):
        for file in folder.glob(pattern):
            file.rename(checkpoint / file.name)
    (checkpoint / "trainer_state.json").write_text("{}")
    return checkpoint


@pytest.mark.parametrize("save", [save_ctc, save_whisper])
def test_a_trainers_checkpoint_takes_the_tokenizer_above_it_or_says_what_to_copy(save, asr, tmp_path):
    save(tmp_path / "out")
    checkpoint, few = as_a_trainers_checkpoint(tmp_path / "out"), ["--data", asr.photos / "val", *ONE_STEP]
    run = asr.run(tmp_path / "run", "--model", checkpoint, *few)
    torch.testing.assert_close(
        exported(run), {k: x for k, x in load_file(checkpoint / "model.safetensors").items() if "masked_spec" not in k}
    )
    alone = shutil.copytree(checkpoint, tmp_path / "elsewhere/checkpoint-500")
    with pytest.raises(UsageError, match=r"has no tokenizer\. Copy in .*vocab\.json"):
        asr.run(tmp_path / "refused", "--model", alone, *few)


def test_a_peft_adapter_is_refused_with_a_remedy_that_works(asr, finetune, tmp_path):
    peft = pytest.importorskip("peft")
    base, adapter, folder = asr.teachers[0], tmp_path / "adapter", tmp_path / "merged"
    settings = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(transformers.AutoModelForCTC.from_pretrained(base), settings).save_pretrained(adapter)
    for recipe in (asr, finetune):
        with pytest.raises(UsageError, match=f"is a LoRA adapter for {base}.*merge_and_unload"):
            recipe.run(tmp_path / "run", "--model", adapter)
    model = peft.PeftModel.from_pretrained(transformers.AutoModelForCTC.from_pretrained(base), adapter)
    model.merge_and_unload().save_pretrained(folder)
    transformers.AutoProcessor.from_pretrained(base).save_pretrained(folder)
    assert results(asr.run(tmp_path / "run", "--model", folder, *ONE_STEP))["finished"]


def test_a_quantised_folder_is_refused(finetune, tmp_path):
    folder = shutil.copytree(finetune.teachers[1], tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    save_file(
        {k: (127 * x).to(torch.int8) if x.ndim > 1 else x for k, x in weights.items()}, folder / "model.safetensors"
    )
    with pytest.raises(UsageError, match="is quantised"):
        finetune.run(tmp_path / "run", "--model", folder)


def test_a_whisper_export_has_its_special_tokens_in_the_form_that_transformers_4_reads(asr, tmp_path):
    model = save_whisper(tmp_path / "model")
    run = asr.run(tmp_path / "run", "--model", model, "--data", asr.photos / "val", *ONE_STEP)
    assert isinstance(
        json.loads((run / "model/tokenizer_config.json").read_text()).get("extra_special_tokens", {}), dict
    )
    before, after = (transformers.AutoTokenizer.from_pretrained(folder) for folder in (model, run / "model"))
    assert sorted(after.all_special_ids) == sorted(before.all_special_ids) and after.get_vocab() == before.get_vocab()


# plainloop import


def imported(tmp_path, weights, damage=None):
    torch.save(weights, tmp_path / "weights.pth")
    if damage:
        damage(tmp_path / "weights.pth")
    cli.main(["import", str(tmp_path / "weights.pth"), str(tmp_path / "run"), "--as", "test_resnet"])
    return tmp_path / "run"


def flip_a_bit(path):
    with zipfile.ZipFile(path) as archive:
        largest = max(archive.infolist(), key=lambda entry: entry.file_size * ("/data/" in entry.filename))
    content = bytearray(path.read_bytes())
    content[largest.header_offset + 1024] ^= 1
    path.write_bytes(content)


def each_matrix(change):
    return lambda weights: {name: change(x) if x.ndim > 1 else x for name, x in weights.items()}


@pytest.mark.parametrize(
    ("change", "damage", "message"),
    [
        (dict, flip_a_bit, "is damaged"),
        (each_matrix(lambda x: (127 * x).to(torch.int8)), None, "is quantised"),
        (each_matrix(lambda x: (127 * x).int()), None, "is quantised"),
        (each_matrix(lambda x: x.to(torch.float8_e4m3fn)), None, "is quantised"),
        (each_matrix(lambda x: x.to("meta")), None, "has only the shape"),
        (lambda x: {f"{who}.{k}": x[k] for who in ("student", "teacher") for k in x}, None, "under student, teacher"),
    ],
)
def test_a_state_dict_that_cannot_be_right_is_refused(change, damage, message, tmp_path, capsys):
    with pytest.raises(SystemExit) as ended:
        imported(tmp_path, change(timm.create_model("test_resnet").state_dict()), damage)
    assert ended.value.code == 2 and message in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_sparse_weights_are_imported_and_scored_only_on_data_that_is_named(finetune, tmp_path):
    weights = timm.create_model("test_resnet", num_classes=10).state_dict()
    run = imported(tmp_path, each_matrix(torch.Tensor.to_sparse)(weights))
    torch.testing.assert_close(exported(run), weights)
    with pytest.raises(UsageError, match="Add --data"):
        call("--output_dir", run, "--eval_only", script=finetune.script)


def test_a_head_with_one_output_is_not_taken_for_a_classifier(tmp_path, capsys):
    run = imported(tmp_path, timm.create_model("test_resnet", num_classes=1).state_dict())
    assert "label_names" not in json.loads((run / "model/config.json").read_text())
    assert "Its head is left out" in capsys.readouterr().out


# Models of transformers, and data of another kind


@pytest.mark.parametrize(
    ("name", "config", "twin"),
    [
        ("dinov2-small", {"model_type": "dinov2", "hidden_size": 384}, "vit_small_patch14_dinov2.lvd142m"),
        ("mine", {"model_type": "dinov2_with_registers", "hidden_size": 768}, "vit_base_patch14_reg4_dinov2.lvd142m"),
        ("convnext-tiny-224", {"model_type": "convnext"}, "convnext_tiny."),
        ("resnet-50", {"model_type": "resnet"}, "resnet50."),
    ],
)
def test_a_transformers_model_that_cannot_be_trained_names_its_twin(name, config, twin, finetune, recipe, tmp_path):
    (tmp_path / name).mkdir()
    (tmp_path / name / "config.json").write_text(json.dumps(config))
    for each, flag in [(finetune, "--model"), (recipe, "--student")]:
        with pytest.raises(UsageError, match=f"timm/{twin}"):
            each.run(tmp_path / "run", flag, tmp_path / name)


def test_dinov3s_convnext_teaches_and_naflex_names_its_twin(recipe, tmp_path):
    from recipes.vision.teachers import load_teacher

    model = transformers.DINOv3ConvNextModel(
        transformers.DINOv3ConvNextConfig(hidden_sizes=[4, 4, 8, 8], depths=[1] * 4)
    )
    model.save_pretrained(tmp_path / "convnext")
    transformers.ViTImageProcessor(size={"height": 64, "width": 64}).save_pretrained(tmp_path / "convnext")
    pixels = torch.randint(0, 255, (2, 3, 64, 64), dtype=torch.uint8)
    cls, patch = load_teacher(str(tmp_path / "convnext"), 64)(pixels)
    expected = model.eval()(pixels / 127.5 - 1)
    torch.testing.assert_close(
        (cls, patch.flatten(1, 2)), (expected.pooler_output, expected.last_hidden_state[:, 1:]), atol=1e-4, rtol=0
    )

    transformers.Siglip2VisionConfig().save_pretrained(tmp_path / "naflex")
    with pytest.raises(UsageError, match=r"timm/naflexvit_base_patch16_siglip\.v2_webli"):
        recipe.run(tmp_path / "run", "--teachers", tmp_path / "naflex")
    assert load_teacher("naflexvit_base_patch16_siglip", 32, pretrained=False).grid == 2


def test_videos_are_sent_to_the_script_that_reads_them(finetune, av, tmp_path):
    with pytest.raises(UsageError, match=r"found no pictures .* 30 videos, which train_av\.py reads"):
        finetune.run(tmp_path / "run", "--data", av.photos)


# An ONNX export ends


def free_sizes(run):
    import onnx

    return [
        bool(side.dim_param) for side in onnx.load(run / "model/model.onnx").graph.input[0].type.tensor_type.shape.dim
    ]


def test_a_segmenter_with_tensorflows_padding_goes_through_onnx_at_any_size(segment, tmp_path):
    pytest.importorskip("onnxscript")
    flags = "--model", "test_efficientnet", "--model_args", "pad_type=same", "--pretrained", "false", "--onnx"
    with Launch(segment.flags(tmp_path, *flags, *ONE_STEP), None, script=segment.script, forked=True) as job:
        assert job.wait(120) == 0, job.output
    assert free_sizes(tmp_path) == [True, False, True, True]


def test_sizes_that_take_the_exporter_too_long_are_fixed(segment, tmp_path, monkeypatch, capsys):
    pytest.importorskip("onnxscript")
    run = segment.run(tmp_path, *ONE_STEP)
    monkeypatch.setattr("recipes.vision.onnx._FREE_SIZE_SECONDS", 0.5)
    monkeypatch.setattr(torch.onnx, "export", lambda *a, export=torch.onnx.export, **k: endless(k) or export(*a, **k))
    call("--output_dir", run, "--onnx", script=segment.script)
    assert "fixed at 64 px" in capsys.readouterr().out and free_sizes(run) == [True, False, False, False]


def endless(options):
    while len(options["dynamic_shapes"][0]) > 1:
        pass


def test_an_onnx_export_can_be_interrupted(segment, tmp_path):
    pytest.importorskip("onnxscript")
    with Launch(segment.flags(tmp_path, "--onnx", *ONE_STEP), None, script=segment.script, forked=True) as job:
        job.until(lambda: "exporting to ONNX" in job.output)
        time.sleep(0.5)
        job.send(signal.SIGINT)
        assert job.wait() == 130, job.output
    assert results(tmp_path)["finished"] and not list(tmp_path.rglob("*onnx*"))


def test_an_interruption_that_the_exporter_swallows_still_counts(segment, tmp_path, monkeypatch):
    pytest.importorskip("onnxscript")

    def export(*_, **__):
        with suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        raise RuntimeError("it goes on")

    monkeypatch.setattr(torch.onnx, "export", export)
    with pytest.raises(KeyboardInterrupt):
        segment.run(tmp_path, "--onnx", *ONE_STEP)
