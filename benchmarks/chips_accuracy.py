"""Train the chip models on EuroSAT and UC Merced, and print each measured and published accuracy.

    python benchmarks/chips_accuracy.py --eurosat DIR --uc-merced DIR --splits DIR [NAME ...]

Each data set has one directory of images per class. --splits holds TorchGeo's 60/20/20 lists, named like
eurosat-train.txt and uc_merced-val.txt. NAME selects rows, such as uc_merced:cnn; all of them take about an hour.
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np

import gee_lulc

PUBLISHED_ACCURACY = {
    "uc_merced:hog-rf": "85.4", "uc_merced:hog-svm": "42.6", "uc_merced:cnn": "87.5", "uc_merced:vgg16": "91.2",
    "uc_merced:vgg16+fine-tune": "91.2", "uc_merced:embed-rf": "none", "uc_merced:embed-svm": "none",
    "uc_merced:best": "98.8 to 99.6", "eurosat:vgg-small": "about 91", "eurosat:vgg-small-tuned": "about 93",
    "eurosat:best": "99.2", "eurosat:vgg19": "about 62", "eurosat-300": "82.3, 89.5, 94.7",
}  # fmt: skip
THREE_CLASSES, DRAW_COUNT = ("Residential", "AnnualCrop", "Forest"), 10


def evaluate_split_lists(name: str, arguments: argparse.Namespace) -> str:
    dataset_name, kind = name.split(":")
    split_paths = [next(arguments.splits.glob(f"{dataset_name}-{subset}*.txt")) for subset in ("train", "val", "test")]
    settings = {"model": kind.removesuffix("+fine-tune"), "fine_tune": kind.endswith("+fine-tune")}
    start_time, output = time.process_time(), arguments.output / name.replace(":", "-")
    accuracy = gee_lulc.chips_train(
        getattr(arguments, dataset_name), output=output, splits=split_paths, **settings
    ).record
    return (
        f"{accuracy['overall']:.2%}; training {accuracy['training_seconds']:.0f} s; "
        f"{time.process_time() - start_time:.0f} processor seconds in all"
    )


def evaluate_three_classes(arguments: argparse.Namespace) -> str:
    """Return mean accuracies on 100 images per class, split 60/15/25 and resampled for each seed."""
    accuracies = []
    for seed in range(DRAW_COUNT):
        rng, draw_directory = np.random.default_rng(seed), arguments.output / f"draw-{seed}"
        subsets: list[list[str]] = [[], [], []]
        for name in THREE_CLASSES:
            files = rng.choice(sorted((arguments.eurosat / name).iterdir()), 100, replace=False)
            (draw_directory / "images" / name).mkdir(parents=True, exist_ok=True)
            for subset, subset_files in zip(subsets, np.split(files, [60, 75]), strict=True):
                subset += [Path(shutil.copy(file, draw_directory / "images" / name)).name for file in subset_files]
        split_paths = [draw_directory / f"{index}.txt" for index in range(3)]
        for path, subset in zip(split_paths, subsets, strict=True):
            path.write_text("\n".join(subset))
        models = ["glcm-svm", "mobilenet", "hybrid"]
        table = gee_lulc.chips_compare(
            draw_directory / "images", output=draw_directory / "out", models=models, splits=split_paths, seed=seed
        ).table
        accuracies.append(table["accuracy"])
    return ", ".join(f"{kind} {value:.1%}" for kind, value in (sum(accuracies) / DRAW_COUNT).items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("--eurosat", "--uc-merced", "--splits"):
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--output", type=Path, help="directory in which to keep the models and reports")
    parser.add_argument("names", nargs="*", metavar="NAME", default=list(PUBLISHED_ACCURACY))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        arguments.output = arguments.output or Path(temporary_directory)
        for name in arguments.names:
            try:
                summary = (
                    evaluate_three_classes(arguments)
                    if name == "eurosat-300"
                    else evaluate_split_lists(name, arguments)
                )
            except gee_lulc.LulcError as error:
                summary = f"not measured: {error}"
            print(f"{name}: {summary} (published: {PUBLISHED_ACCURACY[name]})", flush=True)


if __name__ == "__main__":
    main()
