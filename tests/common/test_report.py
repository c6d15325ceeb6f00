"""report.html and the model card."""

import base64
import io
import re
import shutil
from html.parser import HTMLParser
from types import SimpleNamespace
from urllib.parse import unquote

import pytest
import torch
import yaml
from helpers import make_photos, picture, results, table
from markdown_it import MarkdownIt
from PIL import Image

from common.config import RunConfig
from common.files import write_csv
from common.run import outputs
from common.run.report import chart
from readers.samples import Files, Sample
from recipes.asr.transcripts import worst_transcripts
from recipes.moe import routing
from recipes.vision.figures import confusion, neighbours


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append((self.tags[-1][0] if self.tags else "", data))

    def inside(self, tag):
        return [text for own, text in self.texts if own == tag and text.strip()]

    def images(self):
        sources = [attributes["src"].split(",")[1] for tag, attributes in self.tags if tag == "img"]
        return [Image.open(io.BytesIO(base64.b64decode(source))).convert("RGB") for source in sources]


def report(out):
    page = Page((out / "report.html").read_text())
    assert not {"script", "link", "iframe"} & {tag for tag, _ in page.tags}
    for address in (attributes["href"] for tag, attributes in page.tags if tag == "a"):  # only to the videos
        assert address.startswith("./") and (out / unquote(address)).is_file() and "Clusters" in str(page.texts)
    assert all(attributes.get("src", "data:").startswith("data:") for _, attributes in page.tags)
    return page


FAILURES = ["Classes", "Most confident mistakes", "Confusion matrix"]


@pytest.mark.parametrize(
    ("name", "figures"),
    [
        ("recipe", ["Patch features", *FAILURES, "Nearest neighbours", "The student and its alternatives"]),
        ("contrast", ["Augmented pairs", *FAILURES, "Nearest neighbours"]),
        ("moe", ["Patches and their experts", *FAILURES]),
        ("av", [*FAILURES, "Clusters"]),
        ("asr", ["Worst transcripts"]),
        ("finetune", FAILURES),
        ("segment", ["Masks", "Classes"]),
    ],
)
def test_each_recipe_shows_its_results_and_describes_its_model(request, tmp_path, name, figures):
    recipe = request.getfixturevalue(name)
    page = report(recipe.run(tmp_path))
    if "Most confident mistakes" in figures and not table(tmp_path / "mistakes.csv"):
        figures = [title for title in figures if title != "Most confident mistakes"]
    assert page.inside("h2") == ["Scores", *figures, "Curves", "Settings"]
    assert (tmp_path / "classes.csv").exists() == ("Confusion matrix" in figures)
    metric, cells = next(iter(results(tmp_path)["initial"])), page.inside("td")
    assert cells[:3] == [metric, *(f"{results(tmp_path)[when][metric]:.3f}" for when in ("initial", "final"))]
    assert "loss" in page.inside("h3") and ("load/0.1" in page.inside("h3")) == (name == "moe")
    assert len(page.images()) >= 8 * (name not in ("asr", "finetune"))

    card = (tmp_path / "model/README.md").read_text()
    assert yaml.safe_load(re.search(r"```yaml\n(.*?)```", card, re.S)[1])["max_steps"] == 6
    assert re.search(rf"Training: `{recipe.photos.name}`, \d+ files", card) and str(tmp_path.parent) not in card
    sources = recipe.teachers[1:] if name in ("finetune", "segment") else recipe.teachers  # those start from the CNN
    assert all(f"- `{source.rsplit('/', 1)[1]}`" in card for source in sources)


def test_empty_sections_and_idle_settings_are_left_out(finetune, moe, tmp_path):
    flags = ["--max_steps", "none", "--epochs", 0, "--mode", "probe", "--backbone_rate", 1, "--min_crop", 0.5]
    page = report(finetune.run(tmp_path / "probe", *flags))
    assert not {"Curves", "Skipped files"} & set(page.inside("h2"))
    assert {"model", "mode", "min_crop", "epochs", "seed"} <= set(page.inside("b"))
    assert not {"dice", "zoom", "masks", "backbone_rate", "label_column"} & set(page.inside("b"))
    page = report(moe.run(tmp_path / "dense", "--experts", 1, "--top_k", 2, "--stop_at", 1))
    assert {"experts", "top_k", "epochs", "max_steps"} & set(page.inside("b")) == {"experts", "max_steps"}


def test_names_stay_text(contrast, tmp_path):
    data = make_photos(tmp_path / "data/<i>", 3)
    names = ["<b>x.jpg", "=1+1.jpg", '"><img src=x>.jpg', "$a^$ &amp;.jpg"]
    for seed, name in enumerate(names):
        picture(tmp_path / "val" / name, seed)
    (data / "red/<u>bad.jpg").write_text("no picture")
    write_csv(tmp_path / "val/metadata.csv", ["file", "mos"], [(f"./{n}", i) for i, n in enumerate(names)])
    rated = [(str(path.relative_to(data)), i) for i, path in enumerate(sorted(data.rglob("*.jpg")))]
    write_csv(data / "metadata.csv", ["file", "mos"], rated)
    flags = ["--data", data, "--val_data", tmp_path / "val", "--method", "reiqa", "--content_model", "none"]
    out = contrast.run(tmp_path / "<s>run", *flags)
    page = report(out)
    assert set(names) <= set(page.inside("figcaption")) and "Predicted and true quality" in page.inside("h2")
    assert page.inside("h1") == ["<s>run"] and any(text.endswith("<i>/red/<u>bad.jpg") for text in page.inside("td"))
    assert not {"u", "s"} & {tag for tag, _ in page.tags}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path / "val")
        contrast.run(out, "--predict", "=1+1.jpg", "--method", "reiqa")
    assert table(out / "predictions.csv")[0]["file"] == "'=1+1.jpg"


@pytest.mark.parametrize("name", ["a`b", "`[x](y)`", "```\n# <b>*x*"])
def test_a_folders_name_stays_text_in_the_model_card(tmp_path, name):
    (tmp_path / "model").mkdir()
    folder = str(tmp_path / name)
    run = SimpleNamespace(cfg=RunConfig(data=folder), dir=tmp_path, results={}, inputs={}, total_steps=1)
    run.exported_steps, run.export_dir = [1], tmp_path / "model"
    outputs.write_model_card(run, name, f"From {name}.", {name: 1.0}, "pass\n", sources=[folder])
    page = MarkdownIt().parse((tmp_path / "model/README.md").read_text().split("---\n", 2)[2])
    inline = [child for token in page for child in token.children or []]
    flat = " ".join(name.split())
    assert {child.type for child in inline} == {"text", "code_inline"}
    assert {flat, f"From {flat}."} <= {child.content for child in inline if child.type == "text"}
    assert [child.content for child in inline if child.type == "code_inline"] == ["folder", flat, flat, flat]
    assert sum(token.type == "fence" for token in page) == 3


def test_a_stopped_run_has_a_report_and_another_report_is_spared(moe, tmp_path):
    assert "stopped by --stop_at at step 3 of 6" in report(moe.run(tmp_path / "a", "--stop_at", 3)).inside("p")[0]
    out = shutil.copytree(tmp_path / "a", tmp_path / "b")
    (out / "report.html").write_text("mine")
    moe.run(out)
    assert (out / "report.html").read_text() == "mine" and "Finished" in (out / "report.plainloop.html").read_text()


def test_a_figure_that_fails_does_not_cost_the_run(moe, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("recipes.vision.figures.confusion", lambda *_: 1 / 0)
    assert results(moe.run(tmp_path))["finished"] and "lacks a figure: ZeroDivisionError" in capsys.readouterr().out


def test_the_confusion_matrix_has_true_classes_as_rows():
    page = Page(confusion(["a", "b"], torch.tensor([0, 0, 0, 1]), torch.tensor([0, 1, 1, 1])).body)
    assert [text for tag, text in page.texts if tag in ("td", "b")] == ["a", "1", "2", "b", "\xa0", "1"]


def test_transcripts_come_worst_first_with_their_differences():
    said, heard = ["a b c d", "One, two", "same"], ["a c d e", "won", "Same."]
    figure = worst_transcripts(["1.wav", "2.wav", "3.wav"], said, heard, [None] * 3)
    page = Page(figure.body)
    assert figure.caption.startswith("2 of 3") and page.inside("td")[:2] == ["2.wav", "2 in 2"]
    assert re.findall(r"<del>(.*?)</del>", figure.body)[-1] == "b" and re.findall("<ins>(.*?)<", figure.body) == [
        "won",
        "e",
    ]


def test_neighbours_are_the_nearest_others(tmp_path):
    samples = [Sample(picture(tmp_path / f"{i}.jpg").name, Files(str(tmp_path))) for i in range(4)]
    rows = {"index": torch.tensor([0, 2, 3]), "embedding": torch.tensor([[1.0, 0], [0, 2], [3, 4]])}
    assert Page(neighbours(samples, rows).body).inside("figcaption")[:3] == [
        "0.jpg",
        "0.60: 3.jpg",
        "0.00: 2.jpg",
    ]


def test_patches_are_tinted_in_place():
    choices = {"1": torch.tensor([[1, 0, 1, 0, 0]])}  # a class token, then a 2x2 grid
    figure = routing([Sample("x", Files(""))], torch.zeros(1, 3, 8, 8, dtype=torch.uint8), choices, 2)
    tinted = Page(figure.body).images()[1]
    assert [tinted.getpixel(xy)[0] > 100 for xy in [(0, 0), (7, 0), (0, 7), (7, 7)]] == [False, True, False, False]


@pytest.mark.parametrize("values", [[0, 0], [5, 5], [1e-9, 3e-9], [-2, 1e30], list(range(5000))])
def test_a_chart_keeps_any_values_inside_its_frame(values):
    page = Page(chart("x", {"x": list(enumerate(values))}))
    (line,) = [attributes["points"].split() for tag, attributes in page.tags if tag == "polyline"]
    points = [tuple(map(float, point.split(","))) for point in line]
    assert 2 <= len(points) <= 400 and all(0 < x < 340 and 0 < y < 200 for x, y in points)
    assert (points[-1][1] < points[0][1]) == (values[-1] > values[0]) and len(page.inside("text")) >= 4
