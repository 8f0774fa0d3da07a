"""The `chips` commands."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import gee_lulc

from .common import (
    DEFAULT_PROJECT,
    AsJson,
    BandNames,
    Offset,
    Output,
    ProjectFile,
    Scale,
    create_command_group,
    parse_name_list,
    print_result,
)

app = create_command_group("Export chips, and train and apply models on directories of images.")
DatasetDirectory = Annotated[Path, Argument(metavar="FOLDER", help="One subdirectory of images per class.")]
SplitFiles = Annotated[
    tuple[Path, Path, Path] | None, Option(metavar="TRAIN VAL TEST", help="Lists of image names. Default: 70/15/15.")
]
Bands = Annotated[str | None, Option(help="The bands to use, such as B2,B3,B4,B8. Default: all.")]
Epochs = Annotated[int | None, Option(help="Default: the recipe's.")]
ImageSize = Annotated[int | None, Option(help="The width and height of the model's input, in pixels.")]


@app.command()
def export(
    project: ProjectFile = DEFAULT_PROJECT,
    size: Annotated[int | None, Option(min=16, max=256, help="In pixels. Default: chips.size, or 32.")] = None,
    bands: Bands = None,
    as_json: AsJson = False,
) -> None:
    """Write the project's samples as georeferenced chips."""
    print_result(gee_lulc.chips_export(project, size=size, bands=parse_name_list(bands)), as_json)


@app.command()
def train(
    folder: DatasetDirectory,
    model: Annotated[str, Option(metavar="KIND", help="Such as cnn, vgg16, hybrid or best.")],
    output: Output,
    splits: SplitFiles = None,
    seed: int = 0,
    epochs: Epochs = None,
    image_size: ImageSize = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    dropout: float | None = None,
    augment: Annotated[str | None, Option(metavar="none|turns|affine")] = None,
    views: Annotated[int | None, Option(help="Augmented views of each image, for a frozen base.")] = None,
    fine_tune: Annotated[bool, Option("--fine-tune", help="Train a pretrained base's last block too.")] = False,
    backbone: Annotated[str | None, Option(metavar="vgg16|vgg19|mobilenet|dinov2")] = None,
    weights: Annotated[str | None, Option(metavar="DIR|NAME", help="A directory, or a Hugging Face name.")] = None,
    trees: int | None = None,
    kernel: Annotated[str | None, Option(metavar="rbf|linear")] = None,
    cost: Annotated[float | None, Option(help="C, of an SVM or a logistic regression.")] = None,
    filter: Annotated[str | None, Option(metavar="none|median|unsharp|gaussian", help="Applied to all images.")] = None,
    texture_share: Annotated[float | None, Option(help="Its weight in the hybrid's score. Default: 0.3.")] = None,
    white: Annotated[float | None, Option(help="The reflectance that is full brightness in RGB.")] = None,
    bands: Bands = None,
    band_names: BandNames = None,
    scale: Scale = None,
    offset: Offset = None,
    as_json: AsJson = False,
) -> None:
    """Train a model, and score it on the test set."""
    settings: dict[str, Any] = locals() | {"bands": parse_name_list(bands), "band_names": parse_name_list(band_names)}
    del settings["as_json"]
    print_result(gee_lulc.chips_train(**settings), as_json)


@app.command()
def predict(
    model: Annotated[Path, Argument(metavar="MODEL", help="A chip model's directory.")],
    folder: Annotated[Path, Argument(metavar="FOLDER", help="Images, at any depth.")],
    out: Annotated[Path, Argument(metavar="OUT.csv")],
    band_names: BandNames = None,
    scale: Scale = None,
    offset: Offset = None,
    as_json: AsJson = False,
) -> None:
    """Predict the class of each image."""
    print_result(
        gee_lulc.chips_predict(model, folder, out, band_names=parse_name_list(band_names), scale=scale, offset=offset),
        as_json,
    )


@app.command()
def compare(
    folder: DatasetDirectory,
    output: Output,
    models: Annotated[str | None, Option(help="Default: glcm-svm,hog-svm,cnn,mobilenet,hybrid,best.")] = None,
    splits: SplitFiles = None,
    seed: int = 0,
    epochs: Epochs = None,
    image_size: ImageSize = None,
    band_names: BandNames = None,
    as_json: AsJson = False,
) -> None:
    """Score several chip models on one split."""
    settings: dict[str, Any] = {
        "seed": seed,
        "epochs": epochs,
        "image_size": image_size,
        "band_names": parse_name_list(band_names),
    }
    settings |= {"models": parse_name_list(models)} if models else {}
    print_result(gee_lulc.chips_compare(folder, output=output, splits=splits, **settings), as_json)
