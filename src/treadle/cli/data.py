"""`treadle new` and `treadle pack`: the commands that start from a user's data."""

import argparse
import contextlib
import re
import shlex
from pathlib import Path
from typing import Any

from treadle.core import seeds
from treadle.core.errors import ConfigError, DataError
from treadle.data import ImageFolder, pack
from treadle.recipes import new
from treadle.training.recipe import load_function

_TABLE_FLAGS = ("exclude", "categorical", "numeric", "fill", "delimiter", "decimal", "encoding", "header", "sheet")
_FLAGS_BY_SOURCE = {
    "images": ("labels", "columns", "pretrained"),
    "table": ("target", *_TABLE_FLAGS),
    "text": ("field", "encoding"),
}


def describe_new(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, nargs="?", default=Path("recipe.py"), help="default: recipe.py")
    data = parser.add_mutually_exclusive_group()
    data.add_argument("--images", type=Path, metavar="DIR", help="a folder with a folder of images for each class")
    data.add_argument("--table", type=Path, metavar="FILE", help="a CSV, TSV, Excel, Parquet or JSON Lines file")
    data.add_argument("--text", type=Path, metavar="FILE", help="lines of text or JSON, for a language model")
    images = parser.add_argument_group("with --images")
    _describe_labels(images)
    text = f"fine-tune a pretrained network, by its name in timm (default: {new.BACKBONE})"
    images.add_argument("--pretrained", nargs="?", const=new.BACKBONE, metavar="NAME", help=text)
    table = parser.add_argument_group("with --table")
    table.add_argument("--target", metavar="COLUMN", help="the column to predict")
    for name, text in {"exclude": "to leave out", "categorical": "of categories", "numeric": "of numbers"}.items():
        table.add_argument(f"--{name}", nargs="+", action="extend", metavar="COLUMN", help=f"columns {text}")
    table.add_argument("--fill", type=_number_or_word, metavar="VALUE", help="for missing numbers; or mean, median")
    for name in ("delimiter", "decimal", "encoding"):
        table.add_argument(f"--{name}", help="default: detected from the file")
    table.add_argument("--header", nargs="+", metavar="ROW|NAME", help="the row with the columns' names, or the names")
    table.add_argument("--sheet", metavar="NAME", help="of a workbook (default: the one that has the target)")
    parser.add_argument_group("with --text").add_argument("--field", help="the key of the text in JSON (default: text)")


def run_new(options: argparse.Namespace) -> None:
    given = {name for name, value in vars(options).items() if value is not None}
    allowed = {name for kind in given & set(_FLAGS_BY_SOURCE) for name in _FLAGS_BY_SOURCE[kind]}
    for kind, names in _FLAGS_BY_SOURCE.items():
        if misplaced := (given & set(names)) - allowed:
            raise ConfigError(f"--{min(misplaced)} goes with --{kind}.")
    if options.table and options.target is None:
        raise ConfigError("--table needs --target COLUMN, the column to predict.")
    if options.header and len(options.header) == 1 and options.header[0].isdecimal():
        options.header = int(options.header[0])
    path = new.free_path(options.path)
    try:
        new.write(path, _recipe_for(options))
    except DataError as error:  # its remedy is in terms of a dataset's arguments
        if flags := [f"--{name}" for name in sorted(allowed) if re.search(rf" {name}=", str(error))]:
            raise DataError(f"{error}\nWith treadle new, that is {' or '.join(flags)}, and then the value.") from error
        raise
    advice = "" if given & set(_FLAGS_BY_SOURCE) else "; put your data and model in the places marked TODO"
    print(f"Wrote {path}. It trains as it is{advice}.\n  treadle train {shlex.quote(str(path))}")
    if options.images and not options.pretrained:
        print("A pretrained network usually does better on few images. For one, add --pretrained to treadle new.")


def _recipe_for(options: argparse.Namespace) -> str:
    if options.images:
        return new.for_images(options.images, options.labels, options.columns, options.pretrained)
    if options.table:
        return new.for_table(options.table, options.target, {name: getattr(options, name) for name in _TABLE_FLAGS})
    if options.text:
        return new.for_text(options.text, options.field, options.encoding)
    return new.from_template("template", {})


def describe_pack(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a folder of images, or FILE.py:FUNCTION for a function that returns a dataset")
    parser.add_argument("path", type=Path, help="the folder to write")
    parser.add_argument("--num-workers", type=_number_or_word, default="auto", metavar="N", help="default: auto")
    parser.add_argument("--on-error", choices=("raise", "skip"), default="raise", help="for examples that fail")
    parser.add_argument("--max-skipped", type=int, metavar="N", help="default: 100, or 1%% if that is more")
    parser.add_argument("--overwrite", action="store_true", help="pack again even if the source seems unchanged")
    images = parser.add_argument_group("for a folder of images")
    images.add_argument("--size", type=int, nargs="+", metavar="PIXELS", help="a side, or a height and a width")
    images.add_argument("--crop", action="store_true", default=None, help="keep the aspect ratio, and crop the centre")
    images.add_argument("--max-pixels", type=int, metavar="N", help="the largest image to accept")
    _describe_labels(images)


def run_pack(options: argparse.Namespace) -> None:
    names = ("size", "crop", "max_pixels", "labels", "columns")
    image_options = {name: getattr(options, name) for name in names if getattr(options, name) is not None}
    file, _, function = options.source.rpartition(":")
    if Path(options.source).is_dir():
        if options.size and len(options.size) == 1:
            image_options["size"] = options.size[0]
        dataset: Any = ImageFolder(options.source, **image_options)
    elif not file.endswith(".py"):
        raise ConfigError(f"{options.source} is not a folder of images, nor FILE.py:FUNCTION.")
    elif image_options:
        raise ConfigError(f"--{min(image_options).replace('_', '-')} is for a folder of images.")
    else:
        seeds.seed(0)
        dataset = load_function(Path(file), function, "a dataset")()
    settings = {name: getattr(options, name) for name in ("num_workers", "on_error", "max_skipped", "overwrite")}
    packed = pack(dataset, options.path, **settings)
    written = sum(each.stat().st_size for each in packed.path.iterdir())
    print(f"{options.path} has {len(packed):,} examples in {written:,} bytes. Open it with treadle.data.Packed.")


def _describe_labels(group: Any) -> None:
    group.add_argument("--labels", type=Path, metavar="FILE", help="a table of file names and classes")
    group.add_argument("--columns", nargs=2, metavar=("FILES", "CLASSES"), help="which columns of that table to use")


def _number_or_word(text: str) -> float | str:
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return text
