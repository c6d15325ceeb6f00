"""Every recipe on what CI lacks: a pretended CUDA device, a pretended MPS device, and FSDP2 on a CPU mesh."""

import json
import platform

import pytest
import torch
import transformers
from helpers import ROOT, TINY_CNN, ContrastRecipe, fork, results, rows
from recognisers import save_funasr, save_parakeet, save_whisper

from recipes.asr.models import load_recogniser

MOBILE = ["--projector", "linear", "--ridge_start", "--embedding", "auto", "--patches", "false", "--recrop", 0.5]
MOBILE += ["--start_size", 24, "--reuse", 2, "--reuse_buffer", 24, "--fill_buffer"]
RECIPES = ["distill", "contrast", "moe", "av", "asr", "segment"]
STEPS = 3


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.ViTConfig(image_size=32, patch_size=16, **sizes)
    transformers.ViTForImageClassification(config).save_pretrained(folder / "vit")  # it has no pooler
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder / "vit")
    return {"vit": folder / "vit", "whisper": save_whisper(folder / "whisper")}


@pytest.fixture
def train(recipe, contrast, moe, av, asr, finetune, segment, models, tmp_path):
    """Runs each case, by default all recipes. Returns what `programs/devices.py` saw of each."""
    recipes = {"distill": recipe, "contrast": contrast, "moe": moe, "av": av, "asr": asr, "whisper": asr}
    recipes |= {"finetune": finetune, "segment": segment}

    def run(hardware, precision, **cases):
        jobs = {}
        for name, extra in (dict.fromkeys(RECIPES, ()) | cases).items():
            kind = name.partition("_")[0]
            flags = ["--max_steps", STEPS, "--eval_every", 2, "--save_every", 0, "--export", "best"]
            flags += ["--teachers", models["vit"], recipe.teachers[1]] if kind == "distill" else []
            flags += ["--model", models["whisper"], "--data", asr.photos / "val"] if kind == "whisper" else []
            jobs[name] = recipes[kind].script.stem, recipes[kind].flags(tmp_path / name, *flags, *extra)
        for kind in RECIPES if hardware == "mps" else []:
            again = ["--output_dir", str(tmp_path / kind)]
            jobs[f"{kind}_resumed"] = jobs[kind][0], [*jobs[kind][1], "--max_steps", str(STEPS + 1)]
            jobs[f"{kind}_predicted"] = jobs[kind][0], [*again, "--predict", str(recipes[kind].photos / "val")]
        # As on a cluster's node: offline, and with nothing of transformers' kernels in the cache.
        env = {"ACCELERATE_MIXED_PRECISION": precision, "HF_HUB_OFFLINE": "1", "KERNELS_CACHE": str(tmp_path)}
        arguments, script = [hardware, tmp_path, json.dumps(jobs)], ROOT / "tests/programs/devices.py"
        output = fork(arguments, 2 if hardware == "fsdp" else 1, script=script, env=env | {"USE_HUB_KERNELS": None})
        seen = {name: json.loads((tmp_path / f"{name}.json").read_text()) for name in jobs}
        assert not (errors := [f"{name}: {each['error']}" for name, each in seen.items() if each["error"]]), "".join(
            errors
        )
        assert output.count(f", {precision.replace('no', 'fp32')}") >= len(jobs)
        assert "is not finite" not in output  # an overflow under fp16 is routine, and no sign of divergence
        seen = {name: each for name, each in seen.items() if not name.endswith(("_resumed", "_predicted"))}
        for name, each in seen.items():
            assert each["places"] == ["shards" if hardware == "fsdp" else hardware], name
            assert results(tmp_path / name)["finished"] and rows(tmp_path / name)[STEPS]["loss"] > 0, name
            assert results(tmp_path / name)["exported_step"] == 2, name
        return seen

    return run


def assert_computed_in(seen, dtype):
    for name, each in seen.items():
        assert len(each["training"]) > 5, name
        for phase in ("training", "evaluation"):
            wrong = {layer: kinds for layer, kinds in each[phase].items() if kinds != [dtype] and "router" not in layer}
            assert not wrong, f"{name}, in {phase}"
            assert all(kinds == ["float32"] for layer, kinds in each[phase].items() if "router" in layer)


def assert_only_the_overflow_was_skipped(seen):
    for name, each in seen.items():
        assert (each["changed"][1:], each["scale"]) == ([False, True], [1, 0.5, 1]), name


def test_cuda_in_bf16(train):
    seen = train(
        "cuda",
        "bf16",
        distill=["--standardize", "phi_s", "--reuse", 2, "--gradient_checkpointing"],
        contrast=["--method", "infomin"],
        asr=["--deterministic", "--time_warp", 2],
        whisper=["--time_warp", 2],
        segment=["--deterministic"],
        finetune=["--class_weights", 1],
    )
    assert_computed_in(seen, "bfloat16")
    assert all(all(each["changed"][1:]) for each in seen.values())


def test_sense_voice_repeats_on_cuda(asr, tmp_path):
    pytest.importorskip("funasr")
    model = save_funasr(tmp_path / "model", "SenseVoiceSmall", ["do", "re", "mi", "fa", "so", "la", "ti"])
    jobs = {"run": ["train_asr", asr.flags(tmp_path / "run", "--model", model, "--deterministic", "--max_steps", 2)]}
    fork(["cuda", tmp_path, json.dumps(jobs)], script=ROOT / "tests/programs/devices.py")
    assert not (error := json.loads((tmp_path / "run.json").read_text())["error"]), error


def test_cuda_in_fp16_recovers_from_an_overflow(train):
    seen = train(
        "cuda",
        "fp16",
        distill=["--clip_grad", 1, "--grad_accum", 2, "--deterministic"],
        contrast=["--method", "mocov3", "--optimizer", "lars", *ContrastRecipe.VIT],
        moe=["--balance", "bias", "--top_k", 2],
        av=["--optimizer", "sgd"],
    )
    assert_computed_in(seen, "float16")
    assert_only_the_overflow_was_skipped(seen)


def test_apple_silicon_trains_resumes_and_predicts(train):
    seen = train(
        "mps",
        "no",
        distill=["--standardize", "phi_s"],
        distill_adapted=[*TINY_CNN, "--projector", "linear", "--ridge_start", "--embedding", "projector"],
        distill_mobile=[*TINY_CNN, *MOBILE],
        contrast=["--method", "pirl"],
        contrast_quality=["--method", "reiqa"],
        moe=["--workers", 1],
        finetune=[],
    )
    assert_computed_in(seen, "float32")


def test_fsdp_in_bf16(train, tmp_path):
    twice = ["--gradient_checkpointing"]
    assert_computed_in(train("fsdp", "bf16", moe=["--experts", 1], whisper=twice, finetune=twice), "bfloat16")
    checkpoint = tmp_path / f"moe/checkpoints/step-{STEPS}"
    first, second = (
        sum(x.stat().st_size for x in checkpoint.glob(f"*[lr]{end}.safetensors")) for end in ("", ".rank1")
    )
    assert first == pytest.approx(second, rel=0.3), "each rank holds and saves half of the state"


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="sets options of glibc")
@pytest.mark.parametrize("runs", [1, pytest.param(25, marks=pytest.mark.long)])
def test_no_group_has_two_threads_and_no_buffer_is_used_once_it_is_freed(runs, asr, models, tmp_path):
    """Whisper under FSDP, with a save beside each step. glibc unmaps or overwrites what is freed."""
    flags = ["--model", models["whisper"], "--data", asr.photos / "val", "--gradient_checkpointing", "--max_steps", 2]
    flags += ["--language", "en", "--save_every", 1]
    jobs = {str(n): ["train_asr", asr.flags(tmp_path / str(n), *flags)] for n in range(runs)}
    env = {"ACCELERATE_MIXED_PRECISION": "bf16", "MALLOC_SET_BY_THE_TEST": "1"}  # so that the run leaves malloc alone
    fork(["fsdp", tmp_path, json.dumps(jobs)], 2, script=ROOT / "tests/programs/threads.py", env=env)
    assert all(results(tmp_path / name)["finished"] for name in jobs)


def test_fsdp_in_fp16_recovers_from_an_overflow(train):
    seen = train(
        "fsdp", "fp16", moe=["--experts", 1], distill=["--clip_grad", 1, "--grad_accum", 2], contrast=ContrastRecipe.VIT
    )
    assert_computed_in(seen, "float16")
    assert_only_the_overflow_was_skipped(seen)


def test_no_layer_is_dropped_where_a_nested_configuration_says_so(tmp_path):
    """DDP would wait for ever for the gradients of a dropped layer."""
    model = load_recogniser(save_parakeet(tmp_path / "model"))[0].train()
    model(input_features=torch.randn(2, 64, 80)).logits.sum().backward()
    assert all(p.grad is not None for p in model.encoder.layers.parameters())
