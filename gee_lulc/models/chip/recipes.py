"""Each kind of chip model as one or two branches, each with a feature extractor (body) and a classifier (head)."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from ...config.model import ChipTrainingSettings, ModelSettings
from ...errors import ProjectError

PRETRAINED_BODIES = ("vgg16", "vgg19", "mobilenet", "dinov2")
# (step, minimum) of each body's input size, in pixels.
_INPUT_SIZE_RULES = {"hog": (8, 16), "vgg16": (32, 64), "vgg19": (32, 64), "mobilenet": (32, 128), "dinov2": (14, 56)}
_IMAGENET_SIZE = 224  # the training input size of ImageNet networks


class Recipe(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    body: Literal["hog", "texture", "cnn", "vgg-small", "vgg-small-tuned", "vgg16", "vgg19", "mobilenet", "dinov2"]
    head: Literal["dense", "forest", "svm", "logistic"] = "dense"
    share: float = Field(1, gt=0)  # the branch's weight in the model's probabilities
    image_size: int = Field(0, ge=0, le=1024)  # 0: derived from the chip size
    filter: Literal["none", "median", "unsharp", "gaussian"] = "none"
    # A dense head, and its training.
    flatten: bool = False  # False: global average pooling
    dense: tuple[int, ...] = ()
    dropout: float = 0.5
    epochs: int = 0
    batch_size: int = 32
    learning_rate: float = 1e-3
    one_cycle: bool = False  # with weight decay and smoothed labels
    patience: int = 0  # epochs without a better validation loss before stopping; 0 never stops early
    augment: Literal["none", "turns", "affine"] = "none"
    views: int = 4  # augmented copies of each chip, if the base is frozen
    fine_tune: bool = False
    # The other heads.
    turns: int = Field(1, ge=1, le=4)  # 90° rotations of a chip, over which its features are averaged
    trees: int = 300
    kernel: Literal["rbf", "linear"] = "rbf"
    cost: float = 10
    components: int = 0  # PCA component count; 0 disables PCA

    @property
    def is_network(self) -> bool:
        return self.body not in ("hog", "texture")

    @property
    def is_pretrained(self) -> bool:
        return self.body in PRETRAINED_BODIES

    @property
    def uses_all_bands(self) -> bool:
        return self.is_network and not self.is_pretrained

    def describe_branch(self) -> str:
        bodies = {"hog": "HOG features", "texture": "GLCM contrast and homogeneity and Haar LH energy"}
        state = "from scratch" if self.uses_all_bands else "last block fine-tuned" if self.fine_tune else "frozen"
        body = bodies.get(self.body, f"{self.body} ({state})") + f" at {self.image_size} px"
        body += "" if self.filter == "none" else f", after a {self.filter} filter"
        body += f", averaged over {self.turns} turns" * (self.turns > 1)
        heads = {
            "dense": f"dense layers; Adam at {self.learning_rate:g}, batches of {self.batch_size}, "
            f"{'at most ' * bool(self.patience)}{self.epochs} epochs, augmentation: {self.augment}",
            "forest": f"a random forest of {self.trees} trees",
            "svm": f"an SVM ({self.kernel}, C = {self.cost:g})",
            "logistic": f"logistic regression (C = {self.cost:g})",
        }
        return f"{body}, into {heads[self.head]}"


_VGG = Recipe(
    body="vgg16", flatten=True, dense=(512, 256, 128), dropout=0.3, epochs=15, learning_rate=1e-4, augment="affine"
)
_TEXTURE = Recipe(body="texture", head="svm")
_MOBILENET = Recipe(body="mobilenet", dense=(128,), dropout=0.3, epochs=50, patience=5, augment="turns")
_VGG_SMALL_TUNED = Recipe(
    body="vgg-small-tuned",
    image_size=64,
    dense=(256, 128),
    dropout=0.1,
    epochs=15,
    batch_size=64,
    learning_rate=3e-3,
    one_cycle=True,
    augment="turns",
)
RECIPES = {
    "hog-rf": [Recipe(body="hog", head="forest", image_size=128)],
    "hog-svm": [Recipe(body="hog", head="svm", image_size=128, cost=50, components=100)],
    "cnn": [Recipe(body="cnn", image_size=128, flatten=True, dense=(128,), epochs=20)],
    "vgg-small": [Recipe(body="vgg-small", image_size=64, dense=(256, 128), dropout=0.3, epochs=25)],
    "vgg-small-tuned": [_VGG_SMALL_TUNED],
    "vgg16": [_VGG],
    "vgg19": [_VGG.model_copy(update={"body": "vgg19"})],
    "embed-rf": [Recipe(body="vgg16", head="forest")],
    "embed-svm": [Recipe(body="vgg16", head="svm")],
    "glcm-svm": [_TEXTURE],
    "mobilenet": [_MOBILENET],
    "hybrid": [_MOBILENET.model_copy(update={"share": 0.7}), _TEXTURE.model_copy(update={"share": 0.3})],
    "best": [Recipe(body="dinov2", head="logistic", cost=1, turns=4)],
}
# From this chip count, a network trained from scratch improves the blend, because its errors differ from DINOv2's.
LARGE_DATASET_CHIP_COUNT = 5000
_BEST_LARGE_DATASET = [
    Recipe(body="dinov2", head="svm", components=1024, turns=2, share=0.7),
    _VGG_SMALL_TUNED.model_copy(update={"share": 0.3}),
]


def build_recipes(settings: ModelSettings, chip_size: int, chip_count: int, from_composite: bool) -> list[Recipe]:
    """Return the branches of `settings.kind` with user overrides, for `chip_count` chips of `chip_size` pixels."""
    user_overrides = settings.model_dump(
        include={*ChipTrainingSettings.model_fields, "trees"} & {*Recipe.model_fields}, exclude_none=True
    )
    recipes = []
    for recipe in (
        _BEST_LARGE_DATASET
        if settings.kind == "best" and chip_count >= LARGE_DATASET_CHIP_COUNT
        else RECIPES[settings.kind]
    ):
        overrides: dict[str, object] = {"body": settings.backbone} if settings.backbone and recipe.is_pretrained else {}
        if settings.texture_share and settings.kind == "hybrid":
            overrides |= {"share": settings.texture_share if recipe.body == "texture" else 1 - settings.texture_share}
        if from_composite:  # the recipe's size would only upsample a few pixels
            overrides |= {"image_size": 0}
        if from_composite or settings.augment == "none":  # rotations would slow the mapping
            overrides |= {"turns": 1}
        recipe = recipe.model_copy(update=overrides | user_overrides)
        if recipe.fine_tune and recipe.is_pretrained and (recipe.body == "dinov2" or recipe.head != "dense"):
            raise ProjectError("fine_tune works with vgg16, vgg19, mobilenet and hybrid, on their own backbones.")
        recipes.append(recipe.model_copy(update={"image_size": _compute_input_size(recipe, chip_size)}))
    return recipes


def _compute_input_size(recipe: Recipe, chip_size: int) -> int:
    if recipe.body == "texture":  # its statistics compare adjacent pixels at the original resolution
        return chip_size
    step, min_size = _INPUT_SIZE_RULES.get(recipe.body, (1, 16))
    # Pretrained networks are much more accurate if small chips are upsampled.
    requested_size = recipe.image_size or (
        max(min_size, min(2 * chip_size, _IMAGENET_SIZE)) if recipe.is_pretrained else max(min_size, chip_size)
    )
    return step * max(1, round(requested_size / step))
