"""What only several GPUs would show, on CPU processes and on a pretended device."""

import json

import pytest
import torch
from helpers import ROOT, fork, results, save_timm, table
from recognisers import save_funasr, save_mms, save_moonshine, save_whisper
from safetensors.torch import load_file

PROGRAMS = ROOT / "tests/programs"


def test_every_speech_family_trains_under_ddp_with_and_without_lora(asr, tmp_path):
    from benchmarks.inputs import SPEECH_KINDS, untrained_recogniser

    pytest.importorskip("peft")
    pytest.importorskip("funasr")
    models = {kind: untrained_recogniser(tmp_path / kind, kind) for kind in SPEECH_KINDS}
    for kind, save in {"mms": save_mms, "moonshine": save_moonshine}.items():
        models[kind] = save(tmp_path / kind)
    models["whisper"] = save_whisper(tmp_path / "whisper")
    for kind in ("Paraformer", "SenseVoiceSmall"):
        models[kind] = save_funasr(tmp_path / kind, kind, ["do", "re", "mi", "fa", "so", "la", "ti"])
    runs = {tmp_path / f"{kind}-{rank}": (model, rank) for kind, model in models.items() for rank in ("none", 2)}
    small = "--data", asr.photos / "val", "--max_steps", 3, "--save_every", 0  # DDP objects in the second step
    jobs = [asr.flags(out, "--model", model, "--lora", rank, *small) for out, (model, rank) in runs.items()]
    fork([json.dumps(jobs)], 2, script=PROGRAMS / "speech.py")
    assert all(results(out)["finished"] for out in runs)
    adapters = load_file(tmp_path / "wavlm-2/checkpoints/step-3/model.safetensors")
    assert any(x.any() for name, x in adapters.items() if "lora_B" in name)


def test_synchronised_batch_norm_keeps_a_timm_encoders_activations(av, tmp_path):
    from types import SimpleNamespace

    import train_av
    from common.config import parse

    encoder = save_timm(tmp_path / "encoder", "test_efficientnet", 32)
    cfg = parse(train_av.Config, av.flags(tmp_path / "run", "--video_model", encoder, "--image_size", 32))
    video, features = torch.randint(0, 255, (2, 3, 4, 32, 32), dtype=torch.uint8), []
    for processes in (1, 2):
        accelerator = SimpleNamespace(num_processes=processes, device=torch.device("cuda"), is_fsdp2=False)
        model = train_av.build_model(cfg, SimpleNamespace(accelerator=accelerator, resumed=False))[0]
        features.append(model.train().see(video))
    assert any(isinstance(layer, torch.nn.SyncBatchNorm) for layer in model.video.modules())
    torch.testing.assert_close(*features)


def test_forked_workers_read_no_tensor_of_the_device(moe, finetune, tmp_path):
    """Every set counts as large here, so that the workers inherit it. The source's crop makes the view pad."""
    padded = save_timm(tmp_path / "padded", "test_resnet", 32)
    config = json.loads((tmp_path / "padded/config.json").read_text())
    config["pretrained_cfg"]["crop_mode"] = "border"
    (tmp_path / "padded/config.json").write_text(json.dumps(config))
    runs = {"train_finetune": finetune.run(tmp_path / "a", "--model", padded), "train_moe": moe.run(tmp_path / "b")}
    jobs = [
        [script, "--output_dir", str(run), "--workers", "1", *action]
        for script, run in runs.items()
        for action in (["--eval_only"], ["--predict", str(moe.photos / "val")])
    ]
    output = fork([json.dumps(jobs)], script=PROGRAMS / "forked_workers.py")
    assert all(len(table(run / "predictions.csv")) == 9 for run in runs.values())
    assert output.count('"top1"') == 2 and "own data set: [2.0, 3.0]" in output


def test_ranks_wait_for_one_that_reads_or_works_for_long(tmp_path):
    output = fork([tmp_path], 2, script=PROGRAMS / "late.py")
    assert output.count("went on") == 2
