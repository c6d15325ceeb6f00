"""Masks as people store them: where they lie, what their values mean, and the file that names the classes."""

import random
import tarfile
import zipfile

import numpy as np
import pytest
from helpers import ROOT, call, scene, table
from PIL import Image

from common.config import parse
from common.errors import UsageError
from recipes.finetune.class_file import read_class_file
from recipes.finetune.legend import write_mask
from recipes.finetune.segmentation import MaskedCrop, MaskSet, with_masks
from train_finetune import Config, load_data

COLOURS = np.zeros((256, 3), np.uint8)
COLOURS[[1, 2, 255]] = (0, 128, 0), (128, 0, 0), (224, 224, 192)
FILES = [(split, number) for split in ("train", "val") for number in range(3)]  # the splits share their names


def seed(split, number):
    return number + 10 * (split == "val")


def write(root, picture="{}/images/{}.jpg", mask="{}/masks/{}.png", convert=lambda mask: mask):
    for split, number in FILES:
        image, classes = scene(seed(split, number))
        for pattern, content in [(picture, image), (mask, convert(classes))]:
            path = root / pattern.format(split, number)
            path.parent.mkdir(parents=True, exist_ok=True)
            content.save(path)
    return root


def read(source, *flags):
    """The legend, and the masks of training and then of validation."""
    splits, legend, _ = load_data(parse(Config, ["--task", "segment", "--data", str(source), *map(str, flags)]))
    assert (len(splits.train), len(splits.val), splits.missing) == (3, 3, {})
    masks = MaskSet(splits.train + splits.val, lambda _, mask: mask, legend)
    return legend, np.stack([masks[i] for i in range(6)])


def expected(classes=(0, 1, 2, -1)):
    """What is to become of the values 0, 1, 2 and 255."""
    masks = np.stack([np.asarray(scene(seed(*file))[1]) for file in FILES])
    return np.array(classes)[masks.clip(max=3)]


@pytest.mark.parametrize(
    ("picture", "mask", "flags"),
    [
        ("{}/images/{}.jpg", "{}/masks/{}.png", []),
        ("images/{}/{}.jpg", "annotations/{}/{}.png", []),
        ("seg_data/{}/imgs/A {}.JPG", "seg_data/{}/labels/a_{}_mask.png", []),
        ("{}/{}.png", "{}annot/{}.png", []),
        ("{}/{}.png", "{}_labels/{}_L.png", []),
        ("{}_images/{}.jpg", "{}_masks/{}.png", []),
        ("{}/{}_sat.jpg", "{}/{}_mask.png", []),
        ("{}/image_{}.png", "{}/mask_{}.png", []),
        ("leftImg8bit/{}/ulm/ulm_{}_leftImg8bit.png", "gtFine/{}/ulm/ulm_{}_gtFine_labelIds.png", []),
        ("{}/Fotos/{}.jpg", "{}/Umrisse/{}.png", ["--masks", "Umrisse"]),
        ("{}/{}.jpg", "{}/{}-outline.png", ["--masks", "outline"]),
    ],
)
def test_folders(tmp_path, picture, mask, flags):
    assert (read(write(tmp_path, picture, mask), *flags)[1] == expected()).all()


@pytest.mark.parametrize(
    "text",
    [
        "file_name,mask\n{}",
        "\ufeffImage;Label\r\n{}",
        "photo_file,segmentation_path\n{}",
        "{}",
    ],
)
def test_a_manifests_column(tmp_path, text):
    write(tmp_path, "{}/a/{}.jpg", "{}/b/x{}.png")
    lines = "".join(f"{split}/a/{number}.jpg,{split}\\b\\x{number}.png\n" for split, number in FILES)
    (tmp_path / "labels.csv").write_text(text.format(lines.replace(",", ";") if ";" in text else lines))
    assert (read(tmp_path / "labels.csv")[1] == expected()).all()


@pytest.mark.parametrize("header", ["file_name,mask_file_name", "file_name,unused"])
def test_metadata_with_and_without_a_column(tmp_path, header):
    write(tmp_path)
    for split in ("train", "val"):
        lines = [f"images/{i}.jpg,{f'masks/{i}.png' if 'mask' in header else 'x'}" for i in range(3)]
        (tmp_path / split / "metadata.csv").write_text("\n".join([header, *lines]))
    assert (read(tmp_path)[1] == expected()).all()


def test_parquet_tars_and_a_zip(tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    data = write(tmp_path / "data")
    for folder in ("parquet", "tars"):
        (tmp_path / folder).mkdir()
    for split in ("train", "val"):
        files = {"annotation": sorted(data.glob(f"{split}/masks/*")), "image": sorted(data.glob(f"{split}/images/*"))}
        cells = {name: [{"bytes": f.read_bytes(), "path": f.name} for f in each] for name, each in files.items()}
        pq.write_table(pa.table(cells), tmp_path / f"parquet/{split}.parquet")
        with tarfile.open(tmp_path / f"tars/{split}-0.tar", "w") as tar:
            for number, (mask, image) in enumerate(zip(*files.values(), strict=True)):
                tar.add(image, f"{number}.jpg")
                tar.add(mask, f"{number}.mask.png")
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        for file in data.rglob("*.*"):
            archive.write(file, file.relative_to(tmp_path))
    for source in ("parquet", "tars", "data.zip"):
        assert (read(tmp_path / source)[1] == expected()).all(), source


def test_two_kinds_of_mask_need_the_flag(tmp_path):
    write(tmp_path, "JPEGImages/{}/{}.jpg", "SegmentationClass/{}/{}.png")
    write(tmp_path, "JPEGImages/{}/{}.jpg", "SegmentationObject/{}/{}.png", lambda mask: mask.point(lambda _: 9))
    with pytest.raises(UsageError, match=r"could be any of .* with --masks"):
        read(tmp_path)
    assert (read(tmp_path, "--masks", "SegmentationClass")[1] == expected()).all()
    with pytest.raises(UsageError, match="found no masks for"):
        read(tmp_path / "JPEGImages")


def test_a_mask_that_fits_two_pictures_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"masks/0.png could be the mask of any of train/0.jpg, val/0.jpg"):
        read(write(tmp_path, "{}/{}.jpg", "masks/{1}.png"))


def test_the_listing_pairs_no_picture_with_another_splits_mask(tmp_path):
    data = write(tmp_path / "data")
    (data / "train/masks/1.png").unlink()
    (data / "test/images").mkdir(parents=True)
    scene(0)[0].save(data / "test/images/9.jpg")
    call("--task", "segment", "--data", data, "--list_data", tmp_path / "list.csv", script=ROOT / "train_finetune.py")
    listed = [(row["split"], row["mask"].removeprefix(f"{data}/")) for row in table(tmp_path / "list.csv")]
    assert listed[:3] == [("train", "train/masks/0.png"), ("train", ""), ("train", "train/masks/2.png")]
    assert listed[3:] == [*(("val", f"val/masks/{i}.png") for i in range(3)), ("unused", "")]


def in_colour(mask):
    return Image.fromarray(COLOURS[np.asarray(mask)])


def with_palette(mask):
    mask.putpalette(COLOURS.tobytes())
    return mask


def optimised(mask):
    """With a palette of its own."""
    shown, order = np.asarray(mask.convert("RGB")), random.sample(range(4), 4)
    colours, index = np.unique(shown.reshape(-1, 3), axis=0, return_inverse=True)
    image = Image.fromarray(np.argsort(order)[index].reshape(shown.shape[:2]).astype(np.uint8))
    image.putpalette(colours[order].tobytes())
    return image


def transparent(mask):
    colours = np.where(np.asarray(mask)[..., None] == 0, 77, COLOURS[np.asarray(mask)]).astype(np.uint8)
    return Image.fromarray(np.dstack([colours, 255 * (np.asarray(mask) > 0).astype(np.uint8)]))


def mapped(*values):
    return lambda mask: Image.fromarray(np.array(values, np.uint8)[np.asarray(mask).clip(max=3)])


@pytest.mark.parametrize(
    ("convert", "flags", "classes", "numbers"),
    [
        (with_palette, [], (0, 1, 2, -1), [0, 1, 2]),
        (lambda mask: mask.convert("RGB"), [], (0, 1, 2, -1), [0, 1, 2]),
        (lambda mask: mask.convert(random.choice(["L", "RGB", "P", "LA"])), [], (0, 1, 2, -1), [0, 1, 2]),
        (optimised, [], (0, 1, 2, -1), [0, 1, 2]),
        (in_colour, [], (0, 1, 2, 3), [0, 1, 2, 3]),
        (in_colour, ["--ignore", "#E0E0C0"], (0, 1, 2, -1), [0, 1, 2]),
        (transparent, ["--ignore", "e0e0c0"], (0, 1, 2, -1), [0, 1, 2]),
        (lambda mask: optimised(in_colour(mask)), ["--ignore", "e0e0c0"], (0, 1, 2, -1), [0, 1, 2]),
        (
            lambda mask: Image.fromarray(np.asarray(mask) * np.uint16(200)),
            ["--ignore", 51000],
            (0, 1, 2, -1),
            [0, 200, 400],
        ),
        (mapped(1, 2, 3, 0), ["--ignore", 0], (0, 1, 2, -1), [1, 2, 3]),
        (mapped(0, 1, 2, 255), ["--ignore", "none"], (0, 1, 2, 3), [0, 1, 2, 255]),
        (mapped(0, 255, 255, 0), [], (0, 1, 1, 0), [0, 255]),
        (lambda mask: mapped(0, 255, 255, 0)(mask).convert("1"), [], (0, 1, 1, 0), [0, 255]),
        (mapped(0, 128, 255, 0), [], (0, 1, 2, 0), [0, 128, 255]),
    ],
)
def test_values(tmp_path, convert, flags, classes, numbers):
    legend, masks = read(write(tmp_path, convert=convert), *flags)
    assert (masks == expected(classes)).all() and legend.numbers == numbers


def test_jpeg_masks_are_read_if_they_have_two_classes(tmp_path):
    assert (read(write(tmp_path / "two", mask="{}/masks/{}.jpg", convert=white_square))[1].sum(axis=(1, 2)) == 81).all()
    with pytest.raises(UsageError, match="is a JPEG"):
        read(write(tmp_path / "more", mask="{}/masks/{}.jpg", convert=mapped(0, 100, 200, 0)))


def white_square(mask):
    square = np.zeros_like(mask)
    square[11:20, 11:20] = 255
    return Image.fromarray(square)


@pytest.mark.parametrize(
    ("convert", "text", "classes", "names"),
    [
        (mapped(0, 1, 2, 255), "a\nb\nc\nunseen\n", (0, 1, 2, -1), "a b c unseen"),
        (mapped(1, 2, 3, 255), "a\nb\nc\n", (0, 1, 2, -1), "a b c"),
        (mapped(0, 1, 2, 3), "a\nb\nc\nVoid\n", (0, 1, 2, -1), "a b c"),
        (mapped(0, 255, 255, 0), "a\nb\n", (0, 1, 1, 0), "a b"),
        (mapped(7, 3, 255, 7), "7 a\n3 b\n255 c\n", (1, 0, 2, 1), "b a c"),
        (in_colour, "c 128 0 0\na 0 0 0\nb 0 128 0\nvoid 224 224 192\n", (1, 2, 0, -1), "c a b"),
        (with_palette, "c 128 0 0\na 0 0 0\nb 0 128 0\nvoid 224 224 192\n", (1, 2, 0, -1), "c a b"),
        (mapped(0, 1, 2, 255), "a 0 0 0\nb 0 128 0\nc 128 0 0\n", (0, 1, 2, -1), "a b c"),
    ],
)
def test_a_class_file_names_them(tmp_path, convert, text, classes, names):
    (write(tmp_path, convert=convert) / "classes.txt").write_text(text)
    legend, masks = read(tmp_path)
    assert legend.names == names.split() and (masks == expected(classes)).all()


def test_values_that_most_masks_have_and_the_file_lacks_are_refused(tmp_path):
    (write(tmp_path) / "classes.txt").write_text("0 a\n1 b\n")
    with pytest.raises(UsageError, match=r"masks/0.png holds 2, which .*classes.txt does not list"):
        read(tmp_path)
    with pytest.raises(UsageError, match="--ignore 'sky' fits nothing"):
        read(tmp_path, "--ignore", "sky")


@pytest.mark.parametrize(
    ("name", "content", "entries"),
    [
        ("a.txt", "\ufeffStraße\r\n\r\ntraffic light \r\n".encode("utf-16-le"), [("Straße",), ("traffic light",)]),
        ("a.txt", b"red\ngreen\n", [("red",), ("green",)]),
        ("a.txt", b"healthy\ngrade 1\ngrade 2\n", [("healthy",), ("grade 1",), ("grade 2",)]),
        ("a.txt", b"grade 1\ngrade 2\n", [("grade 1",), ("grade 2",)]),
        ("a.txt", b"0: sky\n4: traffic light\n", [("sky", 0), ("traffic light", 4)]),
        ("a.csv", b"Pixel Value;Class\n0;sky\n4;road\n;\n", [("sky", 0), ("road", 4)]),
        ("a.csv", b'name,r,g,b\nsky, 0, 0, 255\n"road",1,2,3\n', [("sky", None, 255), ("road", None, 0x010203)]),
        (
            "a.txt",
            b"# label:color_rgb:parts\nsky:0,0,255::\nroad:1,2,3::\n",
            [("sky", None, 255), ("road", None, 0x010203)],
        ),
        ("a.csv", b",name,r,g,b\n0,red,255,0,0,\n1,b,0,0,1,a note\n", [("red", None, 0xFF0000), ("b", None, 1)]),
        ("a.csv", b"name|b|g|r\nsky|255|0|0\nroad|3|2|1\n", [("sky", None, 255), ("road", None, 0x010203)]),
        ("a.txt", b"#0000ff sky\n#010203 road\n", [("sky", None, 255), ("road", None, 0x010203)]),
        ("a.json", b'{"0": "sky", "4": "road"}', [("sky", 0), ("road", 4)]),
        ("a.json", b'{"sky": 0, "road": 4}', [("sky", 0), ("road", 4)]),
    ],
)
def test_class_files(tmp_path, name, content, entries):
    (tmp_path / name).write_bytes(content)
    assert read_class_file(tmp_path / name, None) == [(*entry, None, None)[:3] for entry in entries]


def test_a_class_file_in_windows_1252_needs_the_flag(tmp_path):
    (tmp_path / "a.txt").write_bytes("Straße\nred\n".encode("cp1252"))
    with pytest.raises(UsageError, match="--encoding cp1252"):
        read_class_file(tmp_path / "a.txt", None)
    assert read_class_file(tmp_path / "a.txt", "cp1252") == [("Straße", None, None), ("red", None, None)]


def test_a_written_mask_holds_numbers_and_shows_colours(tmp_path):
    write_mask(tmp_path / "a.png", np.array([[1, 0]]), [0xFF0000, 0x0000FF])
    assert np.asarray(Image.open(tmp_path / "a.png")).tolist() == [[1, 0]]
    assert np.asarray(Image.open(tmp_path / "a.png").convert("RGB")).tolist() == [[[0, 0, 255], [255, 0, 0]]]
    write_mask(tmp_path / "b.png", np.array([[300, 0]]), [])
    assert np.asarray(Image.open(tmp_path / "b.png")).tolist() == [[300, 0]]


def test_a_crop_keeps_the_picture_and_its_mask_aligned():
    """Padding is black, and ignored."""
    shown = np.array([(30, 30, 60), (220, 30, 30), (30, 200, 30), (0, 0, 0)])
    for number in range(40):
        _, mask = scene(number, (random.randint(40, 200), random.randint(40, 200)))
        classes = np.where(np.asarray(mask) == 255, 0, mask).astype(np.int32)
        item = MaskedCrop(random.randint(96, 200), 96, zoom=2.0, flip=True, jitter=0.0)(
            Image.fromarray(shown[classes].astype(np.uint8)), classes
        )
        nearest = np.abs(item["pixels"].permute(1, 2, 0).numpy()[..., None, :] - shown).sum(axis=-1).argmin(axis=-1)
        assert (nearest == item["label"].numpy() % 4).mean() > 0.97


@pytest.mark.parametrize(
    "text",
    [
        "Our classes\n\nname,r,g,b\nsky,0,0,0\nwall 2,128,0,1\n",
        "sep=;\nBlue;Green;Red;Note;Name\n0,0;0;0;checked;sky\n1;0;1,28E+02;;wall 2\n",
        '```csv\n,name,r,g,b\n0,sky,0.0,0.0,0.0\n1,"wall 2",128.0,0.0,1.0\n```\n',
    ],
)
def test_a_table_of_colours_as_a_spreadsheet_saves_it(tmp_path, text):
    (tmp_path / "class_dict.csv").write_text(text)
    assert read_class_file(tmp_path / "class_dict.csv", None) == [("sky", None, 0), ("wall 2", None, 0x800001)]


@pytest.mark.parametrize("header", ["name,r,g,b\n", ""])
@pytest.mark.parametrize("line", ["wall,128,,0", "wall,300,0,0", "wall,n/a,0,0"])
def test_a_line_without_its_colour_is_refused_by_name(tmp_path, header, line):
    (tmp_path / "class_dict.csv").write_text(f"{header}sky,0,0,0\n{line}\n")
    with pytest.raises(UsageError, match=line):
        read_class_file(tmp_path / "class_dict.csv", None)


def voc(root, pictures="JPEGImages", masks="SegmentationClass", lists="ImageSets/Segmentation", row="{}"):
    """With a picture that has no mask, and that no list names."""
    write(root, pictures + "/{}{}.jpg", masks + "/{}{}.png")
    scene(0)[0].save(root / pictures / "other.jpg")
    (root / lists).mkdir(parents=True, exist_ok=True)
    for name, wanted in [("train", ["train"]), ("val", ["val"]), ("trainval", ["train", "val"])]:
        lines = [row.format(f"{split}{number}") for split, number in FILES if split in wanted]
        (root / lists / f"{name}.txt").write_text("\n".join(lines))
    return root


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"lists": ""},
        {"pictures": "images", "masks": "annotations/trimaps", "lists": "annotations", "row": "{} 1 2 1"},
        {"pictures": "images", "masks": "masks", "lists": "masks", "row": "{}.jpg"},
    ],
    ids=["voc", "at the top", "above the masks", "among the masks"],
)
def test_splits_as_lists_of_names(tmp_path, layout):
    assert (read(voc(tmp_path, **layout))[1] == expected()).all()
    splits = load_data(parse(Config, ["--task", "segment", "--data", str(tmp_path)]))[0]
    assert all(sample.name.endswith(".jpg") for sample in splits.train)
    assert [sample.name.rpartition("/")[2] for sample in splits.unused] == ["other.jpg"]


def test_lists_for_other_tasks_and_lists_as_flags(tmp_path):
    lists = voc(tmp_path) / "ImageSets/Segmentation"
    (tmp_path / "ImageSets/Main").mkdir()
    (tmp_path / "ImageSets/Main/train.txt").write_text("val0\nother\n")
    (tmp_path / "ImageSets/Main/val.txt").write_text("train0\n")
    assert (read(tmp_path)[1] == expected()).all()
    assert (read(lists / "train.txt", "--val_data", lists / "val.txt", "--files_dir", tmp_path)[1] == expected()).all()


def test_a_picture_is_never_its_own_mask(tmp_path):
    write(tmp_path)
    for text in ["file\ntrain/masks/0.png\ntrain/masks/1.png\n", "file,mask\ntrain/masks/0.png,train/masks/0.png\n"]:
        (tmp_path / "list.csv").write_text(text)
        with pytest.raises(UsageError, match=r"but is a mask|as its own mask"):
            read(tmp_path / "list.csv")


def test_previews_of_masks_are_left_out(tmp_path):
    write(tmp_path, "JPEGImages/{}/{}.jpg", "SegmentationClass/{}/{}.png")
    write(tmp_path, "SegmentationClassVisualization/{}/{}.jpg", "SegmentationClass/{}/{}.png")
    assert (read(tmp_path)[1] == expected()).all()


def test_masks_that_are_named_like_no_picture(tmp_path):
    with pytest.raises(
        UsageError, match=r"6 files .* such as masks/task-0-.*images/train0.jpg\. Each picture needs one"
    ):
        read(write(tmp_path, "images/{}{}.jpg", "masks/task-{1}-{0}-sky.png"))


def test_a_class_file_in_each_split(tmp_path):
    for split in ("train", "val"):
        (write(tmp_path) / split / "_classes.csv").write_text("Pixel Value, Class\n0, sky\n1, road\n2, car\n")
    assert read(tmp_path)[0].names == ["sky", "road", "car"]
    (tmp_path / "val/_classes.csv").write_text("Pixel Value, Class\n0, sky\n1, car\n2, road\n")
    with pytest.raises(UsageError, match="they differ"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("values", "names", "flags", "wanted"),
    [
        ((1, 2, 3, 0), "a b c", ["--ignore", 0], {1: "a", 2: "b", 3: "c"}),
        ((0, 1, 2, 3), "a b c", ["--ignore", 3], {0: "a", 1: "b", 2: "c"}),
        ((1, 3, 3, 1), "a b c", [], {1: "a", 2: "b", 3: "c"}),
        ((1, 2, 2, 1), "background b c", [], {0: "background", 1: "b", 2: "c"}),
        ((1, 2, 3, 0), "a b c", [], None),
        ((1, 2, 2, 1), "a b c", [], None),
        ((0, 1, 2, 0), "a b c", ["--ignore", 0], None),
    ],
)
def test_bare_names_count_from_where_the_masks_show(tmp_path, values, names, flags, wanted):
    (write(tmp_path, convert=mapped(*values)) / "classes.txt").write_text(names.replace(" ", "\n"))
    if wanted:
        legend, _ = read(tmp_path, *flags)
        assert dict(zip(legend.values, legend.names, strict=True)) == wanted
    else:
        with pytest.raises(UsageError, match="may start at 0 or at 1"):
            read(tmp_path, *flags)


def test_a_title_above_bare_names_shifts_none(tmp_path):
    (write(tmp_path) / "classes.txt").write_text("My classes\nbackground\ncat\ndog\n")
    with pytest.raises(UsageError, match="'My classes' may be a title"):
        read(tmp_path)


def test_a_last_class_in_one_mask_shifts_no_name(tmp_path):
    (write(tmp_path) / "classes.txt").write_text("sky\nroad\ncar\n")
    mapped(0, 1, 2, 3)(scene(0)[1]).save(tmp_path / "train/masks/0.png")
    with pytest.raises(UsageError, match="both 0 and 3"):
        read(tmp_path)


NUMBERED = [("sky", 1, None), ("road, route", 4, None)]


@pytest.mark.parametrize(
    ("text", "entries"),
    [
        ("building, edifice\nsky\n", [("building, edifice",), ("sky",)]),
        ("bottle\nlabel\ncap\nTotal\n", [("bottle",), ("label",), ("cap",)]),
        ("Class\nbuilding, edifice\nsky\n", [("building, edifice",), ("sky",)]),
        ("label,#0000ff\ncap,#000001\n", [("label", None, 255), ("cap", None, 1)]),
        ("-1 ignore\n1 sky\n4 wall 2\n", [("ignore", -1), ("sky", 1), ("wall 2", 4)]),
        ("sky 1\nroad, route 4\n", NUMBERED),
        ("sky (1)\nroad, route (4)\n", NUMBERED),
        ("names:\nClass 1: sky # above\nClass 4: road, route\n", NUMBERED),
        ("1-sky\n4-road, route\n", NUMBERED),
        ("id,category,object\n1,thing,hat\n2,thing,total\n", [("hat", 1), ("total", 2)]),
        ("name,label_int,color\nsky,4,#0000ff\nroad,1,#000001\n", [("sky", 4, 255), ("road", 1, 1)]),
        ("4 sky 0 0 255 255\n1 road 0 0 1 255\n", [("sky", 4, 255), ("road", 1, 1)]),
        ("10 cent\n20 cent\n1 euro\n", [("10 cent",), ("20 cent",), ("1 euro",)]),
        ("id name\n1. sky\n4. road, route\n", NUMBERED),
        ('1,sky,blue\n4,"road, route",grey\n', NUMBERED),
        ('id,name,description\n1,sky,blue\n4,"road, route",\nTotal,2,\n', NUMBERED),
        ("Idx\tRatio\tTrain\tVal\tName\n1\t0.17\t11\t3\tsky\n4\t0.3\t10\t2\troad, route\n", NUMBERED),
        ("Our classes\n\nPixels;Label;Class ID\n500;sky;1,0\n;;\n20;road, route;4,0\n520;Total;\n", NUMBERED),
        ('class,name\n1,sky\nclass,name\n4,"road, route"\n', NUMBERED),
        (',name\n0,sky\n1,"road"\n', [("sky",), ("road",)]),
    ],
)
def test_stated_numbers_are_kept_and_no_name_is_lost(tmp_path, text, entries):
    (tmp_path / "a.csv").write_text(text)
    assert read_class_file(tmp_path / "a.csv", None) == [(*entry, None, None)[:3] for entry in entries]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("background\n2 sky\n4 road\n", "'background' has no number"),
        ("id,name\n1,sky\n,road\n3,car\n", "',road' does not fit"),
        ("name,id,trainId\nsky,23,10\nroad,7,0\n", "id, trainid"),
        ("name,rank\nsky,7\nroad,3\n", "values of rank"),
        ("name,rank,r,g,b\nsky,7,0,0,1\nroad,3,0,0,2\n", "values of rank"),
        ("the 4 sky\nthe 1 road\n", "not first or last"),
        ("0 sky\n0 road\n", "the same number"),
        ("My classes\n\nsky\nroad\n", "may be a title"),
        ("".join(f"class{i}\n" for i in range(50_000)), "limit of 20,000 lines"),
        ("sky\n" + "a 1 " * 30_000, "limit of 1,000 characters"),
    ],
    ids=range(10),
)
def test_a_class_file_that_could_be_misread_is_refused(tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(UsageError, match=message):
        read_class_file(tmp_path / "a.csv", None)


def test_an_edit_of_the_same_size_changes_the_facts(tmp_path):
    def facts():
        return load_data(parse(Config, ["--task", "segment", "--data", str(tmp_path)]))[0].fingerprints()[0]

    write(tmp_path, mask="{}/masks/{}.tif", convert=mapped(0, 255, 255, 0))
    before = facts()
    write(tmp_path, mask="{}/masks/{}.tif", convert=mapped(255, 0, 0, 255))
    assert [name for name, value in facts().items() if value != before[name]] == ["pixels in its masks"]


def test_a_run_of_an_earlier_release_keeps_its_legend(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "recipes.finetune.segmentation.stored_settings", lambda _: {"ignore": ["auto"], "classes": None}
    )
    cfg = parse(Config, ["--task", "segment", "--data", str(write(tmp_path))])
    splits = load_data(cfg)[0]
    saved = {name: value for name, value in splits.fingerprints()[0].items() if name != "pixels in its masks"}
    (tmp_path / "classes.txt").write_text("a\nb\n")  # which a new run is refused for
    assert with_masks(cfg, splits.whole, None, ["auto"], saved).fingerprints()[0] == saved
    for class_file, ignore in [(None, ["0"]), (str(tmp_path / "classes.txt"), ["auto"])]:
        with pytest.raises(UsageError, match="began with another --ignore or --classes"):
            with_masks(cfg, splits.whole, class_file, ignore, saved)
